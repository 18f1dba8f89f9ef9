"""`compress`: a dense checkpoint in, a compressed one out."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from weightpress.backends import Backend
from weightpress.calibration.settings import Calibration, require_calibration
from weightpress.checkpoint.calibrated import CalibratedWeights
from weightpress.checkpoint.io.container import DEFAULT_SHARD_SIZE
from weightpress.checkpoint.io.filenames import ADAPTER_WEIGHTS, not_a_model
from weightpress.checkpoint.io.source import Address, Json, Location
from weightpress.checkpoint.read_back import readable_manifest
from weightpress.checkpoint.reader import open_dense
from weightpress.checkpoint.report import Progress, Report, relative_error
from weightpress.checkpoint.runner.io_workers import IOWorker
from weightpress.checkpoint.runner.lockstep import in_lockstep
from weightpress.checkpoint.runner.output import Locations, Output, open_output
from weightpress.checkpoint.static_scales import with_cache_scales
from weightpress.checkpoint.stored_weight import StoredWeight, place
from weightpress.errors import InputError, error_context
from weightpress.planning.encoding import PlanEncoder, measure
from weightpress.planning.inventory import inventory_of_files
from weightpress.planning.plan import ModelWeight
from weightpress.planning.planner import make_plan
from weightpress.planning.pruning import Pruning
from weightpress.planning.request import make_request
from weightpress.specs import Spec, dtype_name


def compress(
    src: Location,
    out: Location,
    format: str,
    *,
    revision: str | None = None,
    subfolder: str | None = None,
    activations: str | None = None,
    ignore: str | Sequence[str] = (),
    layers: Mapping[str, str] | None = None,
    prune: float | str | None = None,
    calibration: Calibration | None = None,
    kv_cache: str | None = None,
    max_shard_size: int | str = DEFAULT_SHARD_SIZE,
    dry_run: bool = False,
    distributed: bool = False,
    backend: Backend = "auto",
    device: torch.device | str | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Report:
    """Write the model `src` to the new or empty folder `out`, its linear layers in `format`."""
    request = make_request(format, options, activations, ignore, prune, layers, bool(calibration))
    require_calibration(calibration)
    if kv_cache is not None and (kv_cache != "fp8" or not calibration):
        raise InputError(f"kv_cache can only be 'fp8', with a calibration; got {kv_cache!r}")
    with open_output(out, max_shard_size, distributed, backend, device, progress) as output:
        source = open_dense(Address(src, revision, subfolder, whole=True), headers_only=dry_run)
        if source.entry and ADAPTER_WEIGHTS.fullmatch(source.entry.name):
            raise not_a_model(source.name)
        if dry_run:
            output.account_for(source)
        else:
            job = {**request.describe(), "calibration": bool(calibration), "kv_cache": kv_cache}
            job |= calibration.describe() if calibration else {}
            output.begin(source, {"command": "compress", **job})
        inventory = inventory_of_files(source.name, source.specs, source.config)
        sizes = None if dry_run else partial(_measure, output, request.pruning)
        plan = with_cache_scales(make_plan(inventory, request, sizes), kv_cache, source.config)
        weights, config, loader_warnings = readable_manifest(plan, source.config)
        output.warn([*plan.warnings, *loader_warnings])
        output.notes += plan.notes
        if dry_run:
            return replace(output.report(weights, {}), backend=None, device=None)
        calibrated = None
        if calibration:
            with in_lockstep(output.group, output.device) as ranks:
                calibrated = CalibratedWeights(output, plan, calibration, ranks)
            weights, config, _ = calibrated.manifest()
        encoder = PlanEncoder(weights, partial(_matrix, output), request.pruning, output.backend)
        errors = output.write(weights, config, partial(_write, output, encoder, calibrated))
    report = output.report(weights, errors)
    return calibrated.complete(report) if calibrated else report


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
