"""Solves weights that share their input: prunes them, searches scales, and chooses codes."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from weightpress.backends import Backend, without_autocast
from weightpress.calibration.solver import scales
from weightpress.calibration.solver.blocks import solve_blocks
from weightpress.calibration.solver.codes import ColumnSolver
from weightpress.calibration.solver.hessian import damped, output_errors, typical_diagonal
from weightpress.calibration.solver.pruning import prune
from weightpress.calibration.solver.scales import Grid
from weightpress.formats.base import Format
from weightpress.formats.gguf import GgufFormat
from weightpress.ops import decode, encode_as
from weightpress.packed import Packed
from weightpress.planning.pruning import Pruning
from weightpress.quant.scheme import QParams, Scheme
from weightpress.quant.weight import QuantizedWeight
from weightpress.specs import Spec


class Target(NamedTuple):
    format: Format
    matrix: torch.Tensor  # fp32 [N, K]: the weight to come close to
    dtype: torch.dtype  # of the dense weight


class Solution(NamedTuple):
    packed: Packed
    decoded: torch.Tensor
    rounded: torch.Tensor  # what the weight would decode to without calibration
    error: float  # of the layer's output, over that output's norm
    rounding_error: float  # the same for `rounded`. It is never the smaller


def scheme_of(format: Format) -> Scheme | None:
    """None for a format that stores weights as they are."""
    return getattr(format, "scheme", None)


@without_autocast
def solve(
    targets: Sequence[Target],
    hessians: torch.Tensor,
    tokens: torch.Tensor | None,
    pruning: Pruning | None,
    backend: Backend,
) -> list[Solution]:
    """The rows of the `targets` in turn are divided evenly among the `hessians` [experts, K, K].

    The targets have one format and dtype. `tokens` [experts] are those that each H was summed over.
    """
    heights, format = [len(target.matrix) for target in targets], targets[0].format
    wanted = torch.cat([t.matrix for t in targets]).view(len(hessians), -1, hessians.shape[1])
    rounded = []
    for target in targets:
        dense = target.matrix.to(target.dtype)
        dense = pruning.apply(dense, format, backend) if pruning else dense
        rounded.append(encode_as(target.format, dense, backend))

    safe = damped(hessians, tokens)
    weights = prune(wanted, safe, heights, pruning.amount) if pruning else wanted
    parts = [w.to(targets[0].dtype) for w in weights.flatten(0, 1).split_with_sizes(heights)]
    if scheme_of(format):
        keep = weights.mT != 0 if pruning or format.sparse else None
        solved = list(_quantize(targets, parts, weights.mT.contiguous(), safe, keep, backend))
    else:
        solved = [encode_as(format, part, backend) for part in parts]

    hessians = hessians / typical_diagonal(hessians)

    def score(matrices: torch.Tensor) -> list[float]:
        rows = output_errors(matrices.view_as(wanted), hessians).double()
        return (
            torch.stack([part.sum() for part in rows.split_with_sizes(heights)])
            .clamp(min=0)
            .tolist()
        )

    ours, plain = ([decode(p, backend=backend) for p in side] for side in (solved, rounded))
    sizes = score(wanted)
    after, before = (score(torch.cat(side) - wanted.flatten(0, 1)) for side in (ours, plain))
    solutions = []
    for i, size in enumerate(sizes):
        errors = [(squared[i] / (size or 1)) ** 0.5 for squared in (after, before)]
        if errors[0] < errors[1]:  # which a NaN fails
            solutions.append(Solution(solved[i], ours[i], plain[i], *errors))
        else:
            solutions.append(Solution(rounded[i], plain[i], plain[i], errors[1], errors[1]))
    return solutions


def _quantize(
    targets: Sequence[Target],
    weights: list[torch.Tensor],
    columns: torch.Tensor,
    hessians: torch.Tensor,
    keep: torch.Tensor | None,
    backend: Backend,
) -> Iterator[Packed]:
    solver, format = ColumnSolver(columns, hessians, keep, backend), targets[0].format
    if isinstance(format, GgufFormat):
        blocks = solve_blocks(format, columns, hessians, solver, backend)
        for own, weight in zip(blocks.split_with_sizes([*map(len, weights)]), weights, strict=True):
            yield Packed(format, {"blocks": own.clone()}, Spec.of(weight))
        return

    schemes = [scheme for target in targets if (scheme := scheme_of(target.format))]
    grid = scales.search(schemes, weights, columns, hessians.diagonal(dim1=1, dim2=2), backend)
    tables = (Spec(grid.scheme.granularity.table_shape(w.shape), w.dtype) for w in weights)
    rows_share_scales = sum(table.numel for table in tables) < grid.scales.numel()
    grid, levels = solver.solve(grid, refit=not rows_share_scales)

    top = 0
    for target, weight in zip(targets, weights, strict=True):
        yield _pack(target.format, Spec.of(weight), levels, grid, slice(top, top + len(weight)))
        top += len(weight)


def _pack(format: Format, spec: Spec, levels: torch.Tensor, grid: Grid, rows: slice) -> Packed:
    """Store these `rows`, counted through all experts."""
    scheme, N = grid.scheme, levels.shape[2]

    def own(table: torch.Tensor) -> torch.Tensor:
        experts = table[rows.start // N : (rows.stop - 1) // N + 1]
        return experts.mT.flatten(0, 1)[rows.start % N :][: spec.shape[0]]

    def shared(table: torch.Tensor) -> torch.Tensor:
        return scheme.granularity.shared(own(table), spec.shape).contiguous()

    values, zeros = own(levels).clone(memory_format=torch.contiguous_format), None
    if grid.zeros is not None:
        values += own(grid.zeros).repeat_interleave(grid.run, 1)[:, : spec.shape[1]]
        zeros = shared(grid.zeros).to(torch.int8)
    divisor = None if grid.global_scale is None else own(grid.global_scale)[0]
    qparams = QParams(spec, shared(grid.scales), zeros, divisor)
    weight = QuantizedWeight.from_codes(scheme, scheme.element.to_codes(values), qparams)
    return Packed(format, format.from_quantized(weight)[1], spec)
