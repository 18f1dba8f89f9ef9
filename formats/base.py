"""What every format provides."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Self, dataclass_transform

import torch

from weightpress.autotune.space import Job
from weightpress.errors import InputError
from weightpress.quant.weight import QuantizedWeight
from weightpress.specs import FLOATS, Spec, Tensors, allocate, dtype_name

Variants = tuple[Mapping[str, Any], ...]


@dataclass_transform(frozen_default=True, kw_only_default=True)
@dataclasses.dataclass(frozen=True)
class Format(ABC):
    """A storage format. Every subclass is a frozen dataclass, whose fields are its options.

    `encode` and `decode` are the pure-torch reference, which is the specification. `encoder` and
    `decoder` set up the kernels, import them on first use, and never see an empty weight.
    """

    name: ClassVar[str]
    # Whether the format saves space only on weights that hold zeros.
    sparse: ClassVar[bool] = False
    # Whether the stored size depends on the weights. If so, `specs` is only a bound.
    variable_size: ClassVar[bool] = False
    # Sets of options that between them reach every kernel. Tests, benchmarks and `check` run each.
    variants: ClassVar[Variants] = ({},)

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(cls, frozen=True, kw_only=True)

    @property
    def options(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @property
    def plain_options(self) -> dict[str, Any]:
        """The options as JSON holds them, which the constructor takes too."""
        stored = self.as_stored().options
        return {k: dtype_name(v) if isinstance(v, torch.dtype) else v for k, v in stored.items()}

    def as_stored(self) -> "Format":
        """The format without options that hold data for one encoding."""
        return self

    def with_shared_scale(self, siblings: Iterable[torch.Tensor]) -> "Format":
        """The format for any of these weights, which engines fuse into one layer.

        Only a format with a scale that fused layers must share reads the weights.
        """
        return self

    def __str__(self) -> str:
        options = ", ".join(f"{key}={value}" for key, value in self.plain_options.items())
        return f"{self.name} ({options})" if options else self.name

    @abstractmethod
    def check(self, weight: Spec) -> None:
        """Raise unless the format can hold a weight of this shape and dtype."""

    @abstractmethod
    def specs(self, weight: Spec) -> dict[str, Spec]:
        """The tensors that encoding such a weight gives."""

    def measure(self, weight: torch.Tensor) -> dict[str, Spec]:
        """The tensors that encoding this very weight gives. Raises if it is not sparse enough."""
        return self.specs(Spec.of(weight))

    @abstractmethod
    def validate(self, tensors: Tensors, weight: Spec) -> Tensors:
        """The tensors in the layout that `encode` writes. Raises if decoding them is unsafe."""

    @abstractmethod
    def encode(self, weight: torch.Tensor) -> Tensors: ...

    @abstractmethod
    def decode(self, tensors: Tensors, out: torch.Tensor) -> None: ...

    @abstractmethod
    def encoder(self, weight: torch.Tensor) -> Job[Tensors]: ...

    @abstractmethod
    def decoder(self, tensors: Tensors, out: torch.Tensor) -> Job[torch.Tensor]: ...

    @abstractmethod
    def to_quantized(self, tensors: Tensors, weight: Spec, use_kernels: bool) -> QuantizedWeight:
        """Unpack stored tensors to codes and scales. `use_kernels` selects Triton over torch."""

    @abstractmethod
    def from_quantized(self, weight: QuantizedWeight) -> tuple["Format", Tensors]:
        """Pack codes and scales unchanged, and return the format that holds them.

        That is this format, unless the weight shares its scales in a way that only a related
        format can store, as after slicing or joining.
        """

    def fallback_formats(self) -> Sequence[Self]:
        """The format at each of its granularities, in the order that `from_quantized` tries."""
        if "strategy" not in self.options:
            return [self]
        strategies = ["channel", *(v["strategy"] for v in self.variants if "strategy" in v)]
        others = [self.options | {"strategy": strategy} for strategy in dict.fromkeys(strategies)]
        return [self, *(type(self)(**options) for options in others)]

    def check_output(self, dtype: torch.dtype) -> None:
        """Raise unless the format can decode to this dtype."""
        if dtype not in FLOATS:
            raise InputError(
                f"{self.name} decodes to bfloat16, float16 or float32, not {dtype_name(dtype)}"
            )

    def check_finite(self, weight: torch.Tensor, tensors: Tensors) -> None:  # noqa: B027
        """Raise if `weight` held a value that `tensors` cannot stand for. Reads from the device."""

    def fit(self, weight: Spec) -> Spec:
        """The nearest float weight that the format can hold, no smaller than this matrix."""
        return weight

    def example(self, weight: Spec, generator: torch.Generator) -> torch.Tensor:
        """A random weight of the kind that the format is meant for, on the generator's device.

        Its shape and dtype are those of `fit(weight)`.
        """
        shape, dtype = self.fit(weight)
        values = torch.randn(shape, generator=generator, device=generator.device)
        return values.mul_(0.02).to(dtype)

    def _require_unscaled(self, weight: QuantizedWeight) -> None:
        """For `from_quantized` in a format that stores the codes as the weights themselves."""
        if weight.scales is not None:
            raise InputError(f"{self.name} has no scales, got a weight with them")

    def _allocate(self, weight: torch.Tensor) -> Tensors:
        """Uninitialized tensors for an encoder to fill."""
        return allocate(self.specs(Spec.of(weight)), weight.device)
