"""Optimization and code generation: from a kernel's bitcode to an object file for one target."""

from functools import cache
from typing import Any

from llvmlite import binding as llvm
from llvmlite import ir

from vqspeech.kernels.object_files import Variant
from vqspeech.kernels.simd import LANES
from vqspeech.kernels.targets import Target

FLOAT32_VECTOR = ir.VectorType(ir.FloatType(), LANES)
INT32_VECTOR = ir.VectorType(ir.IntType(32), LANES)
INT16_PAIR_VECTOR = ir.VectorType(ir.IntType(16), 2 * LANES)
# Bitcode is the same for all targets, and calls these functions for what differs between them.
TILE_VECTOR_COUNT, PAIR_PRODUCTS = "target.tile_vector_count", "target.pair_products"
BYTE_PRODUCTS = "target.byte_products"

# Each target's instruction for the dot products of int16 pairs, and its number of int32 lanes.
_PAIR_PRODUCT_INSTRUCTIONS = {
    "x86-64": ("llvm.x86.sse2.pmadd.wd", 4),
    "x86-64-v3": ("llvm.x86.avx2.pmadd.wd", 8),
    "x86-64-v4": ("llvm.x86.avx512.pmaddw.d.512", 16),
    "wasm32": ("llvm.wasm.dot", 4),
}
# The same for pairs of unsigned and signed bytes, with the number of int16 lanes.
_BYTE_PRODUCT_INSTRUCTIONS = {
    "x86-64-v3": ("llvm.x86.avx2.pmadd.ub.sw", 16),
    "x86-64-v4": ("llvm.x86.avx512.pmaddubs.w.512", 32),
}
_KERNEL_PREFIX = "vqs_"
# These are in numba's extension modules, which no host loads.
_NUMBA_RUNTIME_PREFIXES = ("numba", "NRT_", "Py", "_Py", "_ZN")

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()


def emit_call(builder: Any, name: str, result_type: Any, *values: Any) -> Any:
    """Emit a call to the external function or LLVM intrinsic `name`."""
    function = builder.module.globals.get(name) or ir.Function(
        builder.module, ir.FunctionType(result_type, [value.type for value in values]), name
    )
    return builder.call(function, values)


def emit_shuffle(builder: Any, left: Any, right: Any, lane_indices: Any) -> Any:
    mask = ir.Constant(ir.VectorType(ir.IntType(32), len(lane_indices)), list(lane_indices))
    return builder.shuffle_vector(left, right, mask)


def generate_object(bitcode: bytes, symbol: str, variant: Variant) -> bytes:
    """Return the object file in which `bitcode` defines the kernel `symbol`, and nothing else."""
    machine, target = _get_target_machine(variant), variant.target
    module, support = llvm.parse_bitcode(bitcode), llvm.parse_assembly(_define_operations(target))
    for each in (module, support):
        each.triple, each.data_layout = machine.triple, str(machine.target_data)
    module.link_in(support)
    make_internal(module, symbol)
    for function in module.functions:
        if function.name.startswith(_KERNEL_PREFIX):
            function.visibility = "hidden" if variant.triple else "default"
            function.name = target.qualify_symbol(function.name)
    options = llvm.create_pipeline_tuning_options(speed_level=3)
    options.loop_vectorization, options.slp_vectorization = True, False
    pass_builder = llvm.create_pass_builder(machine, options)
    pass_builder.getModulePassManager().run(module, pass_builder)
    for function in module.functions:
        if function.is_declaration and function.name.startswith(_NUMBA_RUNTIME_PREFIXES):
            raise TypeError(f"it needs {function.name} from numba's run-time library")
    return bytes(machine.emit_object(module))


def make_internal(module: Any, symbol: str) -> None:
    """Hide every definition in `module` but `symbol`, and mark the functions for inlining."""
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != symbol:
            value.linkage = "internal"
            if value.is_function:
                value.add_function_attribute("alwaysinline")


