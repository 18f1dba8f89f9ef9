"""Flags and output of `compare`. Its work is in engines/compare.py."""

import html
import math
import shlex
from pathlib import Path
from typing import Annotated

from rich import filesize
from typer import Argument, Option

from weightpress.checkpoint.io.source import Address
from weightpress.cli import flags, terminal
from weightpress.cli.generate_and_eval import announce_backend
from weightpress.engines import compare as comparison
from weightpress.engines._plugins import import_transformers
from weightpress.engines.compare import Recipe, Trial, best_of
from weightpress.engines.scoring import OWN_TOKENS
from weightpress.errors import InputError


def compare(
    model: Annotated[str, Argument(help="A dense model's folder or Hub id.")],
    format: Annotated[
        list[str] | None,
        Option(help="One to try, as in int4 or int4:group_size=32. By default the usual ones."),
    ] = None,
    embeddings: Annotated[
        str | None, Option(metavar="FORMAT", help="With each --format, also compress these.")
    ] = None,
    text: Annotated[
        Path | None, Option(metavar="FILE", help="To score on. By default the model writes one.")
    ] = None,
    max_tokens: Annotated[int, Option(min=2, help="Score so many.")] = OWN_TOKENS,
    plot: Annotated[
        Path | None, Option(metavar="FILE.svg", help="Draw the loss against the size.")
    ] = None,
    calibrate: flags.CalibrateFlag = False,
    calibration_data: flags.CalibrationDataFlag = None,
    samples: flags.SamplesFlag = None,
    sample_length: flags.SampleLengthFlag = None,
    seed: flags.SeedFlag = None,
    no_smoothing: flags.NoSmoothingFlag = False,
    revision: flags.RevisionFlag = None,
    subfolder: flags.SubfolderFlag = None,
    backend: flags.BackendFlag = "auto",
    device: flags.DeviceFlag = None,
    as_json: flags.JsonFlag = False,
) -> None:
    """Try several formats, and show what each costs in size and in quality."""
    asked = calibrate, calibration_data, samples, sample_length, seed, no_smoothing
    calibration, plot = flags.calibration_of(*asked), plot and plot.expanduser()
    if plot and (plot.suffix.lower() != ".svg" or plot.is_dir() or not flags.is_writable(plot)):
        raise InputError(f"--plot needs an .svg file in a folder that exists, got {plot}")
    if embeddings is not None and not format:
        raise InputError("--embeddings needs --format")
    recipes = [Recipe(name, embeddings) for name in dict.fromkeys(format or ())] or comparison.USUAL
    at, where = Address(model, revision, subfolder), announce_backend(backend, device)
    import_transformers().logging.disable_progress_bar()
    scored = text, max_tokens, backend, device
    trials = comparison.compare(at, recipes, calibration, *scored, terminal.progress)

    shared = {"--calibration-data": calibration_data, "--samples": samples, "--seed": seed}
    shared |= {"--sample-length": sample_length, "--revision": revision, "--subfolder": subfolder}
    rest = [word for flag, x in shared.items() if x is not None for word in (flag, str(x))]
    rest += ["--calibrate"] * calibrate + ["--no-smoothing"] * no_smoothing
    commands = {
        trial.recipe: shlex.join(["weightpress", "compress", model, "OUT", *_flags(trial), *rest])
        for trial in trials
    }
    if plot:
        plot.write_text(_plot(trials), "utf-8")
    if as_json:
        best = best_of(trials)
        extras = [{"command": commands[t.recipe], "best": t in best} for t in trials]
        rows = [t.recipe._asdict() | t._asdict() | x for t, x in zip(trials, extras, strict=True)]
        terminal.print_json({"trials": [_without(row, "recipe") for row in rows]} | where)
        return
    _print_table(trials)
    print("The best at each size:")
    for trial in best_of(trials):
        print(f"{filesize.decimal(trial.nbytes):>10}  {terminal.printable(commands[trial.recipe])}")


def _without(row: dict[str, object], key: str) -> dict[str, object]:
    return {name: value for name, value in row.items() if name != key}


def _flags(trial: Trial) -> list[str]:
    name, _, options = trial.recipe.format.partition(":")
    words = [word for option in options.split(",") if option for word in ("--option", option)]
    tables = ["--embeddings", trial.recipe.embeddings] if trial.recipe.embeddings else []
    return ["--format", name, *words, *tables]


def _label(trial: Trial) -> str:
    format, embeddings = trial.recipe
    return f"{format}, {embeddings} embeddings" if embeddings else format


def _print_table(trials: list[Trial]) -> None:
    done = sorted((trial for trial in trials if not trial.refusal), key=lambda trial: trial.nbytes)
    figures = [
        (title, key, style)
        for title, key, style in [
            ("KL", "kl", ".4f"),
            ("top-1", "top1_agreement", ".1%"),
            ("distance", "distance", ".2%"),
        ]
        if getattr(done[0], key) is not None
    ]
    rows = [
        [_label(trial), ", ".join(["weightpress", *trial.engines]), filesize.decimal(trial.nbytes)]
        + [format(getattr(trial, key), style) for _, key, style in figures]
        for trial in done
    ]
    columns = ["format", "loads in", "size", *(title for title, *_ in figures)]
    terminal.table(columns, rows, numbers_from=2)
    for trial in (trial for trial in trials if trial.refusal):
        print(terminal.printable(f"{_label(trial)} was left out: {trial.refusal}"))


def _plot(trials: list[Trial]) -> str:
    """The loss on a logarithmic axis against the size, with a line through the best."""
    done = [trial for trial in trials if not trial.refusal]
    sizes, powers = [t.nbytes for t in done], [math.log10(max(t.loss, 1e-6)) for t in done]
    low, high = math.floor(min(powers)), math.floor(max(powers)) + 1
    least, most = 0.95 * min(sizes), 1.05 * max(sizes)

    def x(nbytes: float) -> float:
        return round(70 + 540 * (nbytes - least) / (most - least), 1)

    def y(power: float) -> float:
        return round(370 - 340 * (power - low) / (high - low), 1)

    points = {t: (x(t.nbytes), y(power)) for t, power in zip(done, powers, strict=True)}
    line = " ".join("{},{}".format(*points[trial]) for trial in best_of(done))
    loss = "Distance" if done[0].kl is None else "KL divergence"
    parts = ['<rect width="800" height="410" fill="white"/>']
    parts += [f'<text x="10" y="16">{loss} from the original, against the size</text>']
    for power in range(low, high + 1):
        parts += [f'<path d="M70 {y(power)}h540" stroke="#ddd"/>']
        parts += [f'<text x="62" y="{y(power) + 4}" text-anchor="end">{10.0**power:g}</text>']
    for size in (least + (most - least) * step / 4 for step in range(5)):
        shown = filesize.decimal(int(size))
        parts += [f'<text x="{x(size)}" y="392" text-anchor="middle">{shown}</text>']
    parts += [f'<polyline points="{line}" fill="none" stroke="#3b78c4"/>']
    for trial, (left, top) in points.items():
        parts += [f'<circle cx="{left}" cy="{top}" r="4" fill="#3b78c4"/>']
        parts += [f'<text x="{left + 8}" y="{top - 5}">{html.escape(_label(trial))}</text>']
    head = 'xmlns="http://www.w3.org/2000/svg" viewBox="0 0 800 410" font-family="sans-serif"'
    return "\n".join([f'<svg {head} font-size="12">', *parts, "</svg>\n"])
