"""`compress`: a dense checkpoint in, a compressed one out."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch

from weightpress.backends import Backend
from weightpress.checkpoint.dialects.manifest import make_manifest
from weightpress.checkpoint.io.container import DEFAULT_SHARD_SIZE
from weightpress.checkpoint.io.source import Json, Location
from weightpress.checkpoint.reader import open_dense
from weightpress.checkpoint.report import Progress, Report, describe, relative_error
from weightpress.checkpoint.runner.io_workers import IOWorker
from weightpress.checkpoint.runner.output import Locations, Output, open_output
from weightpress.checkpoint.stored_weight import StoredWeight, place
from weightpress.errors import error_context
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
    activations: str | None = None,
    ignore: str | Sequence[str] = (),
    layers: Mapping[str, str] | None = None,
    prune: float | str | None = None,
    max_shard_size: int | str = DEFAULT_SHARD_SIZE,
    dry_run: bool = False,
    distributed: bool = False,
    backend: Backend = "auto",
    device: torch.device | str | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Report:
    """Write the model `src` to the new or empty folder `out`, its linear layers in `format`."""
    request = make_request(format, options, activations, ignore, prune, layers)
    with open_output(out, max_shard_size, distributed, backend, device, progress) as output:
        source = open_dense(src, headers_only=dry_run)
        if not dry_run:
            output.begin(source, {"command": "compress", **request.describe()})
        inventory = inventory_of_files(source.name, source.specs, source.config)
        sizes = None if dry_run else partial(_measure, output, request.pruning)
        plan = make_plan(inventory, request, sizes)
        weights, config, loader_warnings = make_manifest(plan, source.config)
        output.warn(warnings := (*plan.warnings, *loader_warnings))
        if dry_run:
            return Report(tuple(map(describe, weights)), None, None, tuple(plan.notes), warnings)
        output.notes += plan.notes
        encoder = PlanEncoder(weights, partial(_matrix, output), request.pruning, output.backend)
        errors = output.write(weights, config, partial(_write, output, encoder))
    return output.report(weights, errors)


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
    output: Output, encoder: PlanEncoder, weight: StoredWeight, worker: IOWorker, dest: Locations
) -> float:
    """Copy or encode one weight, and return its relative error."""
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
