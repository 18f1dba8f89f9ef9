"""Fits one group size to all the layers of a format."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from weightpress.errors import InputError
from weightpress.formats.base import Format
from weightpress.formats.registry import make_format
from weightpress.planning.request import FormatChoice, Request

_SIZES = (128, 64, 32)


class GroupFit(NamedTuple):
    format: Format
    misfits: dict[str, str]  # the layers that must stay dense, and why
    notes: list[str]


def fit_groups(choice: FormatChoice, request: Request, widths: Mapping[str, int]) -> GroupFit:
    """`widths` gives each layer's K. A size that the user chose is never changed."""
    format = choice.format
    size = format.options.get("group_size")
    if size is None:
        fixed = getattr(format, "group", 1)
        misfits = {
            n: f"groups of {fixed} do not divide K = {K}" for n, K in widths.items() if K % fixed
        }
        return GroupFit(format, misfits, [])

    sizes = [size for size in _SIZES if _takes(format, size)]

    def largest(Ks: Collection[int]) -> int | None:
        return next((size for size in sizes if all(K % size == 0 for K in Ks)), None)

    if choice.sized:
        if name := next((name for name, K in widths.items() if K % size), None):
            fitting = largest(widths.values())
            advice = f"{fitting} fits every layer" if fitting else "none (per row) always fits"
            raise InputError(
                f"group size {size} does not divide K = {widths[name]} of {name}; "
                f"group size {advice}"
            )
        return GroupFit(format, {}, [])

    misfits = {
        name: f"no group size of 128, 64 or 32 divides K = {K}"
        for name, K in widths.items()
        if not largest([K])
    }
    size = largest([K for name, K in widths.items() if name not in misfits])
    which = f" for {format.name}" if request.layers or request.embeddings else ""
    note = f"Group size {size}{which}: the largest of 128, 64 and 32 that divides every K."
    return GroupFit(_resized(format, size), misfits, [note])


def _resized(format: Format, size: int | None) -> Format:
    return make_format(format.name, {**format.options, "group_size": size})


def _takes(format: Format, size: int) -> bool:
    try:
        _resized(format, size)
    except InputError:
        return False
    return True
