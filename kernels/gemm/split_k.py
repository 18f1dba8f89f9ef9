"""Split-K: how the programs that share an output tile add up their partial sums.

Each stores its partial and increments the tile's counter. The last to arrive reduces all partials
in the order of the splits, so the bits are the same on every run and no program waits for another.
A partial is stored as [token, row block, g, half], straight from the threads that hold the
accumulator. The package's docstring draws those axes.
"""

import triton
import triton.language as tl

from weightpress.kernels.common.addressing import columns


@triton.jit
def _partial_pointers(
    partials_ptr: tl.tensor, tokens: tl.tensor, ROWS: tl.constexpr, TOKENS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers [tokens of a lane * lanes, half] into a partial, and a mask for real tokens."""
    i = tl.arange(0, TOKENS // 2 * ROWS)
    slot, lane = i // (2 * ROWS), i % (2 * ROWS)
    token = slot // 2 * 8 + lane % 4 * 2 + slot % 2
    # Wide tiles are mostly full, so masks would cost more than they save.
    mask = tl.full(token.shape, True, tl.int1) if TOKENS >= 128 else token < tokens
    return partials_ptr + columns(token * ROWS + lane // 4 * 2, 2), mask[:, None]


@triton.jit
def store_partial(
    y: tl.tensor,  # [rows, tokens]
    partials_ptr: tl.tensor,
    counter_ptr: tl.tensor,
    split: tl.tensor,
    tokens: tl.tensor,
    splits: tl.tensor,
) -> tl.tensor:
    """Store this split's partial, and return whether it was the last. If so, reset the counter.

    One thread does the atomic. The first barrier puts every thread's stores before its release, and
    the second puts every thread's loads after its acquire.
    """
    ROWS: tl.constexpr = y.shape[0]
    TOKENS: tl.constexpr = y.shape[1]
    pointers, mask = _partial_pointers(partials_ptr + split * y.numel, tokens, ROWS, TOKENS)
    partial = tl.permute(tl.reshape(y, ROWS // 16, 2, 8, TOKENS // 8, 4, 2), 3, 5, 0, 2, 4, 1)
    tl.store(pointers, tl.reshape(partial, pointers.shape), mask)
    tl.debug_barrier()
    last = tl.atomic_add(counter_ptr, 1, sem="acq_rel", scope="gpu") == splits - 1
    tl.debug_barrier()
    tl.store(counter_ptr, 0, last)
    return last


@triton.jit
def reduce_partials(
    partials_ptr: tl.tensor,
    tokens: tl.tensor,
    splits: tl.tensor,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> tl.tensor:
    """The sum of a tile's partials, as [ROWS, TOKENS]."""
    pointers, mask = _partial_pointers(partials_ptr, tokens, ROWS, TOKENS)
    acc, done = tl.zeros(pointers.shape, tl.float32), tl.zeros_like(splits)
    # Small tiles leave the registers for several partials to be in flight at once.
    UNROLL: tl.constexpr = max(8192 // (ROWS * TOKENS), 1)
    while done < splits:
        for i in tl.static_range(UNROLL):
            present = mask if i == 0 else tl.where(done + i < splits, mask, False)
            offset = (done + i) * (ROWS * TOKENS)
            acc += tl.load(pointers + offset, present, 0.0, cache_modifier=".cg")
        done += UNROLL
    acc = tl.permute(tl.reshape(acc, TOKENS // 8, 2, ROWS // 16, 8, 4, 2), 2, 5, 3, 0, 4, 1)
    return tl.reshape(acc, ROWS, TOKENS)
