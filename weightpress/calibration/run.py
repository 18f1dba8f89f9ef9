"""Calibrates a model, block by block, and leaves the model itself as it was."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch

from weightpress.backends import Backend
from weightpress.calibration.block import (
    BlockResult,
    BlockSolver,
    Settings,
    owner_of,
    rounded_values,
    set_weight,
)
from weightpress.calibration.kv_cache import cache_maxima
from weightpress.calibration.probe import Pair, Probe, real_tokens
from weightpress.calibration.ranks import Ranks
from weightpress.calibration.samples import Samples
from weightpress.calibration.settings import Call
from weightpress.calibration.smoothing import as_parameters
from weightpress.calibration.solver.layer import scheme_of
from weightpress.calibration.streams import Overrides, Stream, find_blocks, stopping_at
from weightpress.calibration.survey import count_calls, sum_over_calls
from weightpress.errors import InputError
from weightpress.formats.rowwise import Rowwise
from weightpress.ops import decode
from weightpress.planning import experts
from weightpress.planning.modules import is_linear, tied_parameters
from weightpress.planning.plan import ModelWeight, Plan
from weightpress.planning.pruning import Pruning
from weightpress.planning.roles import sibling_key

_TAPE_BYTES = 1 << 30  # for all batches


class Store:
    """Where a run keeps each block's result. This one keeps them in memory."""

    def __init__(self) -> None:
        self.results: dict[str, BlockResult] = {}

    def enter(self, block: str) -> None:
        """Called before the block's weights are used."""

    def load(self, block: str) -> BlockResult | None:
        """The block's result, if an earlier run has left one."""
        return None

    def save(self, block: str, result: BlockResult) -> None:
        self.results[block] = result


def solvable(model: Any, plan: Plan, weights: Sequence[ModelWeight]) -> list[ModelWeight]:
    """Those of `weights` that the solver can improve. Raises if there is none."""
    blocks = experts.find_blocks(w for w in weights if w.experts_module).values()
    fused = {weight.name for block in blocks for weight in block.weights}

    def can_solve(weight: ModelWeight) -> bool:
        format = weight.format
        if format is None or isinstance(format, Rowwise) or not (plan.prune or scheme_of(format)):
            return False
        if not weight.parameter or weight.tied or weight.is_table or not weight.spec.numel:
            return False
        return weight.name in fused or is_linear(model.get_submodule(owner_of(weight)))

    if not (found := list(filter(can_solve, weights))):
        raise InputError(
            "calibration needs a layer that is quantized, or pruned weight by weight; there is none"
        )
    return found


def rounded_tables(weights: Sequence[ModelWeight]) -> list[ModelWeight]:
    return [w for w in weights if w.is_table and w.parameter and w.format and scheme_of(w.format)]


