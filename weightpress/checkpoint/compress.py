"""`compress`: a dense checkpoint in, a compressed one out."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from weightpress.backends import Backend
from weightpress.calibration.settings import Calibration, require_calibration
from weightpress.checkpoint.casting import parse_dtype
from weightpress.checkpoint.compress_model import CompressJob, compress_model
from weightpress.checkpoint.dialects.gguf.mixes import DEFAULT, MIXES, parse_mix
from weightpress.checkpoint.dialects.native import DIFFUSERS_WARNING
from weightpress.checkpoint.dialects.registry import quantization_config
from weightpress.checkpoint.io.container import DEFAULT_SHARD_SIZE, parse_size
from weightpress.checkpoint.io.filenames import ADAPTER_WEIGHTS, not_a_model
from weightpress.checkpoint.io.gguf_file import DTYPES, is_gguf
from weightpress.checkpoint.io.source import Address, Location, Source
from weightpress.checkpoint.model_card import ModelCard
from weightpress.checkpoint.pipeline import plan_pipeline, write_pipeline
from weightpress.checkpoint.reader import open_dense
from weightpress.checkpoint.report import Progress, Report
from weightpress.checkpoint.runner.output import Output, open_output
from weightpress.errors import InputError, NothingToCompressError
from weightpress.formats.gguf import GgufFormat
from weightpress.formats.registry import FORMATS
from weightpress.planning.budget import family_of
from weightpress.planning.components import is_diffusers_config, is_packable
from weightpress.planning.inventory import inventory_of_files
from weightpress.planning.pipeline import plan_components
from weightpress.planning.plan import Plan
from weightpress.planning.planner import make_plan
from weightpress.planning.request import Request, make_budget_request, make_request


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
    base_model: str | None = None,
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
    `base_model` is the Hub id that the model card names, where `src` does not tell it.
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
    job = CompressJob(request, mix, cast, calibration, kv_cache, dry_run)
    with open_output(
        out, max_shard_size, distributed, backend, device, progress, takes_gguf=True
    ) as output:
        address = Address(src, revision, subfolder, whole=True, pipeline=not mix)
        source = open_dense(address, headers_only=dry_run and not (request.budget or mix))
        if source.entry and ADAPTER_WEIGHTS.fullmatch(source.entry.name):
            raise not_a_model(source.name)
        if calibration and (source.components or is_diffusers_config(source.config)):
            raise InputError(
                "a diffusion model is calibrated as it runs: load the pipeline, pass it to "
                "`wp.pack_model` with your prompts, and save it"
            )
        card = ModelCard(source, base_model) if not (mix or dry_run) else None
        run = _compress_pipeline if source.components else compress_model
        return run(output, source, job, card)


def _compress_pipeline(
    output: Output, source: Source, job: CompressJob, card: ModelCard | None
) -> Report:
    """Compress the denoisers and the text encoders, each by its own plan, and copy the rest."""
    if job.request.budget:
        raise InputError("max_size serves one model; name a subfolder of the pipeline")

    def plan(name: str, request: Request) -> Plan:
        model = source.components[name]
        if quantization_config(model):
            raise NothingToCompressError(f"{model.name} is already compressed")
        inventory = inventory_of_files(model.name, model.specs, model.config)
        return make_plan(inventory.of_component(name), request, None)

    names = [name for name in source.components if is_packable(name, source.config)]
    plans, notes, warnings = plan_components(source.name, names, job.request, plan)
    output.notes += notes
    output.warn([*warnings, DIFFUSERS_WARNING])
    writers = {
        name: partial(compress_model, job=job._replace(request=request, component=name), card=None)
        for name, (request, _) in plans.items()
    }
    if job.dry_run:
        return replace(plan_pipeline(output, source, writers), backend=None, device=None)
    prune = job.request.pruning.amount if job.request.pruning else None
    text = partial(card.compressed, config=source.config, prune=prune) if card else None
    return write_pipeline(output, source, job.describe(), writers, text)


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
