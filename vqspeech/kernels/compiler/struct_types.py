"""The numba types of structs and tuples of structs, and the code that accesses their fields."""

import operator
from typing import Any

from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils, errors, imputils
from numba.core.typing import templates
from numba.extending import lower_builtin, models, register_model, type_callable
from numba.np.arrayobj import populate_array

from vqspeech.kernels.compiler.bounds_checks import emit_bounds_check
from vqspeech.kernels.structs import WORD_BYTES, Kind, Struct, ValueType

SCALAR_TYPES = {"q": types.int64, "?": types.bool_, "d": types.float64, "f": types.float32}
_INT64 = ir.IntType(64)


class _StructType(types.Type):
    def __init__(self, struct_class: type[Struct]) -> None:
        self.fields = struct_class._fields
        super().__init__(f"{struct_class.__module__}.{struct_class.__qualname__}")


class _TupleType(types.IterableType):
    def __init__(self, element_type: _StructType) -> None:
        self.element_type = element_type
        super().__init__(f"tuple[{element_type}, ...]")

    @property
    def iterator_type(self) -> Any:
        return _IteratorType(self)


class _IteratorType(types.SimpleIteratorType):
    def __init__(self, tuple_type: _TupleType) -> None:
        self.tuple_type = tuple_type
        super().__init__(f"iter({tuple_type})", tuple_type.element_type)


register_model(_StructType)(models.OpaqueModel)


