"""Images of structs: the form in which tables and initial states are stored for other hosts.

An image expands to one block of memory, which starts with the root struct and holds all that it
refers to. The image is the block's size, followed by the (offset, length, bytes) of each run that
is not zero. Its numbers are 32-bit and little-endian.
"""

import struct

import numpy as np

from vqspeech.arrays import UInt8_1D
from vqspeech.kernels.decorators import inline, kernel
from vqspeech.kernels.memory import clear_array, copy_array
from vqspeech.kernels.structs import WORD_BYTES, Struct, get_address

BLOCK_ALIGNMENT = 64
NUMBER_BYTES = 4


def pack_struct(root: Struct, base: Struct | None = None) -> bytes:
    """Return the image of `root`, in which its `Derived` arrays are zero.

    With `base`, the image omits the structs and arrays that both refer to. It must then be expanded
    directly after the block of `base`.
    """
    block = _build_block(_BlockLayout(root, _BlockLayout(base) if base else None))
    is_stored = block.reshape(-1, BLOCK_ALIGNMENT).any(axis=1)
    edges = np.flatnonzero(np.diff(is_stored, prepend=False, append=False)) * BLOCK_ALIGNMENT
    runs = (
        struct.pack("<II", start, end - start) + block[start:end].tobytes()
        for start, end in edges.reshape(-1, 2)
    )
    return struct.pack("<I", len(block)) + b"".join(runs)


def list_stored_arrays(root: Struct, base: Struct) -> list[tuple[int, UInt8_1D]]:
    """Return the bytes of each array of `base` and `root` that is not derived, and its offset.

    The offsets count from the start of the block of `base`, which that of `root` follows.
    """
    base_layout = _BlockLayout(base)
    layout = _BlockLayout(root, base_layout)
    return [
        (base_layout.size + layout.get_offset(data), data)
        for data, is_derived in base_layout.arrays + layout.arrays
        if not is_derived
    ]


class _BlockLayout:
    """The offsets of all that `root` refers to. Those in the preceding block `base` are negative.

    Attributes:
        structs: the structs in this block.
        arrays: the bytes of each array in this block, and whether the array is derived.
    """

    def __init__(self, root: Struct, base: "_BlockLayout | None" = None) -> None:
        # The offset of each struct and array, by its address and size in this process.
        self._offsets: dict[tuple[int, int], int] = {}
        if base:
            self._offsets = {key: offset - base.size for key, offset in base._offsets.items()}
        self.structs, self.arrays = [root], list[tuple[UInt8_1D, bool]]()
        for owner in self.structs:
            for _, referent, is_derived in owner._iterate_references():
                if _get_extent(referent) in self._offsets:
                    continue
                if isinstance(referent, Struct):
                    self.structs += [referent] * (referent not in self.structs)
                elif referent.size:
                    self.arrays.append((referent.reshape(-1).view(np.uint8), is_derived))
        self.size: int = _pad_size(self._assign_offsets())

    def get_offset(self, referent: np.ndarray | Struct) -> int:
        return self._offsets[_get_extent(referent)]

    def _assign_offsets(self) -> int:
        """Place the structs and then the arrays, and return the end of the last."""
        size = 0
        for extent in map(_get_extent, self.structs):
            self._offsets[extent], size = size, size + extent[1]
        buffers, buffer_offsets = _find_buffers([data for data, _ in self.arrays]), {}
        for data, _ in self.arrays:
            buffer = buffers[address := get_address(data)]
            if buffer not in buffer_offsets:
                buffer_offsets[buffer], size = _pad_size(size), _pad_size(size) + len(buffer)
            self._offsets[_get_extent(data)] = buffer_offsets[buffer] + address - buffer.start
        return size


def _get_extent(referent: np.ndarray | Struct) -> tuple[int, int]:
    """Return the address and the size in bytes of `referent`."""
    size = WORD_BYTES * len(referent._words) if isinstance(referent, Struct) else referent.nbytes
    return get_address(referent), size


def _build_block(layout: _BlockLayout) -> UInt8_1D:
    block = np.zeros(layout.size, np.uint8)
    for data, is_derived in layout.arrays:
        if not is_derived:
            copy_array(block[layout.get_offset(data) :], data)
    for each in layout.structs:
        start = layout.get_offset(each)
        words = block[start:].view(np.int64)
        copy_array(words, np.array(each._words))
        for index, referent, _ in each._iterate_references():
            is_empty = isinstance(referent, np.ndarray) and not referent.size
            words[index] = 0 if is_empty else layout.get_offset(referent) - start
    return block


def _find_buffers(arrays: list[UInt8_1D]) -> dict[int, range]:
    """Map the address of each of `arrays` to the addresses that it and overlapping views span."""
    groups: list[list[int]] = []
    ends: list[int] = []
    for start, length in sorted((get_address(data), len(data)) for data in arrays):
        if not ends or start >= ends[-1]:
            groups.append([])
            ends.append(start)
        groups[-1].append(start)
        ends[-1] = max(ends[-1], start + length)
    pairs = zip(groups, ends, strict=True)
    return {start: range(starts[0], end) for starts, end in pairs for start in starts}


def _pad_size(size: int) -> int:
    """Return an aligned size with padding, since a vector load may pass an array's end."""
    return size + -size % BLOCK_ALIGNMENT + BLOCK_ALIGNMENT


@inline
def read_number(data: UInt8_1D, offset: int) -> int:
    """Return the 32-bit little-endian number at `data[offset]`."""
    number = 0
    for index in range(NUMBER_BYTES):
        number |= np.int64(data[offset + index]) << 8 * index  # type: ignore[assignment]
    return number


@kernel
def get_image_size(image: UInt8_1D) -> int:
    """Return the size in bytes of the block that `image` expands to, or −1 if it is truncated."""
    return read_number(image, 0) if len(image) >= NUMBER_BYTES else -1


@kernel
def expand_image(image: UInt8_1D, block: UInt8_1D) -> int:
    """Write the block of `image` to the start of `block`, and return its size.

    Return −1 if `image` is malformed, or if `block` is too small.
    """
    size, position = get_image_size(image), NUMBER_BYTES
    if not 0 <= size <= len(block):
        return -1
    clear_array(block[:size])
    while position + 2 * NUMBER_BYTES <= len(image):
        offset, length = read_number(image, position), read_number(image, position + NUMBER_BYTES)
        position += 2 * NUMBER_BYTES + length
        if offset + length > size or position > len(image):
            return -1
        copy_array(block[offset:], image[position - length : position])
    return size if position == len(image) else -1
