"""`compress`: a dense checkpoint in, a compressed one out."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from weightpress.backends import Backend
from weightpress.calibration.settings import Calibration, require_calibration
from weightpress.checkpoint.calibrated import CalibratedWeights
from weightpress.checkpoint.casting import parse_dtype, wasted_on_fp32, with_dtype
from weightpress.checkpoint.dialects.gguf.mixes import BUDGET_FORMATS, DEFAULT, MIXES, parse_mix
from weightpress.checkpoint.dialects.gguf.writing import GgufLayout
from weightpress.checkpoint.dialects.manifest import Manifest
from weightpress.checkpoint.io.container import DEFAULT_SHARD_SIZE, parse_size
from weightpress.checkpoint.io.filenames import ADAPTER_WEIGHTS, not_a_model
from weightpress.checkpoint.io.gguf_file import DTYPES, is_gguf
from weightpress.checkpoint.io.source import Address, Json, Location, Source
from weightpress.checkpoint.read_back import readable_manifest
from weightpress.checkpoint.reader import open_dense
from weightpress.checkpoint.report import Progress, Report, relative_error
from weightpress.checkpoint.runner.io_workers import IOWorker
from weightpress.checkpoint.runner.lockstep import in_lockstep
from weightpress.checkpoint.runner.output import Locations, Output, open_output
from weightpress.checkpoint.static_scales import with_cache_scales
from weightpress.checkpoint.stored_weight import StoredWeight, place
from weightpress.errors import InputError, error_context
from weightpress.formats.gguf import GgufFormat
from weightpress.formats.registry import FORMATS
from weightpress.planning.budget import family_of, fit_to_size
from weightpress.planning.encoding import PlanEncoder, measure
from weightpress.planning.inventory import inventory_of_files
from weightpress.planning.plan import ModelWeight
from weightpress.planning.planner import make_plan
from weightpress.planning.pruning import Pruning
from weightpress.planning.request import Request, make_budget_request, make_request
from weightpress.specs import Spec, dtype_name


def compress(
    src: Location,
    out: Location,
    format: str | None = None,
    *,
    revision: str | None = None,
    subfolder: str | None = None,
    activations: str | None = None,
    ignore: str | Sequence[str] = (),
    layers: Mapping[str, str] | None = None,
    embeddings: str | None = None,
    max_size: int | str | None = None,
    dtype: torch.dtype | str | None = None,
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
    """Write the model `src` to the new or empty folder `out`, its linear layers in `format`.

    That is int4 by default. An `out` that ends in .gguf is a new file, in a mix such as q4_k_m.
    With `max_size`, it names a family among which each layer's is chosen.
    """
    mix = _mix_of(
        out, format, max_size, activations=activations, prune=prune, kv_cache=kv_cache, **options
    )
    if mix:  # its request only holds the patterns
        if mix in DTYPES and dtype is not None and parse_dtype(dtype) != DTYPES[mix]:
            raise InputError(f"the format {format} does not go with the dtype {dtype}")
        format, dtype, options = None, DTYPES.get(mix, dtype), {}
    if max_size is None:
        asked = options, activations, ignore, prune, layers, bool(calibration), embeddings
        request = make_request("int4" if format is None else format, *asked)
    elif given := [
        k
        for k, v in {**options, "activations": activations, "prune": prune}.items()
        if v is not None
    ]:
        raise InputError(f"max_size chooses the formats itself, so it does not go with {given[0]}")
    elif kv_cache and (format is None or embeddings):
        raise InputError("with max_size, kv_cache needs a format, and dense embeddings")
    elif dry_run and calibration:
        raise InputError("a dry run cannot calibrate, which the plan for a max_size needs")
    else:
        family_of(format)
        nbytes = parse_size(max_size, "max_size")
        request = make_budget_request(nbytes, format, ignore, layers, bool(calibration), embeddings)
    request = _for_gguf(request) if mix else request
    cast = None if dtype is None else parse_dtype(dtype)
    require_calibration(calibration)
    if kv_cache is not None and (kv_cache != "fp8" or not calibration):
        raise InputError(f"kv_cache can only be 'fp8', with a calibration; got {kv_cache!r}")
    with open_output(
        out, max_shard_size, distributed, backend, device, progress, takes_gguf=True
    ) as output:
        address = Address(src, revision, subfolder, whole=True)
        source = open_dense(address, headers_only=dry_run and not (request.budget or mix))
        if source.entry and ADAPTER_WEIGHTS.fullmatch(source.entry.name):
            raise not_a_model(source.name)
        gguf = GgufLayout(source, source.specs) if mix else None
        source = with_dtype(source, cast, gguf.matrices if gguf else None) if cast else source
        if dry_run:
            output.account_for(source)
        else:
            job = {**request.describe(), "calibration": bool(calibration), "kv_cache": kv_cache}
            job["dtype"] = cast and dtype_name(cast)
            job |= calibration.describe() if calibration else {}
            output.begin(source, {"command": "compress", **job, **({"format": mix} if mix else {})})
        inventory = inventory_of_files(source.name, source.specs, source.config)
        if gguf and mix:
            plan = gguf.plan(inventory.weights, mix, request)
        else:
            sizes = None if dry_run else partial(_measure, output, request.pruning)
            plan = with_cache_scales(make_plan(inventory, request, sizes), kv_cache, source.config)
        plan = replace(plan, cast=dtype_name(cast) if cast else None)
        with in_lockstep(output.group, output.device) if calibration else nullcontext() as ranks:
            calibrated = None
            if calibration and ranks and not dry_run:
                calibrated = CalibratedWeights(output, calibration, ranks)
            if request.budget:
                load, losses = partial(_read, source), calibrated.losses if calibrated else None
                family = (BUDGET_FORMATS, gguf.extra_bytes) if gguf else ()
                plan = fit_to_size(plan, request, load, losses, inventory.decodes_tables, *family)
                if kv_cache and not plan.packed:
                    raise InputError(
                        "the whole model fits dense, so it cannot hold kv_cache scales"
                    )
            if gguf:
                weights, config, loader_warnings = Manifest(
                    [*map(place, plan.weights)], {}, gguf.warnings
                )
                shard = gguf.shard(weights, None if request.budget else mix)
            else:
                weights, config, loader_warnings = readable_manifest(plan, source.config)
            output.warn([*plan.warnings, *loader_warnings])
            output.notes += [*plan.notes, *([] if gguf else wasted_on_fp32(plan.weights))]
            if dry_run:
                return replace(output.report(weights, {}), backend=None, device=None)
            if calibrated and (plan.packed or not request.budget):
                calibrated.fit(plan)
                weights, config = (weights, config) if gguf else calibrated.manifest()[:2]
            else:
                calibrated = None
        encoder = PlanEncoder(weights, partial(_matrix, output), request.pruning, output.backend)
        work = partial(_write, output, encoder, calibrated)
        errors = output.write_file(shard, work) if gguf else output.write(weights, config, work)
    report = output.report(weights, errors)
    return calibrated.complete(report) if calibrated else report


def _mix_of(out: Location, format: str | None, max_size: object, **others: object) -> str | None:
    """llama.cpp's mix if `out` is a GGUF file. Raises if the other arguments do not suit that."""
    if not is_gguf(out):
        if str(format).upper() in MIXES and str(format).lower() not in FORMATS:
            raise InputError(
                f"{format} is one of llama.cpp's mixes, so the output must end in .gguf"
            )
        return None
    if given := [name for name, value in others.items() if value is not None]:
        raise InputError(f"a GGUF file does not go with {given[0]}")
    if max_size is not None and format is not None:
        raise InputError("max_size chooses a GGUF file's types itself, so it takes no format")
    return parse_mix(DEFAULT if format is None else format)


def _for_gguf(request: Request) -> Request:
    request = replace(request, embeddings=None) if request.free_embeddings else request
    for choice in filter(None, (request.embeddings, *(choice for _, choice in request.layers))):
        if not isinstance(choice.format, GgufFormat):
            raise InputError(f"a GGUF file cannot hold {choice.format.name}")
    return request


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
