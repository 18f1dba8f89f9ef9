"""What the user asks of `compress` or `pack_model`, checked as far as can be without the model."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from weightpress.errors import InputError
from weightpress.formats.base import Format
from weightpress.formats.registry import make_format
from weightpress.matmul.dispatch import check_activations
from weightpress.nn.lookup import can_look_up
from weightpress.ops import encode_as
from weightpress.planning.names import module_of
from weightpress.planning.plan import STATIC_ACTIVATIONS, ModelWeight
from weightpress.planning.pruning import TWO_OF_FOUR, Pruning
from weightpress.prepared import prepare
from weightpress.specs import Spec


class FormatChoice(NamedTuple):
    format: Format
    sized: bool  # whether the user chose the group size


class Budget(NamedTuple):
    nbytes: int
    family: str | None  # the format that the user named


@dataclass(frozen=True)
class Request:
    choice: FormatChoice
    layers: list[tuple[re.Pattern[str], FormatChoice]]  # the first that matches wins
    activations: str | None
    ignore: list[re.Pattern[str]]
    pruning: Pruning | None
    notes: list[str]
    calibrated: bool = False
    embeddings: FormatChoice | None = None  # of the token embeddings and the output head
    budget: Budget | None = None  # which replaces `choice`,
    free_embeddings: bool = False  # and `embeddings` too

    def activations_of(self, format: Format) -> str | None:
        """As `linear` names them. A layer that a pattern puts in another format has none."""
        if not self.activations or format.name != self.choice.format.name:
            return None
        return "fp8-block" if format.options.get("strategy") == "block" else self.activations

    def describe(self) -> dict[str, Any]:
        """The request as JSON. A job is resumed only by an equal request."""

        def name(choice: FormatChoice) -> str:
            text = str(choice.format)
            fitted = "group_size" in choice.format.options and not choice.sized
            return text.replace("size=128", "size=auto") if fitted else text

        return {
            "format": name(self.choice),
            "layers": [[pattern.pattern, name(choice)] for pattern, choice in self.layers],
            "activations": self.activations,
            "ignore": sorted({pattern.pattern for pattern in self.ignore}),
            "prune": self.pruning and self.pruning.amount,
            "embeddings": self.embeddings and name(self.embeddings),
            "max_size": self.budget,
        }


def parse_options(settings: Iterable[str]) -> dict[str, Any]:
    """A format's options, from texts such as `symmetric=false`."""
    options: dict[str, Any] = {}
    for setting in settings:
        key, equals, text = (part.strip() for part in setting.partition("="))
        if not equals:
            raise InputError(f"an option needs KEY=VALUE, got {setting!r}")
        try:
            value = None if text.lower() == "none" else json.loads(text.lower())
        except ValueError:
            value = text
        key = key.replace("-", "_")
        if options.setdefault(key, value) != value:
            raise InputError(f"option {key} is given twice, as {options[key]!r} and {value!r}")
    return options


def matches(pattern: re.Pattern[str], weight: ModelWeight) -> bool:
    """Whether the pattern is found in a name of the tensor, or of its module."""
    names: tuple[str, ...] = (weight.name, weight.parameter) if weight.live else (weight.name,)
    names += (f"{weight.component}.{weight.name}",) if weight.component else ()
    return any(pattern.search(name) or pattern.search(module_of(name) or name) for name in names)


def _pattern(text: str, role: str) -> re.Pattern[str]:
    if not isinstance(text, str):
        raise InputError(f"{role} needs regular expressions as strings, got {text!r}")
    try:
        return re.compile(text.removeprefix("re:"))
    except re.error as error:
        raise InputError(f"{role}: {text!r} is not a regular expression: {error}") from None


def _choose(name: str, options: Mapping[str, Any], w8a8: bool) -> FormatChoice:
    if options.get("mask") is not None:
        raise InputError("one mask cannot serve every layer; zero the rows first, or use prune")
    if options.get("global_scale") is not None:
        raise InputError("one global_scale cannot serve every layer; compress fits them itself")
    if options.get("importance") is not None:
        raise InputError("one importance cannot serve every layer; calibrate instead")
    format = make_format(name, options)
    if w8a8 and name == "int8" and options.get("group_size") is None:
        format = make_format("int8-plain", {"symmetric": format.options["symmetric"]})
    return FormatChoice(format, "group_size" in options)


def parse_format(text: object) -> tuple[str, dict[str, Any]]:
    """From a text such as `int4:group_size=32,symmetric=false`."""
    name, _, settings = str(text).partition(":")
    return name, parse_options(filter(None, settings.split(",")))


def make_budget_request(
    nbytes: int,
    family: str | None,
    ignore: str | Sequence[str],
    layers: Mapping[str, str] | None,
    calibrated: bool,
    embeddings: str | None,
) -> Request:
    """Asks for a format that any matrix fits, to learn which can be packed at all."""
    free = embeddings is None and family is None  # stock engines need them dense
    tables = "int4:group_size=none" if free else embeddings
    request = make_request("int4", {}, None, ignore, None, layers, calibrated, tables)
    by_rows = _choose("int4", {"group_size": None}, False)
    return replace(request, choice=by_rows, budget=Budget(nbytes, family), free_embeddings=free)


def make_request(
    name: str,
    options: Mapping[str, Any],
    activations: str | None,
    ignore: str | Sequence[str],
    prune: float | str | None,
    layers: Mapping[str, str] | None = None,
    calibrated: bool = False,
    embeddings: str | None = None,
) -> Request:
    choice = _choose(name, options, activations == "int8")
    format = choice.format
    notes = [] if format.name == name else ["W8A8 is stored as int8-plain, with one scale per row."]
    if wanted := STATIC_ACTIVATIONS.get(str(activations)):
        if not calibrated:
            raise InputError(
                f"{activations} activations need a calibration, which gives their scales"
            )
        if format.name != wanted or format.options.get("strategy") == "block":
            raise InputError(f"{activations} activations need {wanted} weights, not {format}")
    elif activations is not None:  # the matmul decides which weights they can meet
        example = format.example(Spec((16, 128), torch.bfloat16), torch.Generator())
        ready = prepare(encode_as(format, example, "torch"), backend="torch")
        check_activations(ready._layout, activations)

    overrides = []
    if not isinstance(layers or {}, Mapping):
        raise InputError(f"layers must map patterns to formats, got {layers!r}")
    for pattern, text in (layers or {}).items():
        other, own = parse_format(text)
        if "group_size" in options and "group_size" in make_format(other, {}).options:
            own.setdefault("group_size", options["group_size"])
        if "prune" in own:
            raise InputError("prune serves the whole model, not the layers of one pattern")
        overrides.append((_pattern(pattern, "layer"), _choose(other, own, activations == "int8")))

    if isinstance(prune, bool) and "prune" in format.options:  # sparse24's own option
        prune = TWO_OF_FOUR if prune else None
    pruning = None if prune is None else Pruning.parse(prune)
    if pruning:
        for chosen in (choice, *(chosen for _, chosen in overrides)):
            pruning.check_format(chosen.format)
    texts = ignore if isinstance(ignore, Iterable) and not isinstance(ignore, str) else [ignore]
    patterns = [_pattern(text, "ignore") for text in texts]
    tables = None if embeddings is None else _choose(*parse_format(embeddings), False)
    if tables and not can_look_up(tables.format):
        raise InputError(f"embeddings need lossless or a dense quantized format, got {embeddings}")
    if tables and pruning:
        raise InputError("embeddings cannot be compressed in a model that is pruned")
    return Request(choice, overrides, activations, patterns, pruning, notes, calibrated, tables)
