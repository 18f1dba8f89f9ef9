"""`sparse24+int4`: the symmetric int4 codes of a 2:4 weight, in groups of 128.

compressed    uint8 [N, K / 4]        two kept codes in two's complement, low nibble first
bitmask       uint8 [N, ceil(K / 8)]  as in `sparse24`
weight_scale  [N, ceil(K / 128)]      as in `int4`

The mask marks the nonzero weights in each 2:4 group. If there are under two, it also marks the
group's column 1, and then its column 2.
"""

from dataclasses import replace

import torch

from weightpress.autotune.space import Job
from weightpress.bits import cdiv, nonzero, pack, tiles, unpack
from weightpress.errors import InputError, NotSparseError
from weightpress.formats.base import Format
from weightpress.formats.common.packer import Packer
from weightpress.formats.common.quantized import QuantizedFormat
from weightpress.formats.int_packed import Int4
from weightpress.formats.sparse24 import Sparse24, require_two_of_four
from weightpress.quant.elements import INT
from weightpress.quant.scheme import Scheme
from weightpress.quant.weight import QuantizedWeight, stored_qdata
from weightpress.specs import Spec, Tensors

_DENSE, _STORAGE = Int4(group_size=128), Sparse24()


class Sparse24Int4Packer(Packer):
    def specs(self) -> dict[str, Spec]:
        N, K = self.weight.shape
        return {
            "compressed": Spec((N, K // 4), torch.uint8),
            "bitmask": Spec((N, cdiv(K, 8)), torch.uint8),
            "weight_scale": Spec(self.table_shape, self.weight.dtype),
        }

    def write_codes(self, tensors: Tensors, rows: slice, cols: slice, codes: torch.Tensor) -> None:
        self.write_kept(tensors, rows, cols, codes, codes != 0)

    def write_kept(
        self, tensors: Tensors, rows: slice, cols: slice, codes: torch.Tensor, keep: torch.Tensor
    ) -> None:
        """Store the codes that `keep` marks, at most two of each four. Overwrites `keep`."""
        mask = keep.reshape(len(codes), -1, 4)
        for column in (1, 2):
            mask[:, :, column] |= mask.sum(2, dtype=torch.uint8) < 2
        mask = mask.flatten(1)
        kept = INT[4].to_fields(codes.masked_select(mask))
        if len(kept) != codes.numel() // 2:
            raise NotSparseError("sparse24+int4 needs two zeros in every four codes, got fewer")
        pairs, marks = pack(kept.view(len(codes), -1), 4), pack(mask.view(torch.uint8), 1)
        tensors["compressed"][rows, cols.start // 4 : cols.stop // 4] = pairs
        tensors["bitmask"][rows, cols.start // 8 : cdiv(cols.stop, 8)] = marks

    def read_codes(self, tensors: Tensors, rows: slice, cols: slice) -> torch.Tensor:
        mask = unpack(tensors["bitmask"][rows], 1, cols).bool()
        kept = unpack(tensors["compressed"][rows], 4, slice(cols.start // 2, cols.stop // 2))
        return INT[4].from_fields(kept.new_zeros(mask.shape).masked_scatter_(mask, kept))


class Sparse24Int4(QuantizedFormat):
    name = "sparse24+int4"
    sparse = True
    storage = _STORAGE

    @property
    def scheme(self) -> Scheme:
        return _DENSE.scheme

    def packer(self, weight: Spec) -> Sparse24Int4Packer:
        return Sparse24Int4Packer(self.scheme, weight)

    def check(self, weight: Spec) -> None:
        super().check(weight)
        if weight.shape[1] % 4:
            raise InputError(f"{self.name} needs a weight [N, K] with K % 4 == 0, got {weight}")

    def fit(self, weight: Spec) -> Spec:
        return _STORAGE.fit(weight)

    def example(self, weight: Spec, generator: torch.Generator) -> torch.Tensor:
        return _STORAGE.example(weight, generator)

    def measure(self, weight: torch.Tensor) -> dict[str, Spec]:
        _STORAGE.require_sparse(weight)
        return super().measure(weight)

    def validate(self, tensors: Tensors, weight: Spec) -> Tensors:
        super().validate(tensors, weight)
        require_two_of_four(self.name, tensors["bitmask"], weight.shape[1])
        return tensors

    def encode(self, weight: torch.Tensor) -> Tensors:
        """The mask follows the weights, so it also keeps a nonzero whose code is 0."""
        _STORAGE.require_sparse(weight)
        scheme, packer = self.scheme, self.packer(Spec.of(weight))
        qparams = scheme.choose_qparams(weight)
        tensors = packer.pack(qparams, [])
        for rows, cols in tiles(weight):
            codes = scheme.quantize(weight[rows, cols], qparams, rows.start, cols.start)
            packer.write_kept(tensors, rows, cols, codes, nonzero(weight[rows, cols]))
        return tensors

    def encoder(self, weight: torch.Tensor) -> Job[Tensors]:
        from weightpress.kernels.codecs.sparse24_int4 import encoder

        refuse = _STORAGE.require_sparse
        return encoder(weight, lambda: self._allocate(weight), lambda: refuse(weight))

    def decoder(self, tensors: Tensors, out: torch.Tensor) -> Job[torch.Tensor]:
        from weightpress.kernels.codecs.sparse24_int4 import decoder

        return decoder(tensors, out)

    def to_quantized(self, tensors: Tensors, weight: Spec, use_kernels: bool) -> QuantizedWeight:
        K, unpacked = weight.shape[1], super().to_quantized(tensors, weight, use_kernels)
        kept = stored_qdata(tensors["compressed"], 4, K // 2)
        mask = stored_qdata(tensors["bitmask"], 1, K)
        return replace(unpacked, storage="2:4", qdata=(kept, mask))

    def from_quantized(self, weight: QuantizedWeight) -> tuple[Format, Tensors]:
        self.check(weight.spec)
        self.check_quantized(weight)
        if (qparams := self._qparams(weight)) is None:
            return _DENSE.from_quantized(weight)
        packer = self.packer(weight.spec)
        tensors = packer.pack(qparams, [])
        for rows, cols, codes in weight.pieces():
            keep = weight.qdata[1].read(rows).bool() if weight.storage == "2:4" else codes != 0
            packer.write_kept(tensors, rows, cols, codes, keep)
        return self, tensors
