"""What every format provides."""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import torch

from weightpress.autotune.space import Job
from weightpress.errors import InputError
from weightpress.quant.weight import QuantizedWeight

Tensors = dict[str, torch.Tensor]
Shape = tuple[int, ...]
FLOATS = (torch.bfloat16, torch.float16, torch.float32)


class Spec(NamedTuple):
    """A tensor without its data."""

    shape: Shape
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Spec":
        return cls(tuple(tensor.shape), tensor.dtype)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{dtype_name(self.dtype)} {list(self.shape)}"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Format(ABC):
    """A storage format. Its dataclass fields are its options, checked on construction.

    `encode` and `decode` are the pure-torch reference, which is the specification. `encoder` and
    `decoder` set up the kernels, import them on first use, and never see an empty weight.
    """

    name: ClassVar[str]
    # Whether it gains only on weights that hold zeros. If so, `measure` looks at the weights.
    sparse: ClassVar[bool] = False
    # Whether the stored size depends on the weights. If so, `specs` is only a bound.
    variable_size: ClassVar[bool] = False
    # Whether embeddings, and the output head, lose nothing in it and are compressed too.
    embeddings: ClassVar[bool] = False
    # Sets of options that between them reach every kernel. Tests, benchmarks and `check` run each.
    variants: ClassVar[tuple[Mapping[str, Any], ...]] = ({},)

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
        """The format for one of these weights, which engines will fuse. Most need not read them."""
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
        """Return stored tensors in today's layout, or raise if decoding them would be unsafe."""

    @abstractmethod
    def encode(self, weight: torch.Tensor) -> Tensors: ...

    @abstractmethod
    def decode(self, tensors: Tensors, out: torch.Tensor) -> None: ...

    @abstractmethod
    def encoder(self, weight: torch.Tensor) -> Job[Tensors]: ...

    @abstractmethod
    def decoder(self, tensors: Tensors, out: torch.Tensor) -> Job[torch.Tensor]: ...

    @abstractmethod
    def to_quantized(self, tensors: Tensors, weight: Spec, kernels: bool) -> QuantizedWeight:
        """A stored matrix, as a compute layout is made from it. With `kernels`, those read it."""

    @abstractmethod
    def from_quantized(self, contents: QuantizedWeight) -> tuple["Format", Tensors]:
        """The inverse of `to_quantized`. A sliced or joined weight may need a fallback format."""

    def fallback_formats(self) -> Sequence[Self]:
        """The format under each strategy for sharing scales, its own first."""
        if "strategy" not in self.options:
            return [self]
        strategies = ["channel", *(v["strategy"] for v in self.variants if "strategy" in v)]
        others = [self.options | {"strategy": strategy} for strategy in dict.fromkeys(strategies)]
        return [self, *(type(self)(**options) for options in others)]

    def check_output(self, dtype: torch.dtype) -> None:  # noqa: B027
        """Raise unless the format can decode to this dtype."""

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

    def _allocate(self, weight: Spec, device: torch.device) -> Tensors:
        specs = self.specs(weight)
        return {n: torch.empty(s.shape, dtype=s.dtype, device=device) for n, s in specs.items()}

    def _unstorable(self) -> InputError:
        """What `from_quantized` raises when no kindred format can serve."""
        return InputError(f"{self.name} cannot store the scales of a weight cut or joined this way")

    def _require_choice(self, option: str, choices: Collection[Any]) -> None:
        value = getattr(self, option)
        if not any(type(value) is type(choice) and value == choice for choice in choices):
            listed = " or ".join(map(repr, choices))
            raise InputError(f"{self.name}: option {option} must be {listed}, got {value!r}")

    def _require_float_output(self, dtype: torch.dtype) -> None:
        if dtype not in FLOATS:
            raise InputError(
                f"{self.name} decodes to bfloat16, float16 or float32, not {dtype_name(dtype)}"
            )

    def _require_names(self, tensors: Tensors, names: Collection[str]) -> None:
        if missing := [name for name in names if name not in tensors]:
            raise InputError(f"{self}: missing tensor {', '.join(missing)}; got {sorted(tensors)}")
        if extra := [name for name in tensors if name not in names]:
            raise InputError(f"{self}: unexpected tensor {', '.join(extra)}; need {sorted(names)}")

    def _require_specs(self, tensors: Tensors, specs: Mapping[str, Spec], weight: Spec) -> None:
        self._require_names(tensors, specs)
        for name, spec in specs.items():
            if Spec.of(tensors[name]) != spec:
                raise InputError(
                    f"{self}: a weight of shape {list(weight.shape)} needs {name} to be {spec}, "
                    f"got {Spec.of(tensors[name])}"
                )

    def _require_range(self, name: str, tensor: torch.Tensor, start: int, stop: int) -> None:
        if tensor.numel() and not start <= int(tensor.min()) <= int(tensor.max()) < stop:
            raise InputError(
                f"{self}: {name} must lie in {start}..{stop - 1}, "
                f"got {int(tensor.min())} to {int(tensor.max())}"
            )

    def _require_stored_shape(self, tensors: Tensors, name: str, weight: Spec) -> None:
        if (stored := tensors[name].flatten().tolist()) != list(weight.shape):
            raise InputError(f"{self}: tensor {name} says {stored}, not {list(weight.shape)}")