@register_model(_TupleType)
class _TupleModel(models.StructModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        members = [("owner", types.voidptr), ("offset", types.int64), ("length", types.int64)]
        super().__init__(manager, numba_type, members)


@register_model(_IteratorType)
class _IteratorModel(models.StructModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        members = [("items", numba_type.tuple_type), ("index", types.EphemeralPointer(types.int64))]
        super().__init__(manager, numba_type, members)


def get_numba_type(value_type: ValueType) -> Any:
    kind, element, dimension_count, _ = value_type
    if kind is Kind.SCALAR:
        return SCALAR_TYPES[element]
    if kind is Kind.ARRAY:
        return types.Array(from_dtype(element), dimension_count, "C")
    if kind is Kind.STRUCT_TUPLE:
        return _TupleType(_StructType(element))
    return _StructType(element) if kind is Kind.STRUCT else types.Optional(_StructType(element))


def create_array(context: Any, builder: Any, array_type: Any, address: Any, shape: Any) -> Any:
    """Return the numba value of the C-contiguous array of `shape` at `address`."""
    element_type = context.get_data_type(array_type.dtype)
    strides = [_INT64(context.get_abi_sizeof(element_type))]
    for length in reversed(shape[1:]):
        strides.insert(0, builder.mul(strides[0], length))
    array = context.make_array(array_type)(context, builder)
    data = builder.bitcast(address, element_type.as_pointer())
    populate_array(array, data, shape, strides, strides[-1], meminfo=None)
    return array._getvalue()


def _load_constant_word(builder: Any, owner: Any, offset: Any) -> Any:
    """Load an offset or a length. These never change, so LLVM may move the load out of loops."""
    word = builder.load(builder.bitcast(builder.gep(owner, [offset]), _INT64.as_pointer()))
    word.set_metadata("invariant.load", builder.module.add_metadata([]))
    return word


def _get_scalar_pointer(context: Any, builder: Any, owner: Any, field: Any) -> Any:
    data_type = context.get_data_type(get_numba_type(field.value_type))
    address = builder.gep(owner, [_INT64(field.word_index * WORD_BYTES)])
    return builder.bitcast(address, data_type.as_pointer())


@templates.infer_getattr
class _FieldTemplate(templates.AttributeTemplate):
    key = _StructType

    def generic_resolve(self, struct_type: _StructType, name: str) -> Any:  # type: ignore[override]
        field = struct_type.fields.get(name)
        return field and get_numba_type(field.value_type)


@imputils.lower_getattr_generic(_StructType)
def _get_field(context: Any, builder: Any, struct_type: Any, owner: Any, name: str) -> Any:
    value_type, word_index = field = struct_type.fields[name]
    numba_type = get_numba_type(value_type)
    if value_type.kind is Kind.SCALAR:
        pointer = _get_scalar_pointer(context, builder, owner, field)
        return context.unpack_value(builder, numba_type, pointer)
    offset, *lengths = (
        _load_constant_word(builder, owner, _INT64((word_index + index) * WORD_BYTES))
        for index in range(value_type.word_count)
    )
    if value_type.kind is Kind.STRUCT_TUPLE:
        items = context.make_helper(builder, numba_type)
        items.owner, items.offset, items.length = owner, offset, lengths[0]
        return items._getvalue()
    address = builder.gep(owner, [offset])
    if value_type.kind is Kind.ARRAY:
        return create_array(context, builder, numba_type, address, lengths)
    if value_type.kind is Kind.STRUCT:
        return address
    optional = context.make_helper(builder, numba_type)
    optional.data, optional.valid = address, builder.icmp_signed("!=", offset, _INT64(0))
    return optional._getvalue()


@imputils.lower_setattr_generic(_StructType)
def _set_field(context: Any, builder: Any, signature: Any, values: Any, name: str) -> None:
    field = signature.args[0].fields[name]
    if field.value_type.kind is not Kind.SCALAR:
        raise errors.UnsupportedError(f"the field {name} is no scalar, and cannot be assigned")
    numba_type = get_numba_type(field.value_type)
    value = context.cast(builder, values[1], signature.args[1], numba_type)
    pointer = _get_scalar_pointer(context, builder, values[0], field)
    context.pack_value(builder, numba_type, value, pointer)


@type_callable(len)
def _infer_length(_: Any) -> Any:
    return lambda items: types.int64 if isinstance(items, _TupleType) else None


@lower_builtin(len, _TupleType)
def _get_length(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return context.make_helper(builder, signature.args[0], values[0]).length


@templates.infer_global(operator.getitem)
class _ElementTemplate(templates.AbstractTemplate):
    def generic(self, arguments: Any, keywords: Any) -> Any:
        items, index = arguments
        if isinstance(items, _TupleType) and isinstance(index, types.Integer | types.IntEnumMember):
            return templates.signature(items.element_type, items, types.int64)
        return None


def _emit_element(context: Any, builder: Any, items: Any, index: Any) -> Any:
    emit_bounds_check(context, builder, index, items.length)
    word_offset = builder.add(items.offset, builder.mul(index, _INT64(WORD_BYTES)))
    return builder.gep(items.owner, [_load_constant_word(builder, items.owner, word_offset)])


@lower_builtin(operator.getitem, _TupleType, types.Integer)
def _get_element(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    items, index = context.make_helper(builder, signature.args[0], values[0]), values[1]
    is_negative = builder.icmp_signed("<", index, _INT64(0))
    index = builder.select(is_negative, builder.add(index, items.length), index)
    return _emit_element(context, builder, items, index)


@lower_builtin("getiter", _TupleType)
def _create_iterator(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    iterator = context.make_helper(builder, signature.return_type)
    iterator.items, iterator.index = values[0], cgutils.alloca_once_value(builder, _INT64(0))
    return iterator._getvalue()


@lower_builtin("iternext", _IteratorType)
@imputils.iternext_impl(imputils.RefType.UNTRACKED)
def _advance_iterator(context: Any, builder: Any, signature: Any, values: Any, result: Any) -> None:
    iterator = context.make_helper(builder, signature.args[0], values[0])
    items = context.make_helper(builder, signature.args[0].tuple_type, iterator.items)
    index = builder.load(iterator.index)
    result.set_valid(is_valid := builder.icmp_signed("<", index, items.length))
    with builder.if_then(is_valid):
        result.yield_(_emit_element(context, builder, items, index))
        builder.store(builder.add(index, _INT64(1)), iterator.index)
