"""`Calibration`: the samples that `compress` and `pack_model` fit a model to."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from itertools import islice
from typing import Any, NamedTuple

import torch

from weightpress.errors import InputError


@dataclass(frozen=True, eq=False)
class Calibration:
    """`data` is None for text that the model writes itself. Else it is a text file, a file of JSON
    Lines or a data set on the Hub; or an iterable of strings, of chats, or of the model's batches.

    At most `samples` of at most `length` tokens are used, or that many batches. `smooth` lets
    scales move between neighbouring layers, which adapters trained on the original do not survive.
    """

    data: Any = None
    _: KW_ONLY
    samples: int = 128
    length: int = 2048
    seed: int = 0
    smooth: bool = True

    def __post_init__(self) -> None:
        for name, least, most in [
            ("samples", 1, 1 << 20),
            ("length", 2, 1 << 20),
            ("seed", 0, 1 << 62),
        ]:
            if type(value := getattr(self, name)) is not int or not least <= value <= most:
                raise InputError(f"{name} must be an integer from {least} to {most}, got {value!r}")
        data = self.data
        if data is None or isinstance(data, str | os.PathLike):
            return
        if isinstance(data, torch.Tensor | Mapping):
            data = [data]
        elif not isinstance(data, Iterable) or isinstance(data, bytes):
            raise InputError(f"calibration data cannot be a {type(data).__name__}")
        # An iterator may be endless, and must serve twice.
        object.__setattr__(self, "data", _take(iter(data), self.samples, self.length))

    def describe(self) -> dict[str, Any]:
        """The settings as JSON, but for the data."""
        return {key: value for key, value in vars(self).items() if key != "data"}


class Call(NamedTuple):
    """The arguments of a module."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def masks(self) -> list[torch.Tensor]:
        """The attention masks [batch, tokens] of a model's call that mark some padding."""
        found = (self.kwargs.get(name) for name in ("attention_mask", "decoder_attention_mask"))
        return [
            m != 0 for m in found if isinstance(m, torch.Tensor) and m.ndim == 2 and not m.all()
        ]


def is_batch(item: Any) -> bool:
    """Whether it holds the model's own inputs: a tensor, or arguments among which is one."""
    if isinstance(item, Call):
        return True
    parts = item.values() if isinstance(item, Mapping) else item
    if isinstance(item, Mapping | tuple | list):
        return any(isinstance(part, torch.Tensor) for part in parts)
    return isinstance(item, torch.Tensor)


def most_rows(samples: int, length: int) -> int:
    """How many rows of a data set to read. Texts may be short, so there are more than `samples`."""
    return max(samples * length // 16, 4 * samples)


def _take(items: Any, samples: int, length: int) -> list[Any]:
    taken = list(islice(items, 1))
    count = samples if taken and is_batch(taken[0]) else most_rows(samples, length)
    return [*taken, *islice(items, count - 1)]


def require_calibration(calibration: Any) -> None:
    if calibration is not None and not isinstance(calibration, Calibration):
        raise InputError(f"calibration must be a wp.Calibration, got {type(calibration).__name__}")
