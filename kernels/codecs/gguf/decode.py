"""Decodes blocks. A vector's 8 codes have the same bits of 8 consecutive bytes, in every plane."""

import torch
import triton
import triton.language as tl

from weightpress.autotune.space import Config, Job, Problem
from weightpress.bits import cdiv
from weightpress.kernels.codecs.gguf.layout import layout_of
from weightpress.kernels.codecs.vectors import as_matrices, flat_pointers, vector_job
from weightpress.kernels.common.addressing import Matrix, as_matrix, block_indices, columns, stack
from weightpress.kernels.common.launch import index_type, launch
from weightpress.kernels.common.numerics import difference, narrow
from weightpress.kernels.common.words import permute, shuffle_lookup, word
from weightpress.quant.elements import E2M1, IQ4
from weightpress.quant.gguf_blocks import BlockType

_IQ4_LEVELS = tl.constexpr(IQ4.levels)
_DOUBLED_E2M1 = tl.constexpr(tuple(2 * level + 0.0 for level in E2M1.levels))


@triton.jit
def _load_word(ptr: tl.tensor, BYTES: tl.constexpr) -> tl.tensor:
    """Four bytes, in loads as wide as the size of a block keeps aligned."""
    if BYTES % 4 == 0:
        found = word(tl.load(ptr.to(tl.pointer_type(tl.uint32))))
    elif BYTES % 2 == 0:
        halves = ptr.to(tl.pointer_type(tl.uint16))
        found = word(tl.load(halves)) + word(tl.load(halves + 1)) * 0x10000
    else:
        found = word(tl.load(ptr))
        for i in tl.static_range(1, 4):
            found += word(tl.load(ptr + i)) * (1 << 8 * i)
    return found


@triton.jit
def _locate(i: tl.tensor, AT: tl.constexpr, BITS: tl.constexpr, RUN: tl.constexpr) -> tl.tuple:
    """The byte and the shift of field i of a plane."""
    return AT + i // (8 * RUN // BITS) * RUN + i % RUN, i // RUN % (8 // BITS) * BITS


@triton.jit
def _quads(ptr: tl.tensor, first: tl.tensor, T: tl.constexpr) -> tl.tuple:
    """The unsigned codes from number `first` of a block on, as the bytes of two words."""
    quads: tl.tuple = ()
    for half in tl.static_range(2):
        quad = tl.zeros_like(first)
        for p in tl.static_range(0, len(T.CODES), 3):
            at, shift = _locate(first, T.CODES[p], T.CODES[p + 1], T.CODES[p + 2])
            if T.CODES[p + 2] == 1:  # one bit of one byte for each code
                fields = (word(tl.load(ptr + at)) >> 4 * half & 15) * 0x00204081 & 0x01010101
            else:
                fields = _load_word(ptr + at + 4 * half, T.BYTES) >> shift
                fields &= ((1 << T.CODES[p + 1]) - 1) * 0x01010101
            quad += fields * (1 << T.CODES[1] if p else 1)
        quads += (quad ^ 0x80808080 if T.BITS == 8 else quad,)
    return quads


@triton.jit
def _factor(ptr: tl.tensor, group: tl.tensor, B: tl.constexpr, T: tl.constexpr) -> tl.tensor:
    """A group's a, or with B its b, in fp32."""
    if T.SCATTERED:
        own, nibble = word(tl.load(ptr + 4 + 4 * B + group % 4)), tl.load(ptr + 12 + group % 4)
        field = tl.where(group < 4, own & 63, word(nibble) >> 4 * B & 15 | own >> 6 << 4)
    else:
        field = tl.zeros_like(group)
        for p in tl.static_range(0, len(T.FACTORS), 3):
            at, shift = _locate(group + 16 * B, T.FACTORS[p], T.FACTORS[p + 1], T.FACTORS[p + 2])
            part = word(tl.load(ptr + at)) >> shift & ((1 << T.FACTORS[p + 1]) - 1)
            field |= part << (T.FACTORS[1] if p else 0)
    field = field ^ 128 if T.FACTOR_BITS == 8 else field
    return difference(
        field.to(tl.int32), tl.full((), 0 if T.M else 1 << T.FACTOR_BITS - 1, tl.int32)
    )


