"""Calibrates one block: smooths it, and then solves its layers in the order that they run."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from weightpress.backends import Backend
from weightpress.calibration import experts
from weightpress.calibration.probe import Pair, Probe
from weightpress.calibration.ranks import Ranks
from weightpress.calibration.smoothing import Smoother, as_parameters
from weightpress.calibration.solver.hessian import cholesky, damped, typical_diagonal
from weightpress.calibration.solver.layer import Target, scheme_of, solve
from weightpress.calibration.statistics import Statistics
from weightpress.errors import InputError, error_context
from weightpress.formats.base import Format
from weightpress.ops import decode, encode_as
from weightpress.packed import Packed
from weightpress.planning.error_guard import require_usual_error
from weightpress.planning.experts import Projection, find_blocks, slice_expert
from weightpress.planning.modules import is_conv1d, is_transposed
from weightpress.planning.plan import ModelWeight
from weightpress.planning.pruning import Pruning
from weightpress.quant.slicing import join_rows
from weightpress.specs import Spec

_DRIFT = 0.5  # the share of the earlier layers' error that a layer tries to undo


class Solved(NamedTuple):
    packed: Packed
    error: float  # of the weight, from what smoothing made of the original
    output_error: float
    rounding_output_error: float


@dataclass
class BlockResult:
    solved: dict[str, Solved] = field(default_factory=dict)  # by the weights' names
    rescaled: dict[str, torch.Tensor] = field(default_factory=dict)  # dense, by parameters' names
    idle_experts: list[str] = field(default_factory=list)  # which no token reached
    # The largest magnitude in each weight's input, and in each module's cached keys and values.
    maxima: dict[str, float] = field(default_factory=dict)


class Settings(NamedTuple):
    siblings: Mapping[str, Sequence[ModelWeight]]  # what engines fuse each weight with
    dtypes: Mapping[str, torch.dtype] | None  # of the dense parameters that smoothing may change
    pruning: Pruning | None
    backend: Backend
    ranks: Ranks
    repeated: dict[str, Statistics]  # of the layers that a run calls more than once


class _Task(NamedTuple):
    """What one rank solves at a time."""

    weights: list[ModelWeight]
    hessians: torch.Tensor
    tokens: torch.Tensor
    shifts: list[torch.Tensor] | None = None  # which undo the drift
    experts: slice = slice(None)  # of a weight that holds all of them


def owner_of(weight: ModelWeight) -> str:
    return weight.parameter.rpartition(".")[0]


class BlockSolver:
    """`compressed` gathers the values that the block's parameters take in the compressed model.

    `pairs` are this rank's batches. Those of the rank `lead` show how the block is built.
    """

    def __init__(self, probe: Probe, pairs: list[Pair], settings: Settings, lead: int) -> None:
        self._probe, self._model, self._pairs, self._settings = probe, probe.model, pairs, settings
        self._ranks, self._lead = settings.ranks, lead
        self._smoothed: dict[str, torch.Tensor] = {}
        self._divisors: dict[str, torch.Tensor] = {}
        self._formats: dict[str, Format] = {}
        self._unsolved: set[str] = set()
        self.compressed: dict[str, torch.Tensor] = {}
        self.result = BlockResult()

    def run(self, weights: Sequence[ModelWeight]) -> None:
        held, stages = defaultdict(list), list[list[str]]()
        for weight in weights:
            held[owner_of(weight)].append(weight)
        self._unsolved = {weight.parameter for weight in weights}
        for found in self._ranks.exchange(self._probe.stages(list(held), self._pairs)):
            known = {name for stage in stages for name in stage}
            stages += [new for stage in found if (new := [n for n in stage if n not in known])]
        if repeats := held.keys() & self._settings.repeated:  # one call cannot show what is shared
            stages = [[name] for stage in stages for name in stage]
        linear = [[name for name in stage if not held[name][0].experts_module] for stage in stages]
        if not repeats:
            self._smooth([[held[name][0] for name in stage] for stage in linear if stage])
        alone = [layers[0] for layers in linear if len(layers) == 1]
        residuals = self._ranks.ask(
            self._lead, lambda: self._probe.residuals(alone, self._pairs[0].compressed)
        )
        for stage, layers in zip(stages, linear, strict=True):
            if layers:
                self._solve_layers([held[name][0] for name in layers], residuals.get(layers[0]))
            for name in (name for name in stage if name not in layers):
                self._solve_experts(name, held[name])

    def _smooth(self, stages: list[list[ModelWeight]]) -> None:
        solved = {w.parameter: w.spec.dtype for stage in stages for w in stage}
        quantized = [s for s in stages if all(w.format and scheme_of(w.format) for w in s)]
        if self._settings.dtypes is None:
            return
        smoother = Smoother(self._probe, self._pairs, {**self._settings.dtypes, **solved})
        int8 = any(weight.activations == "int8" for stage in stages for weight in stage)
        names = [[*map(owner_of, stage)] for stage in quantized]
        folds = self._ranks.ask(self._lead, lambda: smoother.find(names))
        smoother.smooth(folds, set(solved), int8)
        self._smoothed, self._divisors = smoother.smoothed, smoother.divisors
        self.compressed = as_parameters(self._model, self._smoothed)
        for name in self._smoothed.keys() - solved.keys():
            self.result.rescaled[name] = self._smoothed[name].to(self._settings.dtypes[name])

    def _matrix(self, weight: ModelWeight, experts: slice = slice(None)) -> torch.Tensor:
        """The weight after smoothing, as its format sees it."""
        tensor = self._smoothed.get(weight.parameter, self._model.get_parameter(weight.parameter))
        return matrix_view(self._model, weight, tensor)[experts].flatten(0, -2).float()

    def _format(self, weight: ModelWeight) -> Format:
        assert weight.format is not None
        if weight.name not in self._formats:
            fused, format = self._settings.siblings[weight.name], weight.format
            siblings = [own for own in fused if own.format == format]  # GGUF's mixes part them
            if len(siblings) > 1 or weight.stacked:
                dense = (self._matrix(sibling).to(weight.spec.dtype) for sibling in siblings)
                format = format.with_shared_scale(dense)
            self._formats |= {sibling.name: format for sibling in siblings}
        return self._formats[weight.name]

    def _gather(self, weight: ModelWeight, residual: str | None) -> Statistics:
        layer, model = owner_of(weight), self._model
        divisors, dtype = self._divisors.get(layer), model.get_parameter(weight.parameter).dtype
        statistics = Statistics(layer, self._matrix(weight), residual, divisors, dtype)
        unsolved = [self.compressed.get(name, model.get_parameter(name)) for name in self._unsolved]
        for pair in self._pairs:
            statistics.add(self._probe, pair, self.compressed, unsolved)
        return statistics

    def _solve_layers(self, weights: list[ModelWeight], residual: str | None) -> None:
        """Layers with one input. `residual` is the norm to whose input the only one is added."""
        layer = owner_of(weights[0])
        statistics = self._settings.repeated.pop(layer, None) or self._gather(weights[0], residual)
        statistics.add_up(self._ranks)
        hessians, tokens = _finite(layer, statistics.hessian)[None], statistics.tokens
        factor, unit = cholesky(damped(hessians, tokens))[0], typical_diagonal(hessians)[0]
        if tokens:
            self.result.maxima |= {weight.name: float(statistics.largest) for weight in weights}

        def shift(weight: ModelWeight) -> torch.Tensor:
            return (
                _DRIFT
                * torch.cholesky_solve(statistics.drift_of(self._matrix(weight)).T / unit, factor).T
            )

        def task(group: list[ModelWeight]) -> _Task:
            keeps_zeros = group[0].format and group[0].format.sparse and not self._settings.pruning
            return _Task(group, hessians, tokens, None if keeps_zeros else [*map(shift, group)])

        alike = defaultdict(list)
        for index, weight in enumerate(weights):
            alike[weight.format, weight.spec.dtype, index % self._ranks.size].append(weight)
        self._keep(weights, self._ranks.share(alike.values(), lambda g: self._solve(task(g))))

    def _solve_experts(self, name: str, weights: list[ModelWeight]) -> None:
        (block,) = find_blocks(weights).values()
        module: Any = self._model.get_submodule(name)

        def stack(parameter: torch.Tensor) -> torch.Tensor:
            return parameter.mT if is_transposed(module) else parameter

        calls = ((p, self._probe.calls([name], p.compressed, self.compressed)) for p in self._pairs)
        seen = [(pair, found[name]) for pair, found in calls if found]
        routing = experts.Routing(module, stack(module.down_proj), seen)
        self._ranks.add_up(tokens := routing.tokens.clone())
        idle = (tokens == 0).nonzero()[:, 0].tolist()
        self.result.idle_experts += [f"{block.name}.{expert}" for expert in idle]

        def tasks(projection: Projection, first: torch.Tensor | None) -> Iterator[_Task]:
            weight, largest = projection[0][0], 0.0
            count, N, K = stack(self._model.get_parameter(weight.parameter)).shape
            whole = weight.stacked and experts.share_scales(self._format(weight), N, K)
            for batch in (
                [range(count)] if whole else experts.batches(count, N, K, self._ranks.size)
            ):
                hessians, most = routing.statistics(batch, first)
                self._ranks.add_up(hessians)
                some, largest = slice(batch.start, batch.stop), max(largest, most)
                sums = _finite(name, hessians), tokens[some]
                if weight.stacked:
                    yield _Task([weight], *sums, experts=some)
                else:
                    yield _Task([w for parts in projection[some] for w in parts], *sums)
            # Engines use one scale for the inputs of all experts.
            self.result.maxima |= {w.name: largest for parts in projection for w in parts}

        first = None
        for projection in block.first, block.down:
            self._keep(weights, self._ranks.share(tasks(projection, first), self._solve))
            first = stack(self.compressed[projection[0][0].parameter])

    def _solve(self, task: _Task) -> dict[str, Solved]:
        weights, pruning, found = task.weights, self._settings.pruning, {}
        sources = goals = [self._matrix(weight, task.experts) for weight in weights]
        if task.shifts:
            goals = [shift.add_(source) for shift, source in zip(task.shifts, sources, strict=True)]
        targets = [
            Target(self._format(w), goal, w.spec.dtype)
            for w, goal in zip(weights, goals, strict=True)
        ]
        with error_context(f"tensor {weights[0].name}"):
            solutions = solve(targets, task.hessians, task.tokens, pruning, self._settings.backend)
        for weight, source, goal, ours in zip(weights, sources, goals, solutions, strict=True):
            if not pruning:
                with error_context(f"tensor {weight.name}"):
                    require_usual_error(ours.packed._format.as_stored(), ours.rounded, goal)
            error = float((ours.decoded - source).norm() / source.norm().clamp(min=1e-30))
            found[weight.name] = Solved(ours.packed, error, ours.error, ours.rounding_error)
        return found

    def _keep(self, weights: list[ModelWeight], results: list[dict[str, Solved]]) -> None:
        pieces = defaultdict(list)
        for name, solved in (item for result in results for item in result.items()):
            pieces[name].append(solved)
        for weight in (weight for weight in weights if weight.name in pieces):
            self.result.solved[weight.name] = solved = _join(pieces[weight.name])
            dense = decode(solved.packed, backend=self._settings.backend)
            set_weight(self._model, self.compressed, weight, dense)
            self._unsolved.discard(weight.parameter)


def _join(pieces: list[Solved]) -> Solved:
    """One weight from runs of its rows. Its errors are the root mean squares of theirs."""
    if len(pieces) == 1:
        return pieces[0]
    parts = [piece.packed for piece in pieces]
    format, heights = parts[0]._format, [part.shape[0] for part in parts]
    rows = join_rows(
        [format.to_quantized(part.tensors, Spec(part.shape, part.dtype), False) for part in parts]
    )
    spec = Spec((sum(heights), parts[0].shape[1]), parts[0].dtype)
    squares = torch.tensor([piece[1:] for piece in pieces], dtype=torch.float64).square()
    means = squares.T @ squares.new_tensor(heights) / sum(heights)
    return Solved(Packed(format, format.from_quantized(rows)[1], spec), *means.sqrt().tolist())


def matrix_view(model: Any, weight: ModelWeight, tensor: torch.Tensor) -> torch.Tensor:
    """The part of a parameter's `tensor` that is this weight: [N, K], or [experts, N, K]."""
    module = model.get_submodule(owner_of(weight))
    if not weight.experts_module:
        return tensor.T if is_conv1d(module) else tensor
    stack = tensor.mT if is_transposed(module) else tensor
    return stack if weight.stacked else slice_expert(weight, stack)


