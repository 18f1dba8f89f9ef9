"""How the programs that split a tile of the matmul along K add up their parts.

Whichever comes last adds all of them in their own order, so the bits are the same on every run,
and no program waits for another. A part is stored as [token, fragment, g, half], straight from the
threads in which the tensor cores leave it. `fetch` explains those words.
"""

import triton
import triton.language as tl

from weightpress.kernels.common.addressing import columns


@triton.jit
def _places(
    parts_ptr: tl.tensor, tokens: tl.tensor, ROWS: tl.constexpr, TOKENS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """[a lane's tokens * lanes, half]: pointers, and which belong to the first so many tokens."""
    i = tl.arange(0, TOKENS // 2 * ROWS)
    slot, lane = i // (2 * ROWS), i % (2 * ROWS)
    token = slot // 2 * 8 + lane % 4 * 2 + slot % 2
    # Wide tiles are mostly full, so masks would cost more than they save.
    wanted = tl.full(token.shape, True, tl.int1) if TOKENS >= 128 else token < tokens
    return parts_ptr + columns(token * ROWS + lane // 4 * 2, 2), wanted[:, None]


@triton.jit
def hand_in(
    y: tl.tensor,  # [rows, tokens]
    parts_ptr: tl.tensor,
    counter_ptr: tl.tensor,
    split: tl.tensor,
    tokens: tl.tensor,
    SPLITS: tl.constexpr,
) -> tl.tensor:
    """Store a part, and say whether all others are there. If so, the counter is 0 again.

    One thread does the atomic. The first barrier puts every thread's stores before its release, and
    the second every thread's loads after its acquire.
    """
    ROWS: tl.constexpr = y.shape[0]
    TOKENS: tl.constexpr = y.shape[1]
    pointers, wanted = _places(parts_ptr + split * y.numel, tokens, ROWS, TOKENS)
    part = tl.permute(tl.reshape(y, ROWS // 16, 2, 8, TOKENS // 8, 4, 2), 3, 5, 0, 2, 4, 1)
    tl.store(pointers, tl.reshape(part, pointers.shape), wanted)
    tl.debug_barrier()
    last = tl.atomic_add(counter_ptr, 1, sem="acq_rel", scope="gpu") == SPLITS - 1
    tl.debug_barrier()
    tl.store(counter_ptr, 0, last)
    return last


@triton.jit
def add_up(
    parts_ptr: tl.tensor,
    tokens: tl.tensor,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> tl.tensor:
    pointers, wanted = _places(parts_ptr, tokens, ROWS, TOKENS)
    total = tl.load(pointers, wanted, cache_modifier=".cg")
    # Small tiles leave the registers for all loads to be in flight at once.
    AT_ONCE: tl.constexpr = max(256 // TOKENS // (ROWS // 64 + 1), 1)
    for split in tl.range(1, SPLITS, loop_unroll_factor=AT_ONCE):
        total += tl.load(pointers + split * (ROWS * TOKENS), wanted, cache_modifier=".cg")
    total = tl.permute(tl.reshape(total, TOKENS // 8, 2, ROWS // 16, 8, 4, 2), 2, 5, 3, 0, 4, 1)
    return tl.reshape(total, ROWS, TOKENS)
