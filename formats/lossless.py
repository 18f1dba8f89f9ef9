"""`lossless`: bf16 in about 12 bits. `quant/shared_exponents.py` has the arithmetic.

low        uint8 [N, K]              each weight's low byte
high       uint8 [N, ceil(K / 2)]    a nibble each, the even column's first: the sign in bit 3, and
                                     below it the high byte's other seven bits, less the base
bases      uint8 [N, ceil(K / 128)]  the largest of those seven bits in a group, less 7, at least 0
positions  int64 [outliers]          ascending: n * K + k of the weights below their base
values     bfloat16 [outliers]       the outliers. Their entries in low and high are 0

Where that saves nothing, `values` holds all N * K weights, and the other tensors are empty.
"""

import torch

from weightpress.autotune.space import Job
from weightpress.bits import cdiv, tiles
from weightpress.errors import InputError
from weightpress.formats.base import Format
from weightpress.formats.common.validation import require_matrix, require_names, require_specs
from weightpress.quant.shared_exponents import GROUP, SharedExponents, max_outliers, merge, split
from weightpress.quant.weight import QData, QuantizedWeight, stored_qdata
from weightpress.specs import Spec, Tensors


def _raw(values: torch.Tensor) -> Tensors:
    """The tensors of a weight that is stored as it is. They keep `values`, without a copy."""
    none = {name: values.new_empty(0, dtype=torch.uint8) for name in ("low", "high", "bases")}
    return {**none, "positions": values.new_empty(0, dtype=torch.int64), "values": values.view(-1)}


def _copied(weight: torch.Tensor) -> Tensors:
    return _raw(weight.clone(memory_format=torch.contiguous_format))


def _is_raw(tensors: Tensors) -> bool:
    return tensors["low"].ndim == 1


class Lossless(Format):
    name = "lossless"
    variable_size = True

    def check(self, weight: Spec) -> None:
        require_matrix(self, weight, [torch.bfloat16])

    def fit(self, weight: Spec) -> Spec:
        return weight._replace(dtype=torch.bfloat16)

    def specs(self, weight: Spec) -> dict[str, Spec]:
        none = dict.fromkeys(("low", "high", "bases"), Spec((0,), torch.uint8))
        values = Spec((weight.numel,), torch.bfloat16)
        return {**none, "positions": Spec((0,), torch.int64), "values": values}

    def measure(self, weight: torch.Tensor) -> dict[str, Spec]:
        if encoded := self._split(weight):
            return {name: Spec.of(tensor) for name, tensor in encoded._asdict().items()}
        return super().measure(weight)

    def validate(self, tensors: Tensors, weight: Spec) -> Tensors:
        (N, K), specs = weight.shape, self.specs(weight)
        require_names(self, tensors, specs)
        if tensors["low"].shape == (0,):
            require_specs(self, tensors, specs, weight)
            return tensors
        count = tensors["positions"].numel()
        if count != tensors["values"].numel():
            raise InputError(f"{self}: positions and values must be of one length")
        for name, share in (("low", 1), ("high", 2), ("bases", GROUP)):
            specs[name] = Spec((N, cdiv(K, share)), torch.uint8)
        specs |= {name: specs[name]._replace(shape=(count,)) for name in ("positions", "values")}
        require_specs(self, tensors, specs, weight)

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
        return split(pieces, len(weight), weight.shape[1], weight.device)

    def encode(self, weight: torch.Tensor) -> Tensors:
        return encoded._asdict() if (encoded := self._split(weight)) else _copied(weight)

    def decode(self, tensors: Tensors, out: torch.Tensor) -> None:
        if _is_raw(tensors):
            out.copy_(tensors["values"].view(out.shape))
            return
        for rows, cols in tiles(out, GROUP):
            out[rows, cols] = merge(SharedExponents(**tensors), rows, cols).view(torch.bfloat16)

    def encoder(self, weight: torch.Tensor) -> Job[Tensors]:
        from weightpress.kernels.codecs.lossless import encoder

        return encoder(weight, max_outliers(*weight.shape), lambda: _copied(weight))

    def decoder(self, tensors: Tensors, out: torch.Tensor) -> Job[torch.Tensor]:
        from weightpress.kernels.codecs.lossless import decoder

        return decoder(tensors, out)

    def to_quantized(self, tensors: Tensors, weight: Spec, use_kernels: bool) -> QuantizedWeight:
        (N, K), device = weight.shape, tensors["values"].device
        if _is_raw(tensors):
            qdata = (stored_qdata(tensors["values"].view(N, K), 8, 2 * K),)
            return QuantizedWeight("plain", "bfloat16", N, K, device, qdata)
        stored = SharedExponents(**tensors)
        qdata = (QData(lambda rows: merge(stored, rows, slice(0, K)).view(torch.uint8)),)
        return QuantizedWeight("lossless", "bfloat16", N, K, device, qdata, shared_exponents=stored)

    def from_quantized(self, weight: QuantizedWeight) -> tuple[Format, Tensors]:
        self._require_unscaled(weight)
        encoded = split(weight.pieces(), weight.N, weight.K, weight.device)
        return self, encoded._asdict() if encoded else _raw(weight.whole())
