"""`weightpress compare`: compresses a model in several ways, and scores each against it."""

import math
import re
import tempfile
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

from weightpress.backends import Backend
from weightpress.calibration.samples import is_causal_lm
from weightpress.calibration.settings import Calibration
from weightpress.checkpoint.compress import compress
from weightpress.checkpoint.io.source import Address
from weightpress.checkpoint.reader import open_dense
from weightpress.checkpoint.report import Progress
from weightpress.engines import scoring
from weightpress.engines.evaluate import evaluate, text_file
from weightpress.engines.generate import load_tokenizer
from weightpress.engines.load_model import load_model
from weightpress.errors import InputError
from weightpress.formats.registry import make_format
from weightpress.planning.request import parse_format


class Recipe(NamedTuple):
    format: str  # with any options, as in `int4:group_size=32`
    embeddings: str | None = None


USUAL = (
    *map(Recipe, ("int8", "fp8", "nvfp4", "int4")),
    *(Recipe(format, "int8") for format in ("int8", "int5", "int4")),
)


class Trial(NamedTuple):
    recipe: Recipe
    nbytes: int = 0  # of the stored weights
    kl: float | None = None
    top1_agreement: float | None = None
    distance: float | None = None
    engines: tuple[str, ...] = ()  # the stock ones that load it
    refusal: str | None = None  # why this model cannot be compressed so

    @property
    def loss(self) -> float:
        return next((x for x in (self.kl, self.distance) if x is not None), math.inf)


def best_of(trials: Sequence[Trial]) -> list[Trial]:
    """By rising size, those that lose less than every smaller one."""
    found: list[Trial] = []
    for trial in sorted(trials, key=lambda trial: (trial.nbytes, trial.loss)):
        if trial.loss < (found[-1].loss if found else math.inf):
            found.append(trial)
    return found


def compare(
    at: Address,
    recipes: Sequence[Recipe],
    calibration: Calibration | None,
    text: Path | None,
    max_tokens: int,
    backend: Backend,
    device: str | None,
    progress: Callable[[str], AbstractContextManager[Progress]],
) -> list[Trial]:
    """One output at a time lies in the temporary folder. `progress` makes a bar for a label."""
    for recipe in recipes:
        make_format(*parse_format(recipe.format))
    text_file(text)
    open_dense(at, headers_only=True)
    where: dict[str, Any] = {"backend": backend, "device": device}
    source: dict[str, Any] = {"revision": at.revision, "subfolder": at.subfolder}
    tokenizer, original = load_tokenizer(at), load_model(at.src, **source, **where)
    tokens: Path | list[int] | None = text
    if original.main_input_name != "input_ids" or not (text or is_causal_lm(original)):
        raise InputError(
            f"compare needs a causal language model, or --text and a model that takes it; "
            f"got {type(original).__name__}"
        )
    if text is None:
        with progress("Writing a text") as bar:
            context = scoring.default_context(original)
            tokens = scoring.own_text(original, tokenizer, max_tokens, context, bar)

    def run(recipe: Recipe, out: Path, bar: Progress) -> Trial:
        name, options = parse_format(recipe.format)
        options |= {"embeddings": recipe.embeddings, "calibration": calibration}
        try:
            report = compress(at.src, out, name, progress=bar, **source, **where, **options)
        except InputError as error:
            return Trial(recipe, refusal=str(error))
        found = evaluate(
            out, original=original, text=tokens, max_tokens=max_tokens, progress=bar, **where
        )
        # `compress` warns by name of each stock loader that would refuse its output.
        named = re.findall(r"[\w-]+", " ".join(report.warnings))
        engines = (engine for engine in ("transformers", "vLLM") if engine not in named)
        return Trial(
            recipe, report.nbytes, found.kl, found.top1_agreement, found.distance, tuple(engines)
        )

    trials = []
    for recipe in recipes:
        with (
            tempfile.TemporaryDirectory() as folder,
            warnings.catch_warnings(action="ignore"),
            progress(f"Trying {recipe.format}") as bar,
        ):
            trials.append(run(recipe, Path(folder, "out"), bar))
    if all(trial.refusal for trial in trials):
        raise InputError(trials[0].refusal)
    return trials
