"""Flags and output of `compress`, `decompress`, `convert`, `inspect` and `verify`.

Each command's work is in the module of its name in checkpoint/.
"""

import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import weightpress as wp
from weightpress.checkpoint.io.container import DEFAULT_SHARD_SIZE
from weightpress.checkpoint.io.gguf_file import is_gguf
from weightpress.checkpoint.report import Report
from weightpress.checkpoint.runner.process_group import is_rank_zero, launched_as_ranks
from weightpress.cli import flags, html_report, terminal
from weightpress.cli.flags import (
    BackendFlag,
    DeviceFlag,
    JsonFlag,
    RevisionFlag,
    SubfolderFlag,
    format_options,
)
from weightpress.errors import InputError
from weightpress.formats.registry import make_format

Src = Annotated[
    str, Argument(help="A model's or a pipeline's folder or Hub id, or a file of weights.")
]
Out = Annotated[
    str, Argument(help="A new or empty folder, a new .gguf file, or an unfinished output.")
]
ShardFlag = Annotated[str, Option(metavar="SIZE", help="Of the output's files.")]


def compress(
    src: Src,
    out: Out,
    format: Annotated[
        str | None,
        Option(
            help=f"One of {', '.join(wp.list_formats())}. By default int4. "
            "For a .gguf file, a mix such as q4_k_m."
        ),
    ] = None,
    max_size: Annotated[
        str | None,
        Option(
            metavar="SIZE",
            help="Choose each layer's format to fit, as in 4GB; within the family of --format.",
        ),
    ] = None,
    embeddings: Annotated[
        str | None, Option(metavar="FORMAT", help="Also compress the token embedding and the head.")
    ] = None,
    dtype: Annotated[
        str | None,
        Option(metavar="bfloat16|float16", help="Cast the model, and so what stays dense."),
    ] = None,
    group_size: Annotated[
        str | None,
        Option(
            metavar="N",
            help="Weights to a scale, or none for one scale per row. By default the largest of "
            "128, 64 and 32 that fits the model.",
        ),
    ] = None,
    option: Annotated[
        list[str] | None,
        Option(metavar="KEY=VALUE", help="A format's option, such as symmetric=false."),
    ] = None,
    activations: Annotated[
        str | None,
        Option(metavar="KIND", help="int8 or fp8 (W8A8); if calibrated also fp8-static or nvfp4."),
    ] = None,
    kv_cache: Annotated[
        str | None, Option(metavar="fp8", help="Calibrate scales for a quantized KV cache.")
    ] = None,
    ignore: Annotated[
        list[str] | None,
        Option(metavar="REGEX", help="Leave layers dense whose names contain a match."),
    ] = None,
    layer: Annotated[
        list[str] | None,
        Option(
            metavar="REGEX=FORMAT",
            help="Another format for some layers, as in down_proj=int8 or mlp=int4:group_size=32.",
        ),
    ] = None,
    prune: Annotated[
        str | None,
        Option(metavar="0.5|2:4", help="Zero this share of each layer, or two weights in four."),
    ] = None,
    calibrate: flags.CalibrateFlag = False,
    calibration_data: flags.CalibrationDataFlag = None,
    samples: flags.SamplesFlag = None,
    sample_length: flags.SampleLengthFlag = None,
    seed: flags.SeedFlag = None,
    no_smoothing: flags.NoSmoothingFlag = False,
    base_model: Annotated[
        str | None, Option(metavar="ID", help="The Hub id of a local SRC, for the model card.")
    ] = None,
    max_shard_size: ShardFlag = DEFAULT_SHARD_SIZE,
    html: Annotated[
        Path | None, Option("--report", metavar="FILE.html", help="Also write a web page.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the plan and write nothing.")] = False,
    revision: RevisionFlag = None,
    subfolder: SubfolderFlag = None,
    backend: BackendFlag = "auto",
    device: DeviceFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Compress the linear layers of a model."""
    options = format_options(option, group_size)
    # This rejects an option such as backend=, which `compress` would take.
    if options:
        make_format("int4" if format is None or is_gguf(out) else format, options)
    if prune is not None and "prune" in options:
        raise InputError("give --prune or --option prune=, not both")
    options.setdefault("prune", prune)
    asked = calibrate, calibration_data, samples, sample_length, seed, no_smoothing
    options["calibration"] = flags.calibration_of(*asked)
    if html:
        html_report.require_writable(html, src, out, dry_run)
    options["layers"] = _parse_layers(layer or [])
    options |= {"activations": activations, "ignore": ignore or (), "dry_run": dry_run}
    options |= {"revision": revision, "subfolder": subfolder, "kv_cache": kv_cache}
    options |= {"max_size": max_size, "embeddings": embeddings, "dtype": dtype}
    options["base_model"] = base_model
    job = partial(wp.compress, src, out, format, max_shard_size=max_shard_size, **options)
    report = _write("Compressing", job, backend, device, as_json)
    if html and is_rank_zero():
        html_report.write(html, report, src, out)
    if dry_run and is_rank_zero():
        terminal.say("This was a dry run: no checkpoint was written.")


def decompress(
    src: Src,
    out: Out,
    max_shard_size: ShardFlag = DEFAULT_SHARD_SIZE,
    revision: RevisionFlag = None,
    subfolder: SubfolderFlag = None,
    backend: BackendFlag = "auto",
    device: DeviceFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Decode a compressed checkpoint into an ordinary dense one."""
    job = partial(
        wp.decompress,
        src,
        out,
        revision=revision,
        subfolder=subfolder,
        max_shard_size=max_shard_size,
    )
    _write("Decompressing", job, backend, device, as_json)


def convert(
    src: Src,
    out: Out,
    format: Annotated[
        str | None, Option(help="Such as int4. By default each layer keeps its width.")
    ] = None,
    group_size: Annotated[
        int | None, Option(metavar="N", help="Split the groups into ones of this size.")
    ] = None,
    max_shard_size: ShardFlag = DEFAULT_SHARD_SIZE,
    revision: RevisionFlag = None,
    subfolder: SubfolderFlag = None,
    backend: BackendFlag = "auto",
    device: DeviceFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Rewrite a quantized model as compressed-tensors or GGUF, changing no decoded weight."""
    job = partial(
        wp.convert,
        src,
        out,
        format,
        revision=revision,
        subfolder=subfolder,
        group_size=group_size,
        max_shard_size=max_shard_size,
    )
    _write("Converting", job, backend, device, as_json)


def inspect(
    src: Src,
    revision: RevisionFlag = None,
    subfolder: SubfolderFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """List a checkpoint's formats and sizes, from its headers alone."""
    terminal.report(wp.inspect(src, revision=revision, subfolder=subfolder), as_json)


def verify(
    src: Src,
    out: Annotated[str, Argument(help="The compressed checkpoint.")],
    revision: RevisionFlag = None,
    subfolder: SubfolderFlag = None,
    backend: BackendFlag = "auto",
    device: DeviceFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Report each tensor's error, and fail if a stored code is not the reference's."""
    with terminal.progress("Verifying") as progress:
        report = wp.verify(
            src,
            out,
            revision=revision,
            subfolder=subfolder,
            backend=backend,
            device=device,
            progress=progress,
        )
    terminal.report(report, as_json, each_tensor=True)
    failed = [tensor for tensor in report.tensors if tensor.problem]
    for tensor in failed[:20]:
        terminal.say(f"{tensor.name}: {tensor.problem}")
    if failed:
        raise wp.WeightpressError(f"{len(failed)} of {len(report.tensors)} tensors do not verify")
    if not report.notes:
        terminal.say(f"Verified: all {len(report.tensors)} tensors are what the reference writes.")


def _write(
    label: str, job: Callable[..., Report], backend: str, device: str | None, as_json: bool
) -> Report:
    """Run a job that writes a checkpoint, as one rank of several under torchrun, and report it."""
    if distributed := launched_as_ranks():
        rank, size, host = (os.environ[name] for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))
        terminal.say(f"Rank {rank} of {size}: waiting for the others at {host}.")
    with terminal.progress(label) as progress:
        report = job(distributed=distributed, backend=backend, device=device, progress=progress)
    terminal.report(report, as_json)
    return report


def _parse_layers(rules: list[str]) -> dict[str, str]:
    """Split each --layer REGEX=FORMAT. The regex may itself contain `=`, as a lookahead does."""
    layers: dict[str, str] = {}
    for rule in rules:
        if not (match := re.fullmatch(r"(.+?)=([\w+-]+(?::[\w=,.+-]*)?)", rule)):
            raise InputError(f"--layer needs REGEX=FORMAT, got {rule!r}")
        layers.setdefault(match[1], match[2])
    return layers