def set_weight(
    model: Any, values: dict[str, torch.Tensor], weight: ModelWeight, matrix: torch.Tensor
) -> None:
    """Put a weight's matrix into `values`, which has the model's parameters by name."""
    if weight.parameter not in values or not weight.experts_module:
        values[weight.parameter] = torch.empty_like(model.get_parameter(weight.parameter))
    view = matrix_view(model, weight, values[weight.parameter])
    view.copy_(matrix.view(view.shape))


def rounded_values(
    model: Any, weights: Sequence[ModelWeight], backend: Backend
) -> dict[str, torch.Tensor]:
    """The model's parameters that hold these weights, rounded to nearest in their formats."""
    values: dict[str, torch.Tensor] = {}
    for weight in weights:
        assert weight.format is not None
        matrix = matrix_view(model, weight, model.get_parameter(weight.parameter)).flatten(0, -2)
        with error_context(f"tensor {weight.name}"):
            packed = encode_as(weight.format, matrix.to(weight.spec.dtype), backend)
        set_weight(model, values, weight, decode(packed, backend=backend))
        values |= dict.fromkeys(weight.tied, values[weight.parameter])
    return values


def _finite(layer: str, sums: torch.Tensor) -> torch.Tensor:
    if not sums.isfinite().all():
        raise InputError(f"the inputs of {layer} are not finite; the model may need a wider dtype")
    return sums
