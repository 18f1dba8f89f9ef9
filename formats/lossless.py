"""`lossless`: bf16 in about 12 bits. `layouts/tensor_core/lossless.py` has the arithmetic.

low        uint8 [N, K]              each weight's low byte
high       uint8 [N, ceil(K / 2)]    a nibble each, the even column's first: the sign in bit 3, and
                                     below it the high byte's other seven bits, less the base
bases      uint8 [N, ceil(K / 128)]  the largest of those seven bits in a group, less 7, at least 0
positions  int64 [exceptions]        ascending: n * K + k of the weights below their base
values     bfloat16 [exceptions]     those weights. Their byte and nibble above are 0

Where that saves nothing, `values` holds all N * K weights, and the other tensors are empty.
"""

from dataclasses import dataclass

import torch

from weightpress.autotune.space import Job
from weightpress.bits import cdiv, tiles
from weightpress.errors import InputError
from weightpress.formats.base import Format, Spec, Tensors
from weightpress.layouts.tensor_core import lossless
from weightpress.layouts.tensor_core.lossless import GROUP, SharedExponents
from weightpress.quant.weight import QData, QuantizedWeight, stored_qdata


def _raw(values: torch.Tensor) -> Tensors:
    """Takes a contiguous matrix that nobody else holds."""
    none = {name: values.new_empty(0, dtype=torch.uint8) for name in ("low", "high", "bases")}
    return {**none, "positions": values.new_empty(0, dtype=torch.int64), "values": values.view(-1)}


def _copied(weight: torch.Tensor) -> Tensors:
    return _raw(weight.clone(memory_format=torch.contiguous_format))


def _is_raw(tensors: Tensors) -> bool:
    return tensors["low"].ndim == 1


@dataclass(frozen=True, kw_only=True)
class Lossless(Format):
    name = "lossless"
    variable_size = True
    embeddings = True

    def check(self, weight: Spec) -> None:
        if len(weight.shape) != 2 or weight.dtype != torch.bfloat16:
            raise InputError(f"{self.name} needs a 2-D weight [N, K] in bfloat16, got {weight}")

    def check_output(self, dtype: torch.dtype) -> None:
        self._require_float_output(dtype)

    def fit(self, weight: Spec) -> Spec:
        return weight._replace(dtype=torch.bfloat16)

    def specs(self, weight: Spec) -> dict[str, Spec]:
        none = dict.fromkeys(("low", "high", "bases"), Spec((0,), torch.uint8))
        values = Spec((weight.numel,), torch.bfloat16)
        return {**none, "positions": Spec((0,), torch.int64), "values": values}

    def measure(self, weight: torch.Tensor) -> dict[str, Spec]:
        if found := self._split(weight):
            return {name: Spec.of(tensor) for name, tensor in found._asdict().items()}
        return super().measure(weight)

    def validate(self, tensors: Tensors, weight: Spec) -> Tensors:
        (N, K), specs = weight.shape, self.specs(weight)
        self._require_names(tensors, specs)
        if tensors["low"].shape == (0,):
            self._require_specs(tensors, specs, weight)
            return tensors
        count = tensors["positions"].numel()
        if count != tensors["values"].numel():
            raise InputError(f"{self}: positions and values must be of one length")
        for name, share in (("low", 1), ("high", 2), ("bases", GROUP)):
            specs[name] = Spec((N, cdiv(K, share)), torch.uint8)
        specs |= {name: specs[name]._replace(shape=(count,)) for name in ("positions", "values")}
        self._require_specs(tensors, specs, weight)

        low, high, bases, positions, _ = SharedExponents(**tensors)
        if bases.numel() and int(bases.max()) > 120:
            raise InputError(f"{self}: bases must be at most 120, got {int(bases.max())}")
        if count:
            inside = (positions >= 0) & (positions < N * K)
            if not inside.all() or (positions.diff() <= 0).any():
                raise InputError(f"{self}: positions must ascend within 0..{N * K - 1}")
            n, k = positions // K, positions % K
            if (low[n, k] | high[n, k // 2] >> 4 * (k % 2) & 15).any():
                raise InputError(f"{self}: low and high must be 0 at the listed positions")
        return tensors

    def _split(self, weight: torch.Tensor) -> SharedExponents | None:
        pieces = ((rows, cols, weight[rows, cols]) for rows, cols in tiles(weight, GROUP))
        return lossless.split(pieces, len(weight), weight.shape[1], weight.device)

    def encode(self, weight: torch.Tensor) -> Tensors:
        return found._asdict() if (found := self._split(weight)) else _copied(weight)

    def decode(self, tensors: Tensors, out: torch.Tensor) -> None:
        if _is_raw(tensors):
            out.copy_(tensors["values"].view(out.shape))
            return
        for rows, cols in tiles(out, GROUP):
            out[rows, cols] = lossless.merge(SharedExponents(**tensors), rows, cols).view(
                torch.bfloat16
            )

    def encoder(self, weight: torch.Tensor) -> Job[Tensors]:
        from weightpress.kernels.codecs.lossless import encoder

        most = lossless.max_outliers(*weight.shape)
        return encoder(weight, most, lambda: _copied(weight))

    def decoder(self, tensors: Tensors, out: torch.Tensor) -> Job[torch.Tensor]:
        from weightpress.kernels.codecs.lossless import decoder

        return decoder(tensors, out)

    def to_quantized(self, tensors: Tensors, weight: Spec, kernels: bool) -> QuantizedWeight:
        (N, K), device = weight.shape, tensors["values"].device
        if _is_raw(tensors):
            sheet = stored_qdata(tensors["values"].view(N, K), 8, 2 * K)
            return QuantizedWeight("plain", "bfloat16", N, K, device, (sheet,))
        found = SharedExponents(**tensors)
        sheet = QData(lambda rows: lossless.merge(found, rows, slice(0, K)).view(torch.uint8))
        return QuantizedWeight(
            "lossless", "bfloat16", N, K, device, (sheet,), shared_exponents=found
        )

    def from_quantized(self, contents: QuantizedWeight) -> tuple[Format, Tensors]:
        found = lossless.split(contents.pieces(), contents.N, contents.K, contents.device)
        return self, found._asdict() if found else _raw(contents.whole(torch.bfloat16))
