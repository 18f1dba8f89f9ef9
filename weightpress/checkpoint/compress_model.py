"""The work of `compress` on one model: plan it, calibrate it if asked, and write it."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from weightpress.calibration.settings import Calibration
from weightpress.checkpoint.calibrated import CalibratedWeights
from weightpress.checkpoint.casting import wasted_on_fp32, with_dtype
from weightpress.checkpoint.dialects.gguf.mixes import BUDGET_FORMATS
from weightpress.checkpoint.dialects.gguf.writing import GgufLayout
from weightpress.checkpoint.dialects.manifest import Manifest
from weightpress.checkpoint.io.filenames import MODULES
from weightpress.checkpoint.io.source import Json, Source
from weightpress.checkpoint.model_card import ModelCard
from weightpress.checkpoint.read_back import readable_manifest
from weightpress.checkpoint.report import Report, relative_error
from weightpress.checkpoint.runner.io_workers import IOWorker
from weightpress.checkpoint.runner.lockstep import in_lockstep
from weightpress.checkpoint.runner.output import Locations, Output
from weightpress.checkpoint.static_scales import with_cache_scales
from weightpress.checkpoint.stored_weight import StoredWeight, place
from weightpress.errors import InputError, error_context
from weightpress.planning.budget import fit_to_size
from weightpress.planning.encoding import PlanEncoder, measure
from weightpress.planning.inventory import inventory_of_files
from weightpress.planning.plan import ModelWeight
from weightpress.planning.planner import make_plan
from weightpress.planning.pruning import Pruning
from weightpress.planning.request import Request
from weightpress.specs import Spec, dtype_name


class CompressJob(NamedTuple):
    """The arguments of `compress`, checked."""

    request: Request
    mix: str | None  # of a GGUF file
    cast: torch.dtype | None
    calibration: Calibration | None
    kv_cache: str | None
    dry_run: bool
    component: str = ""  # the model's name in its pipeline, if it is part of one

    def describe(self) -> Json:
        """As JSON. A job is resumed only by an equal one."""
        options = {"command": "compress", **self.request.describe()}
        options |= {"calibration": bool(self.calibration), "kv_cache": self.kv_cache}
        options["dtype"] = self.cast and dtype_name(self.cast)
        options |= self.calibration.describe() if self.calibration else {}
        return options | ({"format": self.mix} if self.mix else {})


def compress_model(
    output: Output, source: Source, job: CompressJob, card: ModelCard | None
) -> Report:
    request, mix, cast, calibration, kv_cache, dry_run, component = job
    gguf = GgufLayout(source, source.specs) if mix else None
    source = with_dtype(source, cast, gguf.matrices if gguf else None) if cast else source
    if dry_run:
        output.account_for(source)
    else:
        output.begin(source, job.describe())
    inventory = inventory_of_files(source.name, source.specs, source.config).of_component(component)
    if gguf and mix:
        plan = gguf.plan(inventory.weights, mix, request)
    else:
        sizes = None if dry_run else partial(_measure, output, request.pruning)
        plan = with_cache_scales(make_plan(inventory, request, sizes), kv_cache, source.config)
    plan = replace(plan, cast=dtype_name(cast) if cast else None)
    plan = replace(plan, skips_hooks=MODULES in source.side_files)
    with in_lockstep(output.group, output.device) if calibration else nullcontext() as ranks:
        calibrated = None
        if calibration and ranks and not dry_run:
            calibrated = CalibratedWeights(output, calibration, ranks)
        if request.budget:
            load, losses = partial(_read, source), calibrated.losses if calibrated else None
            family = (BUDGET_FORMATS, gguf.extra_bytes) if gguf else ()
            plan = fit_to_size(plan, request, load, losses, inventory.decodes_tables, *family)
            if kv_cache and not plan.packed:
                raise InputError("the whole model fits dense, so it cannot hold kv_cache scales")
        if gguf:
            manifest = Manifest([*map(place, plan.weights)], {}, gguf.warnings)
            shard = gguf.shard(manifest.weights, None if request.budget else mix)
        else:  # a pipeline needs our loader for its denoiser, so our layout serves all its models
            manifest = readable_manifest(plan, source.config, native_only=bool(component))
        weights, config, loader_warnings = manifest
        output.warn([*plan.warnings, *([] if component else loader_warnings)])
        output.notes += [*plan.notes, *([] if gguf else wasted_on_fp32(plan.weights))]
        if dry_run:
            return replace(output.report(weights, {}), backend=None, device=None)
        if calibrated and (plan.packed or not request.budget):
            calibrated.fit(plan)
            weights, config = (weights, config) if gguf else calibrated.manifest()[:2]
        else:
            calibrated = None

    def report(errors: Mapping[str, float]) -> Report:
        plain = output.report(weights, errors)
        return calibrated.complete(plain) if calibrated else plain

    if card and plan.packed:
        output.card = lambda errors: card.compressed(report(errors), config, plan.prune)
    encoder = PlanEncoder(weights, partial(_matrix, output), request.pruning, output.backend)
    work = partial(_write, output, encoder, calibrated)
    return report(output.write_file(shard, work) if gguf else output.write(weights, config, work))


def _read(source: Source, weight: ModelWeight) -> torch.Tensor:
    return weight.orient(source.read(weight.name))


def _matrix(output: Output, weight: ModelWeight) -> torch.Tensor:
    """The source's weight as an [N, K] matrix, on the device that computes."""
    return weight.orient(output.source.read(weight.name).to(output.device))


def _measure(
    output: Output, pruning: Pruning | None, weights: list[ModelWeight]
) -> dict[str, dict[str, Spec] | None]:
    """A first pass for formats whose size depends on the values: the specs of the packed tensors.

    The results are turned into JSON and back, because the journal keeps them for a resumed job.
    """

    def specs_of(weight: StoredWeight, worker: IOWorker) -> Json | None:
        matrix = _matrix(output, weight)
        with worker.compute_lock:
            parts = measure(weight, matrix, pruning, output.backend)
        return parts and {k: [spec.shape, dtype_name(spec.dtype)] for k, spec in parts.items()}

    return {
        name: parts and {k: Spec(tuple(s), getattr(torch, d)) for k, (s, d) in parts.items()}
        for name, parts in output.measure([*map(place, weights)], specs_of).items()
    }


def _write(
    output: Output,
    encoder: PlanEncoder,
    calibrated: CalibratedWeights | None,
    weight: StoredWeight,
    worker: IOWorker,
    dest: Locations,
) -> float:
    """Copy or encode one weight, and return its relative error."""
    if calibrated and (tensors := calibrated.tensors(weight)):
        for key, tensor in tensors.items():
            dest[key].write(tensor)
        return calibrated.error(weight.name)
    if weight.format is None:
        dest[weight.name].write(output.source.read(weight.name))
        return 0.0
    matrix = _matrix(output, weight)
    with error_context(f"tensor {weight.name}"):
        with worker.compute_lock:
            packed, decoded = encoder.round_trip(weight, matrix)
            error = relative_error(decoded, matrix)
            del decoded  # before the next worker takes the lock
        for part, tensor in packed.tensors.items():
            worker.store(dest[weight.keys[part]], tensor)
    return error
