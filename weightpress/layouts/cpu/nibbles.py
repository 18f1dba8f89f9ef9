"""Integers of 2 to 8 bits as the nibbles that `_weight_int4pack_mm_for_cpu` multiplies by.

That matmul takes blocks of 32 or 64 rows. A block has a run of bytes for each column, with the
first half of its rows in the low nibbles. A weight is `(nibble - 8) * scale + offset`.

A code of over 4 bits is two nibbles, `16 * top + low`, so each group of columns is there twice.
A top of under 4 bits is stored *folded*, as planes of 2 and 1 bits that fill every nibble, and is
unfolded for each call. In memory the codes are int32 [row blocks, groups, words], the top first.
"""

import functools

import torch

_ONES = 0x11111111


def _join_halves(nibbles: torch.Tensor, rows: int, group: int) -> torch.Tensor:
    """From uint8 [N, K] to int32 [row blocks, groups, words]."""
    low, high = nibbles.view(-1, 2, rows // 2, nibbles.shape[1]).unbind(1)
    pairs = (high << 4).bitwise_or_(low).mT.contiguous()
    return pairs.view(len(pairs), -1, group * rows // 2).view(torch.int32)


@functools.cache
def block_rows() -> int:
    """The rows in a block, which torch chooses by the CPU. 0 if its matmul is not vectorized."""
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return 0
    with torch.utils._python_dispatch._disable_current_modes():
        nibbles = (torch.arange(128 * 32, device="cpu") % 251 % 16).view(128, 32).to(torch.uint8)
        theirs = torch._convert_weight_to_int4pack_for_cpu(nibbles.int(), 1).view(torch.int32)
        ours = {rows: _join_halves(nibbles, rows, 32).view_as(theirs) for rows in (32, 64)}
        return next((rows for rows, words in ours.items() if torch.equal(words, theirs)), 0)


def _planes(bits: int) -> list[tuple[int, int]]:
    """The lowest bit and the width of each plane of a folded top."""
    return [(bits & 2 if width == 1 else 0, width) for width in (2, 1) if bits & width]


def pack(codes: torch.Tensor, bits: int, rows: int, group: int) -> torch.Tensor:
    """Pack int8 [N, K], where `rows` divides N and `group` divides K."""
    raised = codes.view(torch.uint8) + (1 << bits - 1)
    top = _join_halves(raised >> 4 if bits > 4 else raised, rows, group)
    parts = [] if bits % 4 else [top]
    for low, width in _planes(bits):
        pieces = (top >> low & _ONES * (2**width - 1)).chunk(4 // width, 2)
        parts.append(sum((piece << width * i for i, piece in enumerate(pieces)), 0 * pieces[0]))
    if bits > 4:
        parts.append(_join_halves(raised & 15, rows, group))
    return torch.cat(parts, 2).view(torch.uint8).view(len(codes), -1)


def unfold(stored: torch.Tensor, bits: int, rows: int, group: int) -> torch.Tensor:
    """The bytes as the matmul takes them."""
    if bits % 4 == 0:
        return stored
    words = stored.view(len(stored) // rows, -1, group * rows * bits // 8).view(torch.int32)
    quarter, planes = words.shape[2] // bits, []
    for low, width in _planes(bits):
        shifts = _shifts(width, words.device)
        plane = words[:, :, None, low * quarter : (low + width) * quarter] >> shifts
        planes.append(plane.bitwise_and_(_ONES * (2**width - 1)).flatten(2))
    top = planes[0].add_(_ONES * (8 - (1 << bits % 4 - 1)))  # so that a nibble of 8 is 0
    top = top.add_(planes[1], alpha=4) if len(planes) == 2 else top
    whole = torch.cat([top, words[:, :, -4 * quarter :]], 2) if bits > 4 else top
    return whole.view(torch.uint8).view(len(stored), -1)


@functools.cache
def _shifts(width: int, device: torch.device) -> torch.Tensor:
    return torch.arange(0, 4, width, dtype=torch.int32, device=device)[:, None]


def unpack(stored: torch.Tensor, bits: int, rows: int, group: int) -> torch.Tensor:
    """The inverse of `pack`."""
    blocks = len(stored) // rows
    pairs = unfold(stored, bits, rows, group).view(blocks, -1, 1 + (bits > 4), group, rows // 2)
    if bits > 4:
        top, low = pairs.unbind(2)
        halves = (top << 4 | low & 15) ^ 128, (top & 240 | low >> 4) ^ 128
    else:
        halves = (pairs & 15) - 8, (pairs >> 4) - 8
    codes = torch.cat([half.view(blocks, -1, rows // 2).mT for half in halves], 1)
    return codes.flatten(0, 1).view(torch.int8)


def scales_and_offsets(scales: torch.Tensor, bits: int) -> torch.Tensor:
    """From stored scales, the matmul's pairs of bf16 as int32. An offset is the high half."""
    if bits <= 4:
        return scales.to(torch.int32, memory_format=torch.contiguous_format)
    # The top has (16 scale, 0), and the low nibble (scale, 8 scale). A bf16 doubles by adding 128.
    added, factors = _doublings()
    return torch.addcmul(added, scales[:, None], factors).contiguous().flatten(0, 1)


@functools.cache
def _doublings() -> tuple[torch.Tensor, ...]:
    table = [[[4 * 128], [3 * 128 << 16]], [[1], [0x10001]]]
    return torch.tensor(table, dtype=torch.int32, device="cpu")[..., None].unbind()