@triton.jit
def _half(ptr: tl.tensor) -> tl.tensor:
    return tl.load(ptr.to(tl.pointer_type(tl.float16))).to(tl.float32)


@triton.jit
def _vectors(
    blocks_ptr: tl.tensor,
    count: tl.tensor,
    T: tl.constexpr,
    INDEX: tl.constexpr,
    VECTORS: tl.constexpr,
) -> tl.tuple:
    """This program's vectors: their numbers, their blocks, and their first weight in those."""
    vector = block_indices(tl.program_id(0), VECTORS, INDEX)
    first = tl.minimum(vector * 8, count - 8)  # lanes past the end need no mask to load
    block = first.to(tl.uint32 if tl.int32 == INDEX else tl.uint64) // T.SIZE
    return vector, blocks_ptr + block.to(tl.int64) * T.BYTES, word(first) % T.SIZE


@triton.jit
def decode_vectors(
    out: Matrix,
    blocks_ptr: tl.tensor,
    count: tl.tensor,
    T: tl.constexpr,
    INDEX: tl.constexpr,
    VECTORS: tl.constexpr,
) -> None:
    vector, ptr, first = _vectors(blocks_ptr, count, T, INDEX, VECTORS)
    if T.MXFP4:  # 2**(e - 128), which is subnormal for e = 0 and 1
        e = tl.load(ptr).to(tl.int32)
        step = tl.where(e < 2, 0x00200000 << (e & 1), e - 1 << 23).to(tl.float32, bitcast=True)
    else:
        step = _half(ptr + T.D)
    if T.FACTOR_BITS > 0:
        step *= _factor(ptr, first // T.GROUP, 0, T)
    if T.M > 0:
        offset = _half(ptr + T.M)
        if T.FACTOR_BITS > 0:
            offset = offset * _factor(ptr, first // T.GROUP, 1, T) * -1.0

    quads = _quads(ptr, first, T)
    weights: tl.tuple = ()
    for i in tl.static_range(8):
        if T.IQ4 or T.MXFP4:
            level = shuffle_lookup(
                quads[i // 4] >> 8 * (i % 4), _IQ4_LEVELS if T.IQ4 else _DOUBLED_E2M1
            )
        else:  # the code becomes the low bits of 2**23
            raised = permute(quads[i // 4], 0x4B000000, 0x7440 + i % 4).to(tl.float32, bitcast=True)
            level = raised - (2.0**23 + (0 if T.M else 1 << T.BITS - 1))
        weights += (tl.fma(level, step, offset) if T.M > 0 else level * step,)
    at = columns(vector * 8, 8)
    tl.store(flat_pointers(out, at), narrow(stack(weights), out.ptr.dtype.element_ty), at < count)


@triton.jit
def unpack_vectors(
    words_ptr: tl.tensor,
    blocks_ptr: tl.tensor,
    count: tl.tensor,
    T: tl.constexpr,
    INDEX: tl.constexpr,
    VECTORS: tl.constexpr,
) -> None:
    vector, ptr, first = _vectors(blocks_ptr, count, T, INDEX, VECTORS)
    tl.store(
        words_ptr + columns(vector * 2, 2),
        stack(_quads(ptr, first, T)),
        (vector * 8 < count)[:, None],
    )


def unpack_codes(block: BlockType, data: torch.Tensor) -> torch.Tensor:
    """Each weight's unsigned code in a byte, for the kernel that repacks them."""
    count = data.numel() // block.nbytes * block.size
    words = data.new_empty(count // 4, dtype=torch.int32)
    options = {"T": layout_of(block), "INDEX": index_type(count, ()), "VECTORS": 512}
    launch(unpack_vectors, cdiv(count, 8 * 512), (words, data, count), **options, num_warps=4)
    return words.view(torch.uint8)


def decoder(block: BlockType, data: torch.Tensor, out: torch.Tensor) -> Job[torch.Tensor]:
    count = out.numel()
    options = {"T": layout_of(block), "INDEX": index_type(count, [out])}

    def run(config: Config) -> torch.Tensor:
        args = (*as_matrices(1, out), data, count)
        launch(decode_vectors, cdiv(count, 8 * config["VECTORS"]), args, **options, **config)
        return out

    problem = Problem(f"gguf.{block.name.lower()}.decode", out.dtype, *out.shape)
    return vector_job(problem, as_matrix(out), run, decode_vectors)
