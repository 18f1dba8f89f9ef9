"""`compress` with a calibration. Each block's result goes to the job's folder as it is found.

So memory does not grow with the model's depth, and an interrupted job solves no block twice.
"""

import hashlib
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from weightpress.calibration.block import BlockResult, Solved, owner_of
from weightpress.calibration.own_text import write_samples
from weightpress.calibration.ranks import Ranks
from weightpress.calibration.run import (
    Calibrator,
    Store,
    evaluating,
    remarks,
    rounded_tables,
    solvable,
)
from weightpress.calibration.samples import Samples, make_samples
from weightpress.calibration.sensitivity import losses, short_batch
from weightpress.calibration.settings import Calibration
from weightpress.calibration.statistics import is_routed
from weightpress.checkpoint.dialects.manifest import Manifest
from weightpress.checkpoint.digests import STATIC_SCALES, digest_of
from weightpress.checkpoint.io.filenames import ADAPTER_CONFIG
from weightpress.checkpoint.io.source import Json
from weightpress.checkpoint.read_back import readable_manifest
from weightpress.checkpoint.report import Report
from weightpress.checkpoint.runner.journal import sync
from weightpress.checkpoint.runner.output import Output
from weightpress.checkpoint.static_scales import require_measured, scale_of
from weightpress.checkpoint.stored_weight import StoredWeight
from weightpress.checkpoint.streamed_model import StreamedModel
from weightpress.checkpoint.tokenizer import has_tokenizer, tokenizer_of
from weightpress.errors import InputError
from weightpress.packed import Packed
from weightpress.planning.plan import ModelWeight, Plan
from weightpress.planning.pruning import Pruning
from weightpress.specs import Spec, Tensors, dtype_name


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


