"""`bitmask+int8`, `sparse24+fp8` and the like: quantize, then store the codes in a sparse format.

As in compressed-tensors, the sparse format's tensors take the place of `weight`, and the scales
stay dense.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar

import torch

from weightpress.autotune.space import Config, Job, chain
from weightpress.errors import InputError
from weightpress.formats.base import Format
from weightpress.formats.bitmask import Bitmask
from weightpress.formats.common.quantized import QuantizedFormat, unstorable
from weightpress.formats.common.validation import require_names
from weightpress.formats.fp8 import Fp8
from weightpress.formats.int8_plain import Int8Plain
from weightpress.formats.sparse24 import Sparse24
from weightpress.quant.scheme import Scheme
from weightpress.quant.weight import QuantizedWeight
from weightpress.specs import Spec, Tensors

_DENSE_PARTS = ("weight_scale", "weight_zero_point")


class Stacked(Format):
    """A quantizer whose codes are bytes, over a sparse storage. The options are the quantizer's."""

    storage: ClassVar[Format]
    quantizer_class: ClassVar[type[QuantizedFormat]]

    sparse = True

    def __post_init__(self) -> None:
        if not self.scheme.symmetric and isinstance(self.storage, Sparse24):
            raise InputError(
                f"{self.name} needs symmetric=True: with a zero point, the codes of zeros are not 0"
            )

    @property
    def quantizer(self) -> QuantizedFormat:
        return self.quantizer_class(**self.options)

    @property
    def scheme(self) -> Scheme:
        return self.quantizer.scheme

    def _codes(self, weight: Spec) -> Spec:
        return weight._replace(dtype=self.scheme.element.dtype)

    def check(self, weight: Spec) -> None:
        self.quantizer.check(weight)
        self.storage.check(weight)

    def check_finite(self, weight: torch.Tensor, tensors: Tensors) -> None:
        self.quantizer.check_finite(weight, tensors)

    def fit(self, weight: Spec) -> Spec:
        return self.storage.fit(weight)

    def example(self, weight: Spec, generator: torch.Generator) -> torch.Tensor:
        return self.storage.example(weight, generator)

    def specs(self, weight: Spec) -> dict[str, Spec]:
        specs = self.quantizer.specs(weight)
        return {**self.storage.specs(specs.pop("weight")), **specs}

    def measure(self, weight: torch.Tensor) -> dict[str, Spec]:
        quantized = self.quantizer.encode(weight)
        self.check_finite(weight, quantized)
        return {**self.specs(Spec.of(weight)), **self.storage.measure(quantized["weight"])}

    def validate(self, tensors: Tensors, weight: Spec) -> Tensors:
        require_names(self, tensors, self.specs(weight))
        dense = {name: tensors[name] for name in _DENSE_PARTS if name in tensors}
        codes = self._codes(weight)
        self.storage.validate({n: t for n, t in tensors.items() if n not in dense}, codes)
        stand_in = torch.empty(codes.shape, dtype=codes.dtype, device="meta")
        checked = self.quantizer.validate({**dense, "weight": stand_in}, weight)
        return tensors | {name: checked[name] for name in dense}

    def _stack(
        self, weight: torch.Tensor, quantized: Tensors, store: Callable[[torch.Tensor], Tensors]
    ) -> Tensors:
        try:
            return {**store(quantized.pop("weight")), **quantized}
        except InputError:
            self.check_finite(weight, quantized)  # a NaN spoils the codes, and is the real cause
            raise

    def encode(self, weight: torch.Tensor) -> Tensors:
        return self._stack(weight, self.quantizer.encode(weight), self.storage.encode)

    def _empty_codes(self, dense: torch.Tensor) -> torch.Tensor:
        return dense.new_empty(dense.shape, dtype=self.scheme.element.dtype)

    def decode(self, tensors: Tensors, out: torch.Tensor) -> None:
        codes = self._empty_codes(out)
        self.storage.decode(tensors, codes)
        self.quantizer.decode({**tensors, "weight": codes}, out)

    def encoder(self, weight: torch.Tensor) -> Job[Tensors]:
        quantize = self.quantizer.encoder(weight)

        def run(first: Config, second: Config) -> Tensors:
            def store(codes: torch.Tensor) -> Tensors:
                return self.storage.encoder(codes).run(second)

            return self._stack(weight, quantize.run(first), store)

        return chain(quantize, self.storage.encoder(self._empty_codes(weight)), run)

    def decoder(self, tensors: Tensors, out: torch.Tensor) -> Job[torch.Tensor]:
        def stages() -> tuple[Job[torch.Tensor], Job[torch.Tensor]]:
            codes = self._empty_codes(out)
            scale = self.quantizer.decoder({**tensors, "weight": codes}, out)
            return self.storage.decoder(tensors, codes), scale

        def run(first: Config, second: Config) -> torch.Tensor:
            expand, scale = stages()
            expand.run(first)
            return scale.run(second)

        return chain(*stages(), run)

    def to_quantized(self, tensors: Tensors, weight: Spec, use_kernels: bool) -> QuantizedWeight:
        codes = self.storage.to_quantized(tensors, self._codes(weight), use_kernels)
        qparams = self.quantizer.packer(weight).read_qparams(tensors)
        return codes.with_qparams(self.scheme, qparams)

    def from_quantized(self, weight: QuantizedWeight) -> tuple[Format, Tensors]:
        self.check(weight.spec)
        self.quantizer.check_quantized(weight)
        for quantizer in self.quantizer.fallback_formats():
            if qparams := weight.to_qparams(quantizer.scheme.granularity):
                tables = quantizer.packer(weight.spec).pack(qparams, [])
                del tables["weight"]
                _, codes = self.storage.from_quantized(replace(weight, scales=None))
                return type(self)(**quantizer.options), codes | tables
        raise unstorable(self)


class OverInt8(Stacked):
    strategy: str = "channel"
    symmetric: bool = True

    quantizer_class = Int8Plain


class OverFp8(Stacked):
    strategy: str = "channel"

    quantizer_class = Fp8


class BitmaskInt8(OverInt8):
    name = "bitmask+int8"
    storage = Bitmask()
    variable_size = True


class BitmaskFp8(OverFp8):
    name = "bitmask+fp8"
    storage = Bitmask()
    variable_size = True


class Sparse24Int8(OverInt8):
    name = "sparse24+int8"
    storage = Sparse24()


class Sparse24Fp8(OverFp8):
    name = "sparse24+fp8"
    storage = Sparse24()
