"""Tables and JSON on stdout; messages and progress on stderr.

Names come from users' files, so they are printed as plain text with control characters escaped.
"""

import json
import math
import re
import sys
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import rich.progress
from rich import box, filesize
from rich.console import Console, JustifyMethod
from rich.table import Table
from rich.text import Text

from weightpress.checkpoint.report import Progress, Report, TensorReport
from weightpress.checkpoint.runner.process_group import is_rank_zero

Cells = list[str]  # the cells of a table's row


def say(message: str) -> None:
    """Print a message on stderr."""
    print(printable(message), file=sys.stderr)


def print_json(content: object) -> None:
    print(json.dumps(content, indent=2))


def stream(text: str) -> None:
    """Print a piece of generated text. Control characters are escaped, but not newlines or tabs."""
    kept = (c if c in "\n\t" or unicodedata.category(c) != "Cc" else printable(c) for c in text)
    encoding = sys.stdout.encoding or "utf-8"
    print("".join(kept).encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)


@contextmanager
def progress(label: str) -> Iterator[Progress]:
    """A progress bar that appears at the first update. Of several ranks, only rank 0 shows it."""
    bar = rich.progress.Progress(console=Console(stderr=True, quiet=not is_rank_zero()))
    task = bar.add_task(label)

    def update(done: int, total: int) -> None:
        if done < bar.tasks[0].completed or (bar.finished and done < total):  # another pass
            bar.reset(task)
        bar.update(task, completed=done, total=total)
        bar.start()

    try:
        yield update
    except BaseException:
        bar.update(task, visible=False)
        raise
    finally:
        if bar.live.is_started:
            bar.stop()


def report(report: Report, as_json: bool, *, each_tensor: bool = False) -> None:
    """Print a checkpoint command's report. Of several ranks, only rank 0 prints."""
    if not is_rank_zero():
        return
    if report.backend:
        say(f"Used the {report.backend} backend on {report.device}.")
    if as_json:
        print_json(report.to_dict())
        return

    # Tensors whose names differ only in a layer or expert number share a row.
    groups: dict[tuple[str, str], list[TensorReport]] = defaultdict(list)
    for tensor in sorted(report.tensors, key=lambda tensor: natural_key(tensor.name)):
        name = tensor.name if each_tensor else re.sub(r"(?<![^.])\d+(?![^.])", "*", tensor.name)
        groups[name, storage(tensor)].append(tensor)
    rows = []
    for (name, stored), tensors in groups.items():
        label = tensors[0].name if len(tensors) == 1 else f"{name} ({len(tensors)})"
        rows.append([label, stored, *figures(tensors), *_output_errors(tensors)])
    columns = ["tensor", "format", "dense", "size", "bits/weight", "error"]
    if any(tensor.output_error is not None for tensor in report.tensors):
        columns += ["output if rounded", "output"]
    elif all(tensor.error is None for tensor in report.tensors):
        columns.pop()
    total = ["total", "", *figures(report.tensors), *_output_errors(report.tensors)]
    table(columns, rows, total, numbers_from=2)
    if report.kl is not None:
        print(f"KL divergence from the original, on samples kept out of the fit: {report.kl:.4f}")
    for note in report.notes:
        print(printable(note))


def storage(tensor: TensorReport) -> str:
    """A label for how a tensor is stored, such as `int4 g64 asymmetric`."""
    if tensor.problem:
        return f"{tensor.format or tensor.dtype} FAILED"
    if tensor.format is None:
        explained = tensor.reason and len(tensor.shape) > 1
        return f"{tensor.dtype}, {tensor.reason}" if explained else tensor.dtype
    words = [tensor.format]
    for key, value in tensor.options.items():
        if key == "group_size":
            words.append(f"g{value}" if value else "per row")
        elif key == "symmetric":
            words += [] if value else ["asymmetric"]
        elif value is not None and value is not False:
            words.append(value if isinstance(value, str) else f"{key}={value}")
    return " ".join(words)


def figures(tensors: Sequence[TensorReport]) -> list[str]:
    """Dense size, stored size, bits per weight, and the worst error."""
    stored, weights = sum(t.nbytes for t in tensors), sum(math.prod(t.shape) for t in tensors)
    errors = [tensor.error for tensor in tensors if tensor.error is not None]
    unknown = any(tensor.format and tensor.error is None for tensor in tensors)
    worst = None if unknown else max(errors, default=None)
    return [
        filesize.decimal(sum(tensor.dense_nbytes for tensor in tensors)),
        filesize.decimal(stored),
        f"{8 * stored / weights:.2f}" if weights else "",
        "" if worst is None else f"{worst:.2%}" if worst else "0",
    ]


def _output_errors(tensors: Sequence[TensorReport]) -> list[str]:
    """The worst error of a layer's output, without calibration and with it."""
    sides = [t.rounding_output_error for t in tensors], [t.output_error for t in tensors]
    known = ([error for error in side if error is not None] for side in sides)
    return [f"{max(errors):.2%}" if errors else "" for errors in known]


def table(
    columns: Cells, rows: list[Cells], total: Cells | None = None, numbers_from: int | None = None
) -> None:
    """Print a table. The columns from index `numbers_from` on are aligned right."""
    grid = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for i, column in enumerate(columns):
        number = numbers_from is not None and i >= numbers_from
        justify: JustifyMethod = "right" if number else "left"
        grid.add_column(column, justify=justify, no_wrap=number, overflow="fold")
    for row in [*rows, *([total] if total else [])]:
        cells = [Text(printable(cell)) for cell in row[: len(columns)]]
        grid.add_row(*cells, style="bold" if row is total else None)
    # In a pipe, a row stays on one line.
    Console(width=None if sys.stdout.isatty() else 10_000).print(grid)


def natural_key(name: str) -> list[tuple[int, str]]:
    """A sort key that puts layers.2 before layers.10."""
    return [(len(part) if part.isdigit() else 0, part) for part in name.split(".")]


def printable(text: str) -> str:
    """The text with each unprintable character as a backslash escape."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