@cache
def _get_target_machine(variant: Variant) -> Any:
    target, triple = variant
    options: dict[str, Any] = {"reloc": "pic", "codemodel": "default"} if triple else {"jit": True}
    if target.architecture == "wasm32":
        options["reloc"] = "static"
    if not triple:
        triple = f"{target.architecture}-{llvm.get_process_triple().partition('-')[2]}"
    return llvm.Target.from_triple(triple).create_target_machine(
        target.cpu, ",".join(f"+{name}" for name in target.features), opt=3, **options
    )


@cache
def _define_operations(target: Target) -> str:
    """Return a module that defines `TILE_VECTOR_COUNT` and the two products for `target`."""
    module = ir.Module()

    def start_function(name: str, result_type: Any, *parameter_types: Any) -> Any:
        function = ir.Function(module, ir.FunctionType(result_type, parameter_types), name)
        return ir.IRBuilder(function.append_basic_block())

    vector_count = ir.IntType(64)(2 if "avx512f" in target.features else 1)
    start_function(TILE_VECTOR_COUNT, vector_count.type).ret(vector_count)
    builder = start_function(PAIR_PRODUCTS, INT32_VECTOR, INT16_PAIR_VECTOR, INT16_PAIR_VECTOR)
    builder.ret(_emit_pair_products(builder, target))
    builder = start_function(BYTE_PRODUCTS, *[INT16_PAIR_VECTOR] * 3)
    builder.ret(_emit_byte_products(builder, target))
    return str(module)


def _emit_pair_products(builder: Any, target: Target) -> Any:
    """Emit the int32 dot product of each lane's int16 pair in the function's two arguments."""
    arguments = builder.function.args
    if target.architecture == "aarch64":
        even, odd = (
            [builder.sext(emit_shuffle(builder, x, x, lanes), INT32_VECTOR) for x in arguments]
            for lanes in (range(0, 2 * LANES, 2), range(1, 2 * LANES, 2))
        )
        return builder.add(builder.mul(*even), builder.mul(*odd))
    key = target.cpu if target.architecture == "x86_64" else target.architecture
    name, width = _PAIR_PRODUCT_INSTRUCTIONS[key]
    return _emit_in_parts(builder, name, ir.VectorType(ir.IntType(32), width), arguments)


def _emit_byte_products(builder: Any, target: Target) -> Any:
    """Emit the int16 dot product of each pair of unsigned and signed bytes in the arguments."""
    unsigned, signed = arguments = builder.function.args
    if target.cpu in _BYTE_PRODUCT_INSTRUCTIONS:
        name, width = _BYTE_PRODUCT_INSTRUCTIONS[target.cpu]
        operands = [builder.bitcast(x, ir.VectorType(ir.IntType(8), 4 * LANES)) for x in arguments]
        return _emit_in_parts(builder, name, ir.VectorType(ir.IntType(16), width), operands)
    shift = INT16_PAIR_VECTOR([8] * 2 * LANES)
    even = builder.mul(
        builder.lshr(builder.shl(unsigned, shift), shift),
        builder.ashr(builder.shl(signed, shift), shift),
    )
    odd = builder.mul(builder.lshr(unsigned, shift), builder.ashr(signed, shift))
    return builder.add(even, odd)


def _emit_in_parts(builder: Any, name: str, part_type: Any, operands: Any) -> Any:
    """Apply the instruction `name`, which maps two lanes to one, to each part of `operands`."""
    step, parts = 2 * part_type.count, []
    for start in range(0, operands[0].type.count, step):
        inputs = (emit_shuffle(builder, x, x, range(start, start + step)) for x in operands)
        parts.append(emit_call(builder, name, part_type, *inputs))
    while len(parts) > 1:
        lane_indices = range(2 * parts[0].type.count)
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [emit_shuffle(builder, *pair, lane_indices) for pair in pairs]
    return parts[0]
