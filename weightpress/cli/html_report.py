"""`compress --report`: one web page with no script and no other file."""

import math
from collections import defaultdict
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path
from typing import Any

from rich import filesize

from weightpress._version import __version__
from weightpress.checkpoint.report import Report, TensorReport
from weightpress.cli import terminal
from weightpress.cli.flags import is_writable
from weightpress.errors import InputError

_BARS = 400  # with more tensors than this, a bar shows the worst of several
_WORST = 10  # rows in the table of the worst layers


def require_writable(path: Path, src: str, out: str, dry_run: bool) -> None:
    """Refuse a bad --report path before compressing, so that a long job is not wasted."""
    path, inside = path.expanduser().resolve(), Path(out).expanduser().resolve()
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise InputError(f"--report needs the name of an .html file, got {path}")
    if path.exists() and path.is_relative_to(Path(src).expanduser().resolve()):
        raise InputError(f"--report would overwrite {path}, which is part of the source")
    # The job itself makes OUT and the folders above it.
    made = not dry_run and inside.is_relative_to(path.parent) and not path.parent.exists()
    if not made and not is_writable(path):
        raise InputError(f"--report cannot write to {path}; does its folder exist?")


def _bits(tensor: TensorReport) -> float:
    return 8 * tensor.nbytes / math.prod(tensor.shape)


def _chart(packed: list[TensorReport], value: Callable[[TensorReport], float]) -> dict[str, Any]:
    """The bars, their values, and the ticks of the axis at 1, 2 or 5 times a power of ten."""
    step = -(-len(packed) // _BARS)
    runs = (packed[at : at + step] for at in range(0, len(packed), step))
    bars = [max(run, key=value) for run in runs]
    top = max(map(value, bars))
    unit = 10 ** math.floor(math.log10(top / 2))
    unit *= next(factor for factor in (1, 2, 5) if top <= 5 * factor * unit)
    ticks = [unit * i for i in range(math.ceil(top / unit) + 1)]
    formats = list(dict.fromkeys(map(terminal.storage, bars)))
    return {
        "bars": bars,
        "values": [*map(value, bars)],
        "step": step,
        "ticks": ticks,
        "formats": formats,
    }


def write(path: Path, report: Report, src: str, out: str) -> None:
    import jinja2

    tensors = sorted(report.tensors, key=lambda tensor: terminal.natural_key(tensor.name))
    packed = [tensor for tensor in tensors if tensor.format]
    dense = defaultdict(list)
    for tensor in tensors:
        if tensor.format is None:
            dense[tensor.reason].append(tensor)
    lossy = sorted((t for t in packed if t.error), key=lambda tensor: -(tensor.error or 0))
    solved = (tensor for tensor in packed if tensor.output_error is not None)
    environment = jinja2.Environment(
        autoescape=True,
        trim_blocks=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: terminal.printable(value) if type(value) is str else value,
    )
    environment.filters |= {"size": filesize.decimal, "storage": terminal.storage}
    environment.filters |= {"figures": terminal.figures, "percent": lambda x: f"{100 * x:.3g}%"}
    template = files(__package__).joinpath("html_report.html").read_text("utf-8")
    page = environment.from_string(template).render(
        report=report,
        src=src,
        out=out,
        version=__version__,
        packed=packed,
        dense=dense,
        worst=lossy[:_WORST],
        calibrated=sorted(solved, key=lambda tensor: -(tensor.output_error or 0))[:_WORST],
        chart=_chart(packed, lambda tensor: tensor.error or 0) if lossy else None,
        allocation=_chart(packed, _bits) if len({*map(terminal.storage, packed)}) > 1 else None,
    )
    path.expanduser().write_text(page, "utf-8")
