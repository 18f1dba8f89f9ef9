"""`bitmask`: compressed-tensors' `sparse-bitmask`, for any dtype and any rank from 1.

shape        int64 [rank]
compressed   the weight's dtype [nonzeros]  in row-major order, bits unchanged
bitmask      uint8 [..., ceil(K / 8)]       column k is bit k % 8 of byte k // 8
row_offsets  int64 [...]                    the rows' counts, summed along axis 0 only

From rank 3 on, `row_offsets` are therefore not offsets into `compressed`.
"""

import dataclasses
from collections.abc import Iterator

import torch

from weightpress import bits
from weightpress.autotune.space import Config, Job
from weightpress.errors import InputError
from weightpress.formats.base import Format
from weightpress.formats.common.sparse_rows import UnstructuredFormat
from weightpress.formats.common.validation import require_shape, require_specs
from weightpress.quant.weight import QuantizedWeight
from weightpress.specs import Spec, Tensors


def _tiles(tensor: torch.Tensor, first: int = 0) -> Iterator[tuple[torch.Tensor, slice, slice]]:
    """Bounded views that cover a tensor in order, each with its rows and columns in the mask."""
    K = tensor.shape[-1]
    try:
        matrix = tensor.view(tensor.shape[:-1].numel(), K)
    except RuntimeError:  # the leading axes do not merge
        for i, part in enumerate(tensor):
            yield from _tiles(part, first + i * part.shape[:-1].numel())
        return
    for rows, cols in bits.tiles(matrix):
        yield matrix[rows, cols], slice(first + rows.start, first + rows.stop), cols


def _row_offsets(counts: torch.Tensor) -> torch.Tensor:
    return counts.cumsum(0) - counts


class Bitmask(UnstructuredFormat):
    name = "bitmask"
    example_sparsity = 0.5

    def check(self, weight: Spec) -> None:
        if not weight.shape:
            raise InputError(f"{self.name} needs a tensor of rank 1 or more, got {weight}")

    def specs(self, weight: Spec, nonzeros: int | None = None) -> dict[str, Spec]:
        *leading, K = weight.shape
        return {
            "shape": Spec((len(weight.shape),), torch.int64),
            "compressed": Spec((weight.numel if nonzeros is None else nonzeros,), weight.dtype),
            "bitmask": Spec((*leading, bits.cdiv(K, 8)), torch.uint8),
            "row_offsets": Spec(tuple(leading), torch.int64),
        }

    def measure(self, weight: torch.Tensor) -> dict[str, Spec]:
        nonzeros = sum(int(bits.nonzero(tile).count_nonzero()) for tile, _, _ in _tiles(weight))
        return self.specs(Spec.of(weight), nonzeros)

    def validate(self, tensors: Tensors, weight: Spec) -> Tensors:
        stored = tensors["compressed"].numel() if "compressed" in tensors else 0
        require_specs(self, tensors, self.specs(weight, stored), weight)
        require_shape(self, tensors, "shape", weight)
        mask, offsets, K = tensors["bitmask"], tensors["row_offsets"], weight.shape[-1]
        if K % 8 and (mask[..., -1] >> K % 8).any():
            raise InputError(f"{self.name}: bitmask has bits set beyond the last column, {K - 1}")

        counts = offsets.new_zeros(offsets.numel())
        for tile, rows, _ in _tiles(mask):
            counts[rows] += bits.popcount(tile).sum(1)
        if (marked := int(counts.sum())) != stored:
            raise InputError(
                f"{self.name}: bitmask marks {marked} values, but compressed holds {stored}"
            )
        if not torch.equal(offsets, _row_offsets(counts.view_as(offsets))):
            raise InputError(f"{self.name}: row_offsets disagree with the bits set in bitmask")
        return tensors

    def encode(self, weight: torch.Tensor) -> Tensors:
        specs = self.specs(Spec.of(weight))
        counts = weight.new_zeros(specs["row_offsets"].numel, dtype=torch.int64)
        mask = weight.new_zeros((len(counts), bits.cdiv(weight.shape[-1], 8)), dtype=torch.uint8)
        for tile, rows, cols in _tiles(weight):
            kept = bits.nonzero(tile)
            mask[rows, cols.start // 8 : bits.cdiv(cols.stop, 8)] = bits.pack(
                kept.view(torch.uint8), 1
            )
            counts[rows] += kept.sum(1)

        values, start = weight.new_empty(int(counts.sum())), 0
        for tile, _, _ in _tiles(weight):
            kept = bits.as_integers(tile)[bits.nonzero(tile)]
            bits.as_integers(values)[start : start + len(kept)] = kept
            start += len(kept)
        return {
            "shape": torch.tensor(weight.shape, device=weight.device),
            "compressed": values,
            "bitmask": mask.view(specs["bitmask"].shape),
            "row_offsets": _row_offsets(counts.view(specs["row_offsets"].shape)),
        }

    def decode(self, tensors: Tensors, out: torch.Tensor) -> None:
        values, start = bits.as_integers(tensors["compressed"].to(out.dtype)), 0
        mask = tensors["bitmask"].view(-1, tensors["bitmask"].shape[-1])
        for tile, rows, cols in _tiles(out):
            kept = bits.unpack(mask[rows], 1, cols).bool()
            stop = start + int(kept.count_nonzero())
            bits.as_integers(tile).zero_()[kept] = values[start:stop]
            start = stop

    def encoder(self, weight: torch.Tensor) -> Job[Tensors]:
        from weightpress.kernels.codecs import bitmask

        job = bitmask.encoder(weight, bits.magnitude_bits(weight.dtype))

        def run(config: Config) -> Tensors:
            # The kernel's offsets run through all rows, but from rank 3 the format's do not.
            tensors = job.run(config)
            starts = tensors["row_offsets"]
            counts = starts.flatten().diff(append=starts.new_full((1,), len(tensors["compressed"])))
            return {**tensors, "row_offsets": _row_offsets(counts.view_as(starts))}

        return job if weight.ndim <= 2 else dataclasses.replace(job, run=run)

    def decoder(self, tensors: Tensors, out: torch.Tensor) -> Job[torch.Tensor]:
        from weightpress.kernels.codecs import bitmask

        return bitmask.decoder({**tensors, "compressed": tensors["compressed"].to(out.dtype)}, out)

    def _stored_rows(self, tensors: Tensors, rows: slice) -> Tensors:
        values, offsets = tensors["compressed"], tensors["row_offsets"]
        start = int(offsets[rows.start])
        stop = int(offsets[rows.stop]) if rows.stop < len(offsets) else len(values)
        return {
            "compressed": values[start:stop].clone(),  # the kernels need aligned memory
            "bitmask": tensors["bitmask"][rows],
            "row_offsets": offsets[rows] - start,
        }

    def from_quantized(self, weight: QuantizedWeight) -> tuple[Format, Tensors]:
        slabs, total = self._encode_slabs(weight), 0
        for slab in slabs:
            slab["row_offsets"] += total
            total += len(slab["compressed"])
        tensors = {name: torch.cat([slab[name] for slab in slabs]) for name in slabs[0]}
        shape = torch.tensor([weight.N, weight.K], device=weight.device)
        return self, {**tensors, "shape": shape}
