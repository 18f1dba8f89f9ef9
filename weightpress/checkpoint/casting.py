"""`compress --dtype`: a dense checkpoint as if it had been saved in a 16-bit type."""

import re
from collections import Counter
from collections.abc import Container, Iterable
from dataclasses import dataclass, field, fields
from typing import Any

import torch

from weightpress.checkpoint.io.source import Source
from weightpress.checkpoint.report import relative_error
from weightpress.errors import InputError
from weightpress.planning.architectures import build_on_meta
from weightpress.planning.components import is_diffusers_config
from weightpress.planning.plan import ModelWeight
from weightpress.specs import FLOATS, Spec, dtype_name

_MOST_ERROR = 0.01  # bf16 rounds by at most 0.4%


def parse_dtype(dtype: Any) -> torch.dtype:
    found = vars(torch).get(dtype) if isinstance(dtype, str) else dtype
    if found is not torch.bfloat16 and found is not torch.float16:
        raise InputError(f"dtype must be bfloat16 or float16, got {dtype!r}")
    return torch.bfloat16 if found is torch.bfloat16 else torch.float16


@dataclass(frozen=True)
class _CastSource(Source):
    cast: frozenset[str] = field(default_factory=frozenset)

    def read(self, name: str) -> torch.Tensor:
        stored = super().read(name)
        if name not in self.cast:
            return stored
        tensor, kind = stored.to(self.specs[name].dtype), dtype_name(self.specs[name].dtype)
        if (error := relative_error(tensor, stored)) > _MOST_ERROR:
            fault = "overflows" if error == float("inf") else f"loses {error:.1%} to underflow"
            raise InputError(f"tensor {name} {fault} in {kind}; choose another dtype")
        return tensor


def with_dtype(source: Source, dtype: torch.dtype, only: Container[str] | None = None) -> Source:
    """Casts the tensors of the model's own dtype, but for scalars. Others are so on purpose."""
    sizes = Counter[torch.dtype]()
    for spec in source.specs.values():
        sizes[spec.dtype] += spec.numel * (spec.dtype in FLOATS)
    own = max(sizes, key=sizes.__getitem__, default=dtype)
    if own == dtype or own not in FLOATS:
        return source
    kept = _kept_in_fp32(source, dtype) if own == torch.float32 else []
    cast = {
        name: Spec(spec.shape, dtype)
        for name, spec in source.specs.items()
        if spec.dtype == own
        and spec.shape
        and not any(re.search(part, name) for part in kept)
        and (only is None or name in only)
    }
    held = {item.name: getattr(source, item.name) for item in fields(Source)}
    config = source.config
    if not is_diffusers_config(config):  # whose keys are the arguments of a constructor
        config = {**_renamed(config, dtype_name(dtype)), "dtype": dtype_name(dtype)}
    note = f"Sizes and errors are those after the cast from {dtype_name(own)}."
    held |= {"specs": source.specs | cast, "config": config, "notes": [*source.notes, note]}
    return _CastSource(**held, cast=frozenset(cast))


def _kept_in_fp32(source: Source, dtype: torch.dtype) -> list[str]:
    """Patterns of the tensors that the model's library would not cast, such as a router's bias."""
    model = build_on_meta(source.config, len(source.specs))
    both = dtype == torch.float16 or is_diffusers_config(source.config)
    lists = ["_keep_in_fp32_modules_strict", *["_keep_in_fp32_modules"] * both]
    return [rf"(^|\.){part}($|\.)" for name in lists for part in getattr(model, name, None) or ()]


def _renamed(config: dict[str, Any], name: str) -> dict[str, Any]:
    """The config, and those of the model's parts, with this dtype."""
    found = dict(config)
    for key, value in config.items():
        if key in ("dtype", "torch_dtype") and value is not None:
            found[key] = name
        elif isinstance(value, dict):
            found[key] = _renamed(value, name)
    return found


def wasted_on_fp32(weights: Iterable[ModelWeight]) -> list[str]:
    """A note if a plain 16-bit copy would be smaller, or a cast would save a tenth."""
    total = halved = spare = 0
    for weight in weights:
        wide = weight.spec.dtype == torch.float32
        total, halved = total + weight.nbytes, halved + (weight.spec.nbytes >> wide)
        spare += weight.nbytes // 2 * (wide and not weight.format)
    if not spare or (total <= halved and spare < total / 10):
        return []
    larger = "is larger than a plain 16-bit copy of the model, since it " * (total > halved)
    return [
        f"The output {larger}keeps {2 * spare / 1e6:.3g} MB in float32. `--dtype float16` halves "
        "that, and `--embeddings int8` quantizes the embeddings."
    ]
