"""Moves a block of experts between the weights of a checkpoint and the stacks that run it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from weightpress.backends import Backend, without_autocast
from weightpress.checkpoint.reader import Checkpoint
from weightpress.nn.experts import GroupedLinear
from weightpress.packed import Packed
from weightpress.placeholder import Placeholder
from weightpress.planning.experts import ExpertBlock, Projection, count_experts
from weightpress.planning.plan import ModelWeight
from weightpress.prepared import prepare, require_alike
from weightpress.quant.slicing import cut_columns, cut_rows, join_rows
from weightpress.stacks import Stack, padded, stack_quantized


class ExpertShard(NamedTuple):
    """What one rank holds of a block."""

    experts: Sequence[int]
    rows: Sequence[tuple[int, int]]  # spans of the first projection
    columns: tuple[int, int]  # of the down projection


@without_autocast
def stack_block(
    block: ExpertBlock,
    load: Callable[[ModelWeight], Packed],
    backend: Backend,
    shard: ExpertShard | None = None,
) -> tuple[Stack, Stack]:
    """The first and the down projection of all experts, or of one rank's `shard`."""

    def stack(projection: Projection, is_first: bool) -> Stack:
        stacked, count = projection[0][0].stacked, count_experts(projection)
        numbers = shard.experts if shard else range(count)
        held = [projection[0]] if stacked else [projection[number] for number in numbers]
        ready = [[prepare(load(weight), backend=backend) for weight in parts] for parts in held]
        like = require_alike([part for parts in ready for part in parts], 0, "a block of experts")[
            0
        ]
        if stacked:
            N, whole = like.shape[0] // count, like._quantized()
            if shard is None and N % 16 == 0:
                return Stack(like, count, N)
            experts = [cut_rows(whole, n * N, (n + 1) * N) for n in numbers]
        else:
            experts = [join_rows([part._quantized() for part in parts]) for parts in ready]
        if shard is None:
            return stack_quantized(like, [[expert] for expert in experts])
        if is_first:
            return stack_quantized(like, [[cut_rows(e, *s) for s in shard.rows] for e in experts])
        return stack_quantized(like, [[cut_columns(e, *shard.columns)] for e in experts])

    return stack(block.first, True), stack(block.down, False)


def empty_stacks(block: ExpertBlock) -> tuple[Stack, Stack]:
    """As `stack_block`, on the meta device."""

    def stack(projection: Projection) -> Stack:
        first, count = projection[0][0], count_experts(projection)
        assert first.format is not None
        N = sum(part.matrix.shape[0] for part in projection[0]) // (count if first.stacked else 1)
        rows = first.matrix._replace(shape=(count * padded(N), first.matrix.shape[1]))
        return Stack(Placeholder(first.format, rows), count, N)

    return stack(block.first), stack(block.down)


@without_autocast
def unstack(projection: Projection, layer: GroupedLinear) -> dict[str, Packed]:
    """The inverse of `stack_block` for one projection: each of its weights, on the CPU."""
    prepared, N = layer.prepared, layer.out_features
    whole, packed = replace(prepared._quantized(), dtype=prepared.dtype), {}
    experts = [cut_rows(whole, n * padded(N), n * padded(N) + N) for n in range(layer.experts)]
    if projection[0][0].stacked:
        experts = [join_rows(experts)]
    for parts, expert in zip(projection, experts, strict=True):
        for number, weight in enumerate(parts):
            height = weight.matrix.shape[0]
            rows = cut_rows(expert, number * height, (number + 1) * height)
            packed[weight.name] = Packed(*prepared._format.from_quantized(rows), weight.matrix).to(
                "cpu"
            )
    return packed


def stray_tensors(block: ExpertBlock, checkpoint: Checkpoint) -> list[str]:
    """The block's tensors that no stack uses, but for fused biases and AutoGPTQ's zero biases."""
    used = {weight.name for weight in block.weights}
    return [
        name
        for name in checkpoint.weights
        if name.startswith(f"{block.name}.") and name not in used
        if not name.endswith("_proj_bias")
        if not name.endswith(".bias") or checkpoint.source.read(name).any()
    ]
