"""Smoothing, after AWQ: scale up the columns whose inputs are large, and scale those inputs down.

The inverse scales fold into the norm or the linear layer that makes the input. No architecture is
known here. A fold is made only if a run shows that it leaves the block's output unchanged.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from weightpress.calibration.probe import Pair, Probe, first_argument
from weightpress.calibration.settings import Call
from weightpress.calibration.statistics import token_weights
from weightpress.calibration.streams import Overrides, watching
from weightpress.planning.modules import is_conv1d, is_linear
from weightpress.planning.names import key_of

_STRENGTH, _STRENGTH_FOR_INT8_ACTIVATIONS = 0.3, 0.5
_MOST_SCALE = 32
_NEIGHBOURS = 4  # the modules before a layer that are tried
_ENOUGH_TOKENS = 4096  # to know each channel's size
_PLAIN = (torch.Tensor, bool, int, float, str, torch.dtype, torch.device, type(None))


class Fold(NamedTuple):
    """A way to divide each channel of some layers' input by a scale of its own."""

    layers: list[str]
    producer: str
    offset: float  # 1 for a norm that applies `1 + weight`
    channels: torch.Tensor  # for each of the layers' columns, the producer's channel


class _Run(NamedTuple):
    outcome: torch.Tensor  # all that the block returns, or leaves in its arguments
    inputs: dict[str, torch.Tensor]  # of its modules that have a weight, as they are called


def _floats(tree: Any) -> torch.Tensor:
    leaves = (x for x in tree_leaves(tree) if isinstance(x, torch.Tensor))
    floats = [x.flatten().float() for x in leaves if x.is_floating_point()]
    return torch.cat(floats or [torch.zeros(0)]).nan_to_num(0, 0, 0)


def _distance(now: torch.Tensor | None, then: torch.Tensor) -> float:
    return math.inf if now is None or now.shape != then.shape else float((now - then).norm())


