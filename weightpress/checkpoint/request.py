"""What the user asks of `compress`, checked as far as that is possible without the model."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from weightpress.checkpoint.pruning import TWO_OF_FOUR, Pruning
from weightpress.errors import InputError
from weightpress.formats.base import Format
from weightpress.formats.registry import make_format

_ACTIVATIONS = {"int8": "int8-plain", "fp8": "fp8"}  # and the weight format that each goes with


@dataclass(frozen=True)
class Request:
    format: Format
    sized: bool  # whether the user chose the group size
    activations: bool
    ignore: list[re.Pattern[str]]
    pruning: Pruning | None
    notes: list[str]


def make_request(
    name: str,
    options: Mapping[str, Any],
    activations: str | None,
    ignore: str | Sequence[str],
    prune: float | str | None,
) -> Request:
    format, notes = make_format(name, options), []
    if activations is not None:
        if activations not in _ACTIVATIONS:
            raise InputError(f"activations must be 'int8' or 'fp8', got {activations!r}")
        if (name, activations) == ("int8", "int8") and options.get("group_size") is None:
            format = make_format("int8-plain", {"symmetric": format.options["symmetric"]})
            notes.append("W8A8 is stored as int8-plain, with one scale per row.")
        if format.name != _ACTIVATIONS[activations]:
            raise InputError(
                f"{activations} activations need the format {_ACTIVATIONS[activations]}, "
                f"got {format}"
            )
    patterns = []
    for pattern in [ignore] if isinstance(ignore, str) else ignore:
        try:
            patterns.append(re.compile(pattern.removeprefix("re:")))
        except re.error as error:
            raise InputError(f"ignore: {pattern!r} is not a regular expression: {error}") from None
    if options.get("mask") is not None:
        raise InputError("one mask cannot serve every layer; zero the rows first, or use prune")
    if isinstance(prune, bool) and "prune" in format.options:  # sparse24's own option
        prune = TWO_OF_FOUR if prune else None
    if options.get("global_scale") is not None:
        raise InputError("one global_scale cannot serve every layer; compress fits them itself")
    pruning = None if prune is None else Pruning.parse(prune)
    if pruning:
        pruning.check_format(format)
    sized = "group_size" in options
    return Request(format, sized, activations is not None, patterns, pruning, notes)