class CalibratedWeights(Store):
    """`fit` calibrates the model. The other public methods then serve the writer."""

    def __init__(self, output: Output, calibration: Calibration, ranks: Ranks) -> None:
        self._output, self._calibration, self._ranks = output, calibration, ranks
        self._records: dict[str, Json] = {}  # of the weights that were solved or rescaled
        self._idle: list[str] = []
        self._maxima: dict[str, float] = {}
        self._resumed = 0

    @cached_property
    def _streamed(self) -> StreamedModel:
        return StreamedModel(self._output.source, self._output.device)

    @cached_property
    def _samples(self) -> Samples:
        source, model = self._output.source, self._streamed.model

        def tokenizer() -> Any:
            return tokenizer_of(source) if has_tokenizer(source) else None

        with evaluating(model):
            samples = make_samples(self._calibration, model, tokenizer, True, self._own_text)
        self._require_same(samples)
        return samples

    def _is_as_stored(self, weight: ModelWeight) -> bool:
        """Whether the model holds the file's matrix, and has not rearranged it."""
        if not (to := self._streamed.destinations.get(weight.name)) or not to.converter:
            return to is not None
        return bool(weight.experts_module) and to.transposes(weight.spec.shape) is not None

    def losses(self, groups: list[list[ModelWeight]]) -> list[float]:
        """The model's loss with each group alone rounded. A resumed job keeps the first run's."""
        output, ranks, batch = self._output, self._ranks, short_batch(self._samples.fit)
        if (found := ranks.ask(0, lambda: output.journal.read("losses.json"))) is None:
            usable = (all(w.format and self._is_as_stored(w) for w in group) for group in groups)
            indices = [index for index, fits in enumerate(usable) if fits][ranks.rank :: ranks.size]
            own, model = [groups[index] for index in indices], self._streamed.model
            measured = losses(model, own, batch, output.backend, self.enter, output.progress)
            shares = ranks.exchange(dict(zip(indices, measured, strict=True)))
            known = {index: loss for share in shares for index, loss in share.items()}
            found = [known.get(index, 0.0) for index in range(len(groups))]
            ranks.ask(0, lambda: output.journal.write("losses.json", found))
        return list(found)

    def fit(self, plan: Plan) -> None:
        output, calibration, ranks = self._output, self._calibration, self._ranks
        self._weights = {weight.name: weight for weight in plan.weights}
        source, model = output.source, self._streamed.model
        known = [*filter(self._is_as_stored, plan.weights)]
        weights = solvable(model, plan, known)
        scales = [self._weights[name].parameter for name in plan.cache_scales]
        require_measured(plan, {*scales, *(weight.name for weight in weights)})
        self._dense = {w.parameter: w for w in known if not w.format and len(w.spec.shape) == 1}
        smooths = calibration.smooth and not any(ADAPTER_CONFIG in n for n in source.side_files)
        dtypes = {name: w.spec.dtype for name, w in self._dense.items()} if smooths else None
        samples, tables = self._samples, rounded_tables(known)
        pruning = Pruning(plan.prune) if plan.prune else None
        cached = [name.removesuffix(".k_scale") for name in scales[::2]]
        calibrator = Calibrator(
            model, weights, dtypes, pruning, output.backend, self, ranks, cached, tables
        )
        reached = calibrator.survey(samples)
        sure = (w.name for w in weights if owner_of(w) in reached or is_routed(w.name))
        require_measured(plan, {*sure, *(s for s in scales if s.rpartition(".")[0] in reached)})
        self._kl = calibrator.run(samples, output.progress)
        del self._streamed, self._samples
        require_measured(plan, self._maxima)

        output.notes.append(f"Calibrated on {samples.summary}.")
        if any(weight.name in self._records for weight in self._dense.values()):
            output.notes.append(
                "It is smoothed, so adapters trained on the original do not fit it."
            )
        if self._resumed:
            output.notes.append(f"Resumed: {self._resumed} blocks were calibrated.")
        output.warn(remarks(plan.weights, set(self._records), self._idle))
        digests = {name: record["digest"] for name, record in sorted(self._records.items())}
        self.plan = replace(plan, weights=[*map(self._with_sizes, plan.weights)], digests=digests)

    def _require_same(self, samples: Samples) -> None:
        """On all ranks, and as in the earlier run whose blocks this one takes."""
        journal, ranks, leaves = self._output.journal, self._ranks, tree_leaves(samples.fit)
        plain = (x for x in leaves if isinstance(x, torch.Tensor | int | float | str))
        key = _hash(str([digest_of(x) if isinstance(x, torch.Tensor) else x for x in plain]))
        if len(set(ranks.exchange(key))) > 1:
            raise InputError("the ranks differ in their calibration data")
        earlier = ranks.ask(0, lambda: journal.has_progress and journal.read("samples.key"))
        if earlier and earlier != key:
            raise InputError(
                f"{journal.out} holds an unfinished job with other calibration data. "
                f"To start again, delete {journal.out}"
            )
        ranks.ask(0, lambda: journal.write("samples.key", key))

    def _own_text(
        self, model: Any, tokenizer: Any, count: int, length: int, seed: int
    ) -> list[list[int]]:
        """The samples that the model writes, or wrote before the job was interrupted."""
        journal, progress, ranks = self._output.journal, self._output.progress, self._ranks
        if (rows := ranks.ask(0, lambda: journal.read("samples.json"))) is None:
            with self._streamed.generating():
                rows = write_samples(model, tokenizer, count, length, seed, progress, ranks)
            ranks.ask(0, lambda: journal.write("samples.json", rows))
        return list(rows)

    def _with_sizes(self, weight: ModelWeight) -> ModelWeight:
        parts = self._records.get(weight.name, {}).get("parts")
        specs = {k: Spec(tuple(s), getattr(torch, d)) for k, (s, d) in (parts or {}).items()}
        return replace(weight, parts=specs) if specs else weight

    def _path(self, name: str, suffix: str) -> Path:
        return self._output.journal.folder / f"{_hash(name)}.{suffix}"

    def _read(self, name: str) -> Any:
        """A solved weight's tensors by their parts, or a rescaled dense tensor."""
        return torch.load(self._path(name, "solved"), weights_only=True)

    def tensors(self, weight: StoredWeight) -> Tensors | None:
        """What to store for the weight, by the file's names. None if calibration left it alone."""
        if weight.name not in self._records:
            return self._static_scales(weight) or None
        found = self._read(weight.name)
        tensors = {key: found[part] for part, key in weight.keys.items()} or {weight.name: found}
        return tensors | self._static_scales(weight)

    def _static_scales(self, weight: StoredWeight) -> Tensors:
        if weight.name in self.plan.cache_scales:
            return {weight.name: scale_of(weight.name, weight.spec, self._maxima[weight.parameter])}
        extras = weight.extras.items() if weight.name in self._records else ()
        return {key: scale_of(key, spec, self._maxima[weight.name]) for key, spec in extras}

    def manifest(self) -> Manifest:
        """What to write, with the exact sizes and the digests."""
        config, digests = self._output.source.config, dict(self.plan.digests or {})
        stored = readable_manifest(self.plan, config).weights
        if scales := {k: t for weight in stored for k, t in self._static_scales(weight).items()}:
            digests[STATIC_SCALES] = digest_of(scales)
        return readable_manifest(replace(self.plan, digests=digests), config)

    def error(self, name: str) -> float:
        return float(self._records.get(name, {}).get("error", 0))

    def enter(self, block: str) -> None:
        self._streamed.enter(block)

    def save(self, block: str, result: BlockResult) -> None:
        self._remember(self._ranks.ask(0, lambda: self._write_block(block, result)))

    def _write_block(self, block: str, result: BlockResult) -> Json:
        records = {}
        for name, solved in result.solved.items():
            tensors = solved.packed.to("cpu").tensors
            parts = {part: [t.shape, dtype_name(t.dtype)] for part, t in tensors.items()}
            records[name] = self._write(name, tensors) | solved._asdict() | {"parts": parts}
            del records[name]["packed"]
        for parameter, tensor in result.rescaled.items():
            name = self._dense[parameter].name
            records[name] = self._write(name, tensor.cpu())
        content = {"weights": records, "idle_experts": result.idle_experts, "maxima": result.maxima}
        self._output.journal.write(self._path(block, "block").name, content)
        return content

    def _remember(self, content: Json) -> None:
        self._records |= content["weights"]
        self._idle += content["idle_experts"]
        self._maxima |= content["maxima"]

    def _write(self, name: str, content: Any) -> Json:
        with (path := self._path(name, "solved")).open("wb") as file:
            torch.save(content, file)
        sync(path)
        return {"digest": f"{digest_of(content)}-{digest_of(self._output.source.read(name))}"}

    def _read_block(self, block: str) -> Json | None:
        content = self._output.journal.read(self._path(block, "block").name)
        whole = content and all(self._path(n, "solved").exists() for n in content["weights"])
        return content if whole else None

    def load(self, block: str) -> BlockResult | None:
        if not (content := self._ranks.ask(0, lambda: self._read_block(block))):
            return None
        result, device = BlockResult(), self._output.device
        for name, record in content["weights"].items():
            if (weight := self._weights[name]).format:
                packed = Packed(weight.format, self._read(name), weight.matrix).to(device)
                result.solved[name] = Solved(packed, *(record[key] for key in Solved._fields[1:]))
            else:
                result.rescaled[weight.parameter] = self._read(name).to(device)
        self._remember(content)
        self._resumed += 1
        return result

    def complete(self, report: Report) -> Report:
        """The report with what calibration gained."""
        rows = []
        for row in report.tensors:
            record = self._records.get(row.name, {})
            after, before = record.get("output_error"), record.get("rounding_output_error")
            rows.append(replace(row, output_error=after, rounding_output_error=before))
        return replace(report, tensors=tuple(rows), kl=self._kl)