class _Batch(NamedTuple):
    original: Stream
    compressed: Stream
    masks: list[torch.Tensor]
    held_out: bool

    def pair(self, room: int) -> Pair:
        """The batch where its streams wait, with tapes that hold `room` bytes together."""
        tapes = (stream.tape.limit(room // 2) for stream in self[:2])
        return Pair(self.original.call, self.compressed.call, self.masks, *tapes)


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """No dropout and no gradients, and the same random numbers for a model that draws any."""
    with ExitStack() as stack:
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
            module.training = False
        devices = {p.device for p in model.parameters() if p.is_cuda}
        stack.enter_context(torch.random.fork_rng(devices))
        torch.default_generator.manual_seed(0)
        for kind in {"cpu", *(device.type for device in devices)}:
            stack.enter_context(torch.autocast(kind, enabled=False))
        with torch.no_grad():
            yield


class Calibrator:
    """`dtypes` has the stored dtype of each dense parameter that smoothing may change.

    With None for it, nothing is smoothed. `cached` are the modules whose KV cache is measured.
    `tables` are the embeddings and heads that are rounded; the layers make up for that too.
    """

    def __init__(
        self,
        model: Any,
        weights: Sequence[ModelWeight],
        dtypes: Mapping[str, torch.dtype] | None,
        pruning: Pruning | None,
        backend: Backend,
        store: Store,
        ranks: Ranks,
        cached: Sequence[str] = (),
        tables: Sequence[ModelWeight] = (),
    ) -> None:
        with torch.no_grad():
            self._tables = rounded_values(model, tables, backend)
        self._ranks, self._cached = ranks, cached
        self._model, self._store, self._weights = model, store, {w.name: w for w in weights}
        families, tied = defaultdict(list), tied_parameters(model)
        for weight in weights:
            families[sibling_key(weight.name)].append(weight)
        siblings = {weight.name: families[sibling_key(weight.name)] for weight in weights}
        alone = dtypes and {name: dtype for name, dtype in dtypes.items() if name not in tied}
        self._settings = Settings(siblings, alone, pruning, backend, ranks, {})
        names = find_blocks(model, map(owner_of, weights))
        self._pending: dict[str, list[ModelWeight]] = {name: [] for name in names}
        for weight in weights:
            block = owner_of(weight)
            while block and block not in self._pending:
                block = block.rpartition(".")[0]
            self._pending.get(block, []).append(weight)
        self._divergences: list[torch.Tensor] = []

    def survey(self, samples: Samples) -> set[str]:
        """The modules that the samples reach, among the layers and `cached`. Call it first."""
        model, ranks = self._model, self._ranks
        layers = {owner_of(weight): weight for weight in self._weights.values()}
        with evaluating(model):
            calls = count_calls(model, [*layers, *self._cached], samples.fit)
            linear = {name: w for name, w in layers.items() if not w.experts_module}
            widths = {name: w.matrix.shape[1] for name, w in linear.items() if calls[name] > 1}
            device = next(p.device for p in model.parameters() if not p.is_meta)
            own = samples.fit[ranks.rank :: ranks.size]
            self._settings.repeated.update(sum_over_calls(model, widths, own, device))
        return set(calls)

    def run(self, samples: Samples, progress: Callable[[int, int], object]) -> float | None:
        """Save each block's result, and return the KL divergence on the held-out samples."""
        model, pending, ranks = self._model, self._pending, self._ranks
        calls = [(call, False) for call in samples.fit] + [(c, True) for c in samples.held_out]
        total = left = self._pending_bytes()
        with evaluating(model), stopping_at(model, pending), ExitStack() as stack:
            batches = [self._start(*call, stack) for call in calls[ranks.rank :: ranks.size]]
            while waiting := self._waiting(batches):
                progress(total - left, total)
                block = next(name for name in pending if name in waiting)
                overrides = self._solve(block, batches)
                left = self._pending_bytes()
                batches = [batch for batch in batches if left or batch.held_out]
                for batch in batches:
                    self._advance(batch, block, overrides)
        progress(total, total)
        divergences = [part for parts in ranks.exchange(self._divergences) for part in parts]
        return float(torch.cat(divergences).mean()) if divergences else None

    def _waiting(self, batches: list[_Batch]) -> set[str]:
        """The blocks at which any rank has a stream."""
        own = {stream.block for batch in batches for stream in batch[:2] if stream.block}
        return set().union(*self._ranks.exchange(own))

    def _pending_bytes(self) -> int:
        return sum(weight.spec.nbytes for weights in self._pending.values() for weight in weights)

    def _start(self, call: Call, held_out: bool, stack: ExitStack) -> _Batch:
        batch = _Batch(Stream(self._model, call), Stream(self._model, call), call.masks, held_out)
        stack.callback(batch.original.close)
        stack.callback(batch.compressed.close)
        self._advance(batch, None, {})
        return batch

    def _advance(self, batch: _Batch, block: str | None, overrides: Overrides) -> None:
        for stream, values in (
            (batch.original, {}),
            (batch.compressed, {**self._tables, **overrides}),
        ):
            if stream.block == block:
                self._store.enter(block or "")
                stream.advance(values)
                stream.tape.erase()
        if not (batch.original.block or batch.compressed.block):
            logits = [getattr(stream.output, "logits", None) for stream in batch[:2]]
            if batch.held_out and logits[0] is not None and logits[1] is not None:
                real = (real_tokens(side, batch.masks) for side in logits if side is not None)
                self._divergences.append(kl_divergence(*real))
            batch.original.output = batch.compressed.output = None

    def _solve(self, block: str, batches: list[_Batch]) -> Overrides:
        """Returns the block's parameters as the compressed model has them."""
        weights, model = self._pending.pop(block), self._model
        self._store.enter(block)
        if earlier := self._store.load(block):
            values = as_parameters(model, earlier.rescaled)
            for name, solved in earlier.solved.items():
                dense = decode(solved.packed, backend=self._settings.backend)
                set_weight(model, values, self._weights[name], dense)
            return values
        here = [b for b in batches if b.original.block == b.compressed.block == block]
        pairs = [batch.pair(_TAPE_BYTES // len(batches)) for batch in here if not batch.held_out]
        reached = self._ranks.exchange(bool(pairs))
        cached = [name for name in self._cached if f"{name}.".startswith(f"{block}.")]
        if not (any(reached) and (weights or cached)):
            return {}
        probe = Probe(model, block)
        solver = BlockSolver(probe, pairs, self._settings, lead=reached.index(True))
        solver.run(weights)
        maxima = solver.result.maxima
        own = maxima | cache_maxima(probe, cached, pairs, solver.compressed)
        for theirs in self._ranks.exchange(own):
            maxima |= {name: max(most, maxima.get(name, 0)) for name, most in theirs.items()}
        self._store.save(block, solver.result)
        return solver.compressed


def kl_divergence(original: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """For each row of logits, in nats. In slices, so that the fp32 copies stay small."""
    found = []
    for parts in zip(torch.split(original, 256), torch.split(other, 256), strict=True):
        p, q = (part.log_softmax(1, dtype=torch.float32) for part in parts)
        found.append((p.exp() * (p - q)).where(p > -torch.inf, 0).sum(1))
    return torch.cat(found)


def listed(names: list[str]) -> str:
    return ", ".join(names[:20]) + f" and {len(names) - 20} more" * (len(names) > 20)


def remarks(weights: Sequence[ModelWeight], solved: set[str], idle_experts: list[str]) -> list[str]:
    """Sentences that name what was only rounded to nearest."""
    found = []
    quantized = (w for w in weights if w.format and scheme_of(w.format) and not w.is_table)
    if missed := [weight.name for weight in quantized if weight.name not in solved]:
        found.append(
            f"The samples did not reach these, so they are only rounded: {listed(missed)}."
        )
    if idle_experts:
        found.append(f"These experts got no token, and are only rounded: {listed(idle_experts)}.")
    return found
