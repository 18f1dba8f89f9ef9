"""A packed weight with no data yet, so that a model can be built on the meta device."""

from typing import Any

import torch

from weightpress.backends import Backend
from weightpress.errors import InputError
from weightpress.formats.base import Format
from weightpress.ops import encode_as
from weightpress.packed import Packed
from weightpress.prepared import Prepared, prepare
from weightpress.quant.weight import QuantizedWeight
from weightpress.specs import Spec


def empty_packed(format: Format, weight: Spec) -> Packed:
    """On the meta device. Where a tensor's size depends on the values, it has the largest."""
    specs = format.specs(weight).items()
    tensors = {name: torch.empty(s.shape, dtype=s.dtype, device="meta") for name, s in specs}
    return Packed(format, tensors, weight)


class Placeholder(Prepared):
    """Has the format, the shape and about the size of the weight that a state dict will bring.

    Its key is empty, so that no kernel can be launched on it.
    """

    def __init__(self, format: Format, weight: Spec) -> None:
        N, K = weight.shape
        with torch.device("cpu"):  # a small weight tells which activations the format takes
            example = format.example(Spec((16, 256), weight.dtype), torch.Generator())
            vars(self).update(vars(prepare(encode_as(format, example, "torch"), backend="torch")))
        self._layout, self._key, self._groups = self._layout._replace(N=N, K=K), "", None
        size = empty_packed(format, weight).nbytes
        self._set_tensors({"room": torch.empty(size, dtype=torch.uint8, device="meta")})

    def _placed(self, backend: str | None = None) -> Prepared:
        return self

    def _quantized(self) -> QuantizedWeight:
        raise InputError("the weight was built on the meta device, and holds no data")

    def to_packed(self) -> Packed:
        return empty_packed(self._format, Spec(tuple(self.shape), self.dtype))

    def __reduce__(self) -> tuple[Any, ...]:
        raise InputError("a weight that was built on the meta device cannot be pickled")


def prepare_or_reserve(packed: Packed, backend: Backend) -> Prepared:
    """`prepare`, or for a weight on the meta device a `Placeholder`."""
    if isinstance(packed, Packed) and packed.device.type == "meta" and len(packed.shape) == 2:
        return Placeholder(packed._format, packed._weight)
    return prepare(packed, backend=backend)
