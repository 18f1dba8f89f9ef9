"""Bit packing, bounded tiles and bit-exact comparisons, for the torch references."""

from collections.abc import Iterator

import torch

INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

# Elements in one of a reference's temporaries: small enough for a CPU's cache, large enough to
# hide a GPU's launches.
TILE = {"cpu": 1 << 20, "other": 1 << 25}

# Dtype suffixes of the floats that have no -0.0. In every other float, -0.0 counts as zero.
_NO_NEGATIVE_ZERO = ("fnuz", "e8m0fnu", "e2m1fn_x2")


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def tile_size(device: torch.device) -> int:
    """The elements in one of a reference's temporaries on this device."""
    return TILE["cpu" if device.type == "cpu" else "other"]


def tiles(matrix: torch.Tensor, unit: int = 32) -> Iterator[tuple[slice, slice]]:
    """Row and column slices that cover a matrix in row-major order, each tile of bounded size.

    Columns are cut at multiples of `unit`. With 32, a tile starts on a word at any field width.
    """
    N, K = matrix.shape
    # A compiler fuses the temporaries away, and would only unroll the loop.
    limit = 1 << 62 if torch.compiler.is_compiling() else tile_size(matrix.device)
    limit = cdiv(limit, unit) * unit
    height = max(limit // max(K, 1), 1)
    for n in range(0, N, height):
        for k in range(0, K, limit):
            yield slice(n, min(n + height, N)), slice(k, min(k + limit, K))


def _regroup(fields: torch.Tensor, old: int, new: int, count: int) -> torch.Tensor:
    """Each row's stream of bits, cut into `count` fields of another width. `old` or `new` is 8."""
    fields = torch.nn.functional.pad(fields, (0, -fields.shape[1] % new))
    pieces = []
    for i in range(old):  # `new` old fields are `old` new ones
        piece = fields[:, i * new // old :: new] >> i * new % old
        for j in range(i * new // old + 1, cdiv((i + 1) * new, old)):
            piece |= fields[:, j::new] << j * old - i * new
        pieces.append(piece & ((1 << new) - 1))
    return torch.stack(pieces, 2).flatten(1)[:, :count]


def pack(fields: torch.Tensor, bits: int) -> torch.Tensor:
    """Pack rows of uint8 fields of up to 8 bits into bytes, lowest first, padding with 0."""
    if 8 % bits:
        return _regroup(fields, bits, 8, cdiv(fields.shape[1] * bits, 8))
    per_byte = 8 // bits
    if fields.shape[1] % per_byte:
        fields = torch.nn.functional.pad(fields, (0, -fields.shape[1] % per_byte))
    # Treat two fields as one int16, because eager torch is slow with strides. Not when compiling,
    # where reading the storage offset would break the graph.
    if bits == 4 and fields.numel() and not torch.compiler.is_compiling():
        pairs = fields.flatten().clone() if fields.storage_offset() % 2 else fields.flatten()
        pairs = pairs.contiguous().view(torch.int16)
        return (pairs >> 4).bitwise_or_(pairs).to(torch.uint8).view(len(fields), -1)
    packed = fields[:, ::per_byte]
    for i in range(1, per_byte):
        packed = packed | (fields[:, i::per_byte] << (i * bits))
    return packed


def unpack(packed: torch.Tensor, bits: int, columns: slice) -> torch.Tensor:
    """The inverse of `pack`, for these columns of fields. The first must start a byte."""
    if 8 % bits:
        packed = packed[:, columns.start * bits // 8 : cdiv(columns.stop * bits, 8)]
        return _regroup(packed, 8, bits, columns.stop - columns.start)
    per_byte = 8 // bits
    packed = packed[:, columns.start // per_byte : cdiv(columns.stop, per_byte)]
    if bits == 4 and packed.numel():
        pairs = packed.to(torch.int16, memory_format=torch.contiguous_format)
        pairs = (pairs << 4).bitwise_or_(pairs).bitwise_and_(0x0F0F).flatten()
        return pairs.view(torch.uint8).view(len(packed), -1)[:, : columns.stop - columns.start]
    fields = [(packed >> (i * bits)) & ((1 << bits) - 1) for i in range(per_byte)]
    return torch.stack(fields, 2).flatten(1)[:, : columns.stop - columns.start]


def to_words(fields: torch.Tensor, bits: int) -> torch.Tensor:
    """As `pack`, with each row padded to whole int32 words."""
    words = fields.new_zeros((len(fields), cdiv(fields.shape[1] * bits, 32)), dtype=torch.int32)
    stream = pack(fields, bits)
    words.view(torch.uint8)[:, : stream.shape[1]] = stream
    return words


def from_words(words: torch.Tensor, bits: int, count: int) -> torch.Tensor:
    """The first `count` fields of each row of int32 words, which may have any strides."""
    stream = words.new_empty(words.shape).copy_(words).view(torch.uint8)
    return unpack(stream, bits, slice(0, count))


def popcount(x: torch.Tensor) -> torch.Tensor:
    """The set bits of each uint8."""
    x = x - ((x >> 1) & 0x55)
    x = (x & 0x33) + ((x >> 2) & 0x33)
    return (x + (x >> 4)) & 0x0F


def round_into(out: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Round once, to out's dtype. Devices disagree on a NaN's bits, so all but the sign are set."""
    if values.is_cpu and not torch.compiler.is_compiling() and not values.sum().isnan():
        return out.copy_(values)
    bits = as_integers(values.to(out.dtype))
    return out.copy_(bits.masked_fill(values.isnan(), torch.iinfo(bits.dtype).max).view(out.dtype))


def as_integers(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory as integers, with a last axis of 2 added for 16-byte elements."""
    if tensor.element_size() == 16:
        tensor = torch.view_as_real(tensor)
    return tensor.view(INTEGERS[tensor.element_size()])


def magnitude_bits(dtype: torch.dtype) -> int:
    """A mask for `as_integers` that clears sign bits, so that only a nonzero keeps any bit."""
    if dtype.is_complex and dtype.itemsize <= 8:
        half = 4 * dtype.itemsize
        return ((1 << (half - 1)) - 1) * (1 + (1 << half))
    if (dtype.is_floating_point or dtype.is_complex) and not str(dtype).endswith(_NO_NEGATIVE_ZERO):
        return (1 << (8 * min(dtype.itemsize, 8) - 1)) - 1
    return -1


def nonzero(tile: torch.Tensor) -> torch.Tensor:
    """`tile != 0`, for every dtype."""
    kept = (as_integers(tile) & magnitude_bits(tile.dtype)) != 0
    return kept if kept.ndim == tile.ndim else kept.any(-1)


def same_tensors(a: dict[str, torch.Tensor], b: dict[str, torch.Tensor]) -> bool:
    return a.keys() == b.keys() and all(same_bits(a[name], b[name]) for name in a)


def same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two tensors agree in dtype, shape and every bit, so that NaN and -0.0 count."""
    return a.dtype == b.dtype and torch.equal(as_integers(a), as_integers(b).to(a.device))