class Smoother:
    """`smoothed` gathers the block's changed parameters, in fp32.

    `dtypes` has, for each parameter that may change, the dtype in which it is stored.
    """

    def __init__(self, probe: Probe, pairs: list[Pair], dtypes: Mapping[str, torch.dtype]) -> None:
        self._probe, self._model, self._pairs, self._dtypes = probe, probe.model, pairs, dtypes
        self.smoothed: dict[str, torch.Tensor] = {}
        self.divisors: dict[str, torch.Tensor] = {}  # of each layer's input

    @property
    def _call(self) -> Call:
        return self._pairs[0].compressed

    def find(self, stages: list[list[str]]) -> list[tuple[Fold, torch.Tensor]]:
        """The folds that leave the block's output unchanged, each with its channels' sizes."""
        # A block could hand a scaled tensor to a later one inside an object that we cannot compare.
        if not stages or not all(isinstance(leaf, _PLAIN) for leaf in tree_leaves(self._call)):
            return []
        expected = self._run({})
        if not all(stage[0] in expected.inputs for stage in stages):  # a run misses some branch
            return []
        folds = [fold for stage in stages if (fold := self._find(stage, expected))]
        sizes = self._input_sizes([fold.layers[0] for fold in folds])
        return [(fold, sizes[fold.layers[0]]) for fold in folds]

    def smooth(
        self, folds: list[tuple[Fold, torch.Tensor]], solved: set[str], int8_activations: bool
    ) -> None:
        """`solved` are the weights that are quantized afterwards, and so need no rounding here."""
        strength = _STRENGTH_FOR_INT8_ACTIVATIONS if int8_activations else _STRENGTH
        for fold, sizes in reversed(folds):  # a producer's rows change before its columns
            self._apply(fold, sizes, strength, solved)

    def _value(self, name: str) -> torch.Tensor:
        found = self.smoothed.get(name)
        return self._model.get_parameter(name).float() if found is None else found

    def _weighted(self) -> dict[str, torch.nn.Module]:
        named = self._probe.block.named_modules(prefix=self._probe.name)
        return {name: m for name, m in named if m._parameters.get("weight") is not None}

    def _run(self, overrides: Overrides) -> _Run:
        calls: list[Any] = []
        inputs: dict[str, torch.Tensor] = {}
        with (
            watching({"": self._probe.block}, lambda _, call: calls.append(call)),
            watching(self._weighted(), lambda name, call: inputs.setdefault(name, _floats(call))),
        ):
            output = self._probe.run(self._call, overrides)
        return _Run(_floats((output, calls)), inputs)

    def _find(self, layers: list[str], expected: _Run) -> Fold | None:
        # Other inputs may take a branch that these did not, and it may read the producer's output.
        idle = (
            m._parameters["weight"] for n, m in self._weighted().items() if n not in expected.inputs
        )
        unseen = {size for weight in idle if weight is not None for size in weight.shape}
        for fold in self._candidates(layers, list(expected.inputs)):
            if (count := int(fold.channels.max()) + 1) in unseen or len(fold.channels) in unseen:
                continue
            # Powers of two change no rounding, so a true fold is all but exact.
            generator, device = torch.Generator().manual_seed(0), expected.outcome.device
            scales = torch.randint(-1, 2, (count,), generator=generator).exp2().to(device)
            columns, rows = self._scale_columns(fold, scales), self._scale_rows(fold, scales)
            folded = self._run(as_parameters(self._model, columns | rows))
            # Another reader may count only on other inputs, as sparse attention's indexer does.
            others = (
                (folded.inputs.get(n), x) for n, x in expected.inputs.items() if n not in layers
            )
            if any(_distance(now, then) > 0.1 * then.norm() for now, then in others):
                continue
            if not (error := _distance(folded.outcome, expected.outcome)):
                return fold
            unfolded = self._run(as_parameters(self._model, columns)).outcome
            precise = self._model.get_parameter(next(iter(rows))).dtype == torch.float32
            share = 1e-4 if precise else 0.02
            if error < share * _distance(unfolded, expected.outcome) < math.inf:
                return fold
        return None

    def _candidates(self, layers: list[str], order: list[str]) -> Iterator[Fold]:
        K = _matrix(self._model, layers[0], self._value(key_of(layers[0], "weight"))).shape[1]
        for name in order[: order.index(layers[0])][::-1][:_NEIGHBOURS]:
            module = self._model.get_submodule(name)
            own = [key_of(name, key) for key, p in module._parameters.items() if p is not None]
            weight, columns = self._value(key_of(name, "weight")), torch.arange(K)
            if not all(key in self._dtypes for key in own):
                continue
            if weight.shape == (K,):
                yield from (Fold(layers, name, offset, columns) for offset in (0, 1))
            elif is_linear(module) and (N := len(_matrix(self._model, name, weight))) == K:
                yield Fold(layers, name, 0, columns)
            elif is_linear(module) and K % N == 0:  # several heads share each head of values
                parent = self._model.get_submodule(name.rpartition(".")[0])
                if isinstance(size := getattr(parent, "head_dim", None), int) and N % size == 0:
                    heads = torch.arange(N).view(-1, size).repeat_interleave(K // N, 0)
                    yield Fold(layers, name, 0, heads.flatten())

    def _scale_columns(self, fold: Fold, scales: torch.Tensor) -> dict[str, torch.Tensor]:
        changed = {}
        for layer in fold.layers:
            name, columns = key_of(layer, "weight"), scales[fold.channels]
            matrix = _matrix(self._model, layer, self._value(name))
            changed[name] = _matrix(self._model, layer, matrix * columns)
        return changed

    def _scale_rows(self, fold: Fold, scales: torch.Tensor) -> dict[str, torch.Tensor]:
        weight = self._value(name := key_of(fold.producer, "weight"))
        if weight.ndim == 1:
            changed = {name: (weight + fold.offset) / scales - fold.offset}
        else:
            matrix = _matrix(self._model, fold.producer, weight) / scales[:, None]
            changed = {name: _matrix(self._model, fold.producer, matrix)}
        if (bias := key_of(fold.producer, "bias")) in self._dtypes:
            changed[bias] = self._value(bias) / scales
        return changed

    def _input_sizes(self, layers: list[str]) -> dict[str, torch.Tensor]:
        """The sum of squares of each channel, over some batches from all through the data."""
        sizes: dict[str, Any] = dict.fromkeys(layers, 0)
        each = max(first_argument(self._call)[..., 0].numel(), 1)
        stride = max(len(self._pairs) * each // _ENOUGH_TOKENS, 1)
        for pair in self._pairs[::stride] if layers else ():
            with pair.original_tape.rewind(()):  # the solver needs the same products later
                calls = self._probe.calls(layers, pair.original, {})
            for name, call in calls.items():
                x = pair.real(first_argument(call)).float()
                sizes[name] += (x * token_weights(x)).square().sum(0)
        return sizes

    def _apply(self, fold: Fold, inputs: torch.Tensor, strength: float, solved: set[str]) -> None:
        matrices = (_matrix(self._model, n, self._value(key_of(n, "weight"))) for n in fold.layers)
        weights = sum((matrix.square().sum(0) for matrix in matrices), torch.zeros_like(inputs))
        columns = fold.channels.argsort(stable=True).view(int(fold.channels.max()) + 1, -1)
        scales = (inputs[columns].sum(1) / weights[columns].sum(1)) ** (strength / 2)
        scales = (scales / scales.nanquantile(0.5)).nan_to_num(1, 1)
        scales = scales.masked_fill(scales == 0, 1).clamp(1 / _MOST_SCALE, _MOST_SCALE)

        def stored(scales: torch.Tensor) -> dict[str, torch.Tensor]:
            rows = self._scale_rows(fold, scales).items()
            return {n: t if n in solved else t.to(self._dtypes[n]).float() for n, t in rows}

        if (before := self._value(name := key_of(fold.producer, "weight"))).ndim == 1:
            # Take the scales that the rounded weight really applies.
            exact = (before + fold.offset) / (stored(scales)[name] + fold.offset)
            scales = exact.where((exact / scales).log().abs() < 0.1, 1)
        changed = self._scale_columns(fold, scales) | stored(scales)
        if all(tensor.to(self._dtypes[n]).isfinite().all() for n, tensor in changed.items()):
            self.smoothed |= changed
            self.divisors |= dict.fromkeys(fold.layers, scales[fold.channels])


def _matrix(model: torch.nn.Module, layer: str, weight: torch.Tensor) -> torch.Tensor:
    """A layer's weight as [N, K], or back."""
    return weight.T if is_conv1d(model.get_submodule(layer)) else weight


def as_parameters(model: torch.nn.Module, values: Overrides) -> dict[str, torch.Tensor]:
    return {name: value.to(model.get_parameter(name).dtype) for name, value in values.items()}
