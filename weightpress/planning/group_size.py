"""Fits one group size to all the layers of a format."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from weightpress.errors import InputError
from weightpress.formats.base import Format
from weightpress.formats.registry import make_format
from weightpress.planning.request import Choice, Request

_SIZES = (128, 64, 32)


class Fit(NamedTuple):
    format: Format
    misfits: dict[str, str]  # the layers that must stay dense, and why
    notes: list[str]


def fit_groups(choice: Choice, request: Request, widths: Mapping[str, int]) -> Fit:
    """`widths` gives each layer's K. A size that the user chose is never changed."""
    format = choice.format
    if request.activations_of(format) == "fp8-block" and (name := _first_ragged(widths, 128)):
        raise InputError(
            f"block fp8 with activations needs K to divide by 128, but {name} has "
            f"K = {widths[name]}; use strategy=channel"
        )
    size = format.options.get("group_size")
    if size is None:
        fixed = getattr(format, "group", 1)
        misfits = {
            n: f"groups of {fixed} do not divide K = {K}" for n, K in widths.items() if K % fixed
        }
        return Fit(format, misfits, [])

    sizes = [size for size in _SIZES if _takes(format, size)]

    def largest(Ks: Collection[int]) -> int | None:
        return next((size for size in sizes if all(K % size == 0 for K in Ks)), None)

    if choice.sized:
        if name := _first_ragged(widths, size):
            fitting = largest(widths.values())
            advice = f"{fitting} fits every layer" if fitting else "none (per row) always fits"
            raise InputError(
                f"group size {size} does not divide K = {widths[name]} of {name}; "
                f"group size {advice}"
            )
        return Fit(format, {}, [])

    misfits = {
        name: f"no group size of 128, 64 or 32 divides K = {K}"
        for name, K in widths.items()
        if not largest([K])
    }
    size = largest([K for name, K in widths.items() if name not in misfits])
    which = f" for {format.name}" if request.layers else ""
    note = f"Group size {size}{which}: the largest of 128, 64 and 32 that divides every K."
    return Fit(_resized(format, size), misfits, [note])


def _first_ragged(widths: Mapping[str, int], size: int) -> str | None:
    return next((name for name, K in widths.items() if K % size), None)


def _resized(format: Format, size: int | None) -> Format:
    return make_format(format.name, {**format.options, "group_size": size})


def _takes(format: Format, size: int) -> bool:
    try:
        _resized(format, size)
    except InputError:
        return False
    return True
