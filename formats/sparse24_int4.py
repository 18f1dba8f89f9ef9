"""`sparse24+int4`: the symmetric int4 codes of a 2:4 weight, in groups of 128.

compressed    uint8 [N, K / 4]        a four's two kept codes in two's complement, the first one low
bitmask       uint8 [N, ceil(K / 8)]  as in `sparse24`
weight_scale  T [N, ceil(K / 128)]    as in `int4`

The mask marks a four's nonzero weights. With under two, it also marks column 1, and then column 2.
"""

from dataclasses import dataclass

import torch

from weightpress.autotune.space import Job
from weightpress.bits import cdiv, nonzero, pack, tiles, unpack
from weightpress.errors import InputError
from weightpress.formats.base import Format, Spec, Tensors
from weightpress.formats.common.quantized import Quantized
from weightpress.formats.int_packed import Int4
from weightpress.formats.sparse24 import Sparse24, require_two_of_four
from weightpress.quant.weight import QuantizedWeight, regular_groups, stored_qdata

_GROUP = 128
_QUANTIZER, _STORAGE = Int4(group_size=_GROUP), Sparse24()


def _marks(tile: torch.Tensor) -> torch.Tensor:
    marks = nonzero(tile).reshape(len(tile), -1, 4)
    for column in (1, 2):
        marks[:, :, column] |= marks.sum(2, dtype=torch.uint8) < 2
    return marks.flatten(1)


@dataclass(frozen=True, kw_only=True)
class Sparse24Int4(Quantized):
    name = "sparse24+int4"
    sparse = True
    storage = _STORAGE

    def check(self, weight: Spec) -> None:
        super().check(weight)
        if weight.shape[1] % 4:
            raise InputError(f"{self.name} needs a weight [N, K] with K % 4 == 0, got {weight}")

    def fit(self, weight: Spec) -> Spec:
        return _STORAGE.fit(weight)

    def example(self, weight: Spec, generator: torch.Generator) -> torch.Tensor:
        return _STORAGE.example(weight, generator)

    def specs(self, weight: Spec) -> dict[str, Spec]:
        N, K = weight.shape
        return {
            "compressed": Spec((N, K // 4), torch.uint8),
            "bitmask": Spec((N, cdiv(K, 8)), torch.uint8),
            "weight_scale": Spec((N, cdiv(K, _GROUP)), weight.dtype),
        }

    def measure(self, weight: torch.Tensor) -> dict[str, Spec]:
        _STORAGE.require_sparse(weight)
        return super().measure(weight)

    def validate(self, tensors: Tensors, weight: Spec) -> Tensors:
        self._require_specs(tensors, self.specs(weight), weight)
        require_two_of_four(self.name, tensors["bitmask"], weight.shape[1])
        return tensors

    def encode(self, weight: torch.Tensor) -> Tensors:
        _STORAGE.require_sparse(weight)
        tensors = self._allocate(Spec.of(weight), weight.device)
        for rows, cols in tiles(weight, _GROUP):
            tile = weight[rows, cols]
            dense, marks = _QUANTIZER.encode(tile), _marks(tile)
            codes = unpack(dense["weight_packed"].view(torch.uint8), 4, slice(0, tile.shape[1])) ^ 8
            kept = codes.masked_select(marks).view(len(tile), -1)
            parts = (pack(kept, 4), pack(marks.view(torch.uint8), 1), dense["weight_scale"])
            for stored, part, share in zip(tensors.values(), parts, (4, 8, _GROUP), strict=True):
                stored[rows, cols.start // share : cdiv(cols.stop, share)] = part
        return tensors

    def decode(self, tensors: Tensors, out: torch.Tensor) -> None:
        for rows, cols in tiles(out, _GROUP):
            marks = unpack(tensors["bitmask"][rows], 1, cols).bool()
            kept = unpack(tensors["compressed"][rows], 4, slice(cols.start // 2, cols.stop // 2))
            codes = kept.new_zeros(marks.shape).masked_scatter_(marks, kept)
            scales = tensors["weight_scale"][rows, cols.start // _GROUP : cdiv(cols.stop, _GROUP)]
            dense = {"weight_packed": pack(codes ^ 8, 4), "weight_scale": scales}
            _QUANTIZER.decode(dense, out[rows, cols])

    def encoder(self, weight: torch.Tensor) -> Job[Tensors]:
        from weightpress.kernels.codecs import sparse24_int4

        return sparse24_int4.encoder(
            weight,
            lambda: self._allocate(Spec.of(weight), weight.device),
            lambda: _STORAGE.require_sparse(weight),
        )

    def decoder(self, tensors: Tensors, out: torch.Tensor) -> Job[torch.Tensor]:
        from weightpress.kernels.codecs import sparse24_int4

        return sparse24_int4.decoder(tensors, out)

    def to_quantized(self, tensors: Tensors, weight: Spec, kernels: bool) -> QuantizedWeight:
        (N, K), scales = weight.shape, tensors["weight_scale"]
        qdata = (
            stored_qdata(tensors["compressed"], 4, K // 2),
            stored_qdata(tensors["bitmask"], 1, K),
        )
        scales = scales if K else scales.new_ones(N, 1)
        groups = regular_groups(K, _GROUP)
        return QuantizedWeight("2:4", "int4", N, K, scales.device, qdata, scales, groups=groups)

    def from_quantized(self, contents: QuantizedWeight) -> tuple[Format, Tensors]:
        assert contents.scales is not None
        if (scales := contents.regular(contents.scales, _GROUP)) is None:
            return _QUANTIZER.from_quantized(contents)
        tensors = self._allocate(Spec((contents.N, contents.K), scales.dtype), contents.device)
        tensors["weight_scale"].copy_(scales)
        for rows in contents.slabs():
            tensors["compressed"][rows] = pack(contents.qdata[0].read(rows), 4)
            tensors["bitmask"][rows] = pack(contents.qdata[1].read(rows), 1)
        return self, tensors
