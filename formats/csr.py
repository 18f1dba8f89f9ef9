"""`csr`: the Sputnik arrays of xformers, for a matrix [N, K] of any dtype.

values          the weight's dtype [nonzeros]  in row-major order, bits unchanged
row_indices     int32 [N]                      the rows, longest first, ties by lower index
row_offsets     int32 [N + 1]                  0, then the running count of nonzeros
column_indices  int32 [nonzeros]               ascending within a row

`row_indices` is a schedule for a matmul. It does not reorder the data, and decoding ignores it.
"""

import dataclasses
from collections.abc import Iterator

import torch

from weightpress.autotune.space import Job
from weightpress.bits import as_integers, magnitude_bits, nonzero, tiles
from weightpress.errors import InputError
from weightpress.formats.base import Format
from weightpress.formats.common.sparse_rows import UnstructuredFormat
from weightpress.formats.common.validation import require_specs
from weightpress.quant.weight import QuantizedWeight
from weightpress.specs import Spec, Tensors, require_range

_INT32_MAX = 2**31 - 1


def longest_first(row_offsets: torch.Tensor) -> torch.Tensor:
    """The `row_indices` that go with these offsets."""
    return row_offsets.diff().argsort(descending=True, stable=True).int()


def rows_of(offsets: torch.Tensor, entries: slice) -> torch.Tensor:
    """The row, as int32, of each of these stored entries, given the `row_offsets`."""
    numbers = torch.arange(entries.start, entries.stop, dtype=offsets.dtype, device=offsets.device)
    return torch.searchsorted(offsets, numbers, right=True, out_int32=True) - 1


def _stretches(vector: torch.Tensor) -> Iterator[slice]:
    """Slices of bounded length that cover a vector."""
    return (stretch for _, stretch in tiles(vector[None]))


class Csr(UnstructuredFormat):
    name = "csr"
    example_sparsity = 0.9

    def check(self, weight: Spec) -> None:
        if len(weight.shape) != 2:
            raise InputError(f"{self.name} needs a 2-D weight, got {weight}")
        if max(weight.shape) > _INT32_MAX:
            raise InputError(
                f"{self.name} has int32 indices, so it needs at most {_INT32_MAX} rows and "
                f"columns, got {weight}"
            )

    def _check_count(self, nonzeros: int) -> None:
        if nonzeros > _INT32_MAX:
            raise InputError(
                f"{self.name} has int32 offsets, so it needs at most {_INT32_MAX} nonzeros, "
                f"got {nonzeros}; bitmask has no such limit"
            )

    def specs(self, weight: Spec, nonzeros: int | None = None) -> dict[str, Spec]:
        if nonzeros is None:
            nonzeros = min(weight.numel, _INT32_MAX)
        self._check_count(nonzeros)
        return {
            "values": Spec((nonzeros,), weight.dtype),
            "row_indices": Spec((weight.shape[0],), torch.int32),
            "row_offsets": Spec((weight.shape[0] + 1,), torch.int32),
            "column_indices": Spec((nonzeros,), torch.int32),
        }

    def measure(self, weight: torch.Tensor) -> dict[str, Spec]:
        nonzeros = sum(int(nonzero(weight[tile]).count_nonzero()) for tile in tiles(weight))
        return self.specs(Spec.of(weight), nonzeros)

    def validate(self, tensors: Tensors, weight: Spec) -> Tensors:
        stored = tensors["values"].numel() if "values" in tensors else 0
        columns = tensors.get("column_indices")
        if "values" in tensors and columns is not None and columns.numel() != stored:
            raise InputError(
                f"{self.name} needs as many column_indices as values, "
                f"got {columns.numel()} and {stored}"
            )
        require_specs(self, tensors, self.specs(weight, stored), weight)
        self._validate_offsets(tensors["row_offsets"], stored)
        self._validate_columns(tensors["column_indices"], tensors["row_offsets"], weight.shape[1])
        self._validate_schedule(tensors["row_indices"])
        return tensors

    def _validate_offsets(self, offsets: torch.Tensor, stored: int) -> None:
        first, last = int(offsets[0]), int(offsets[-1])
        if (first, last) != (0, stored):
            raise InputError(
                f"{self.name}: row_offsets must run from 0 to the number of values, {stored}, "
                f"got {first} to {last}"
            )
        if (falls := offsets[1:] < offsets[:-1]).any():
            row = int(falls.byte().argmax())
            raise InputError(
                f"{self.name}: row_offsets must not decrease, "
                f"got {offsets[row : row + 2].tolist()} for row {row}"
            )

    def _validate_columns(self, columns: torch.Tensor, offsets: torch.Tensor, K: int) -> None:
        require_range(f"{self}: column_indices", columns, range(K))
        for stretch in _stretches(columns):
            entries = slice(max(stretch.start - 1, 0), stretch.stop)
            row, column = rows_of(offsets, entries), columns[entries]
            if (wrong := (row[1:] == row[:-1]) & (column[1:] <= column[:-1])).any():
                i = int(wrong.byte().argmax())
                raise InputError(
                    f"{self.name}: column_indices must ascend strictly within a row, "
                    f"got {column[i : i + 2].tolist()} in row {int(row[i])}"
                )

    def _validate_schedule(self, order: torch.Tensor) -> None:
        require_range(f"{self}: row_indices", order, range(len(order)))
        listed = torch.zeros_like(order, dtype=torch.uint8)
        for stretch in _stretches(order):
            listed[order[stretch]] = 1
        if not listed.all():
            raise InputError(
                f"{self.name}: row_indices must be a permutation of the rows, "
                f"but row {int(listed.argmin())} is missing"
            )

    def encode(self, weight: torch.Tensor) -> Tensors:
        counts = weight.new_zeros(len(weight) + 1, dtype=torch.int64)
        for rows, cols in tiles(weight):
            counts[1:][rows] += nonzero(weight[rows, cols]).count_nonzero(1)
        nonzeros = int(counts.sum())
        self._check_count(nonzeros)

        values, start = weight.new_empty(nonzeros), 0
        columns = weight.new_empty(nonzeros, dtype=torch.int32)
        for rows, cols in tiles(weight):
            row, column = nonzero(weight[rows, cols]).nonzero(as_tuple=True)
            stop = start + len(row)
            as_integers(values)[start:stop] = as_integers(weight[rows, cols])[row, column]
            columns[start:stop] = column + cols.start
            start = stop
        return _arrays(values, counts.cumsum(0).int(), columns)

    def decode(self, tensors: Tensors, out: torch.Tensor) -> None:
        columns, dense = tensors["column_indices"], as_integers(out).zero_()
        for entries in _stretches(columns):
            values = as_integers(tensors["values"][entries].to(out.dtype))
            dense[rows_of(tensors["row_offsets"], entries), columns[entries]] = values

    def encoder(self, weight: torch.Tensor) -> Job[Tensors]:
        from weightpress.kernels.codecs import csr

        job = csr.encoder(weight, magnitude_bits(weight.dtype), self._check_count)
        return dataclasses.replace(job, run=lambda config: _arrays(**job.run(config)))

    def decoder(self, tensors: Tensors, out: torch.Tensor) -> Job[torch.Tensor]:
        from weightpress.kernels.codecs import csr

        return csr.decoder({**tensors, "values": tensors["values"].to(out.dtype)}, out)

    def _stored_rows(self, tensors: Tensors, rows: slice) -> Tensors:
        offsets = tensors["row_offsets"][rows.start : rows.stop + 1]
        entries = slice(int(offsets[0]), int(offsets[-1]))
        cut = {name: tensors[name][entries].clone() for name in ("values", "column_indices")}
        return {**cut, "row_offsets": offsets - entries.start}

    def from_quantized(self, weight: QuantizedWeight) -> tuple[Format, Tensors]:
        slabs = self._encode_slabs(weight)
        values = torch.cat([slab["values"] for slab in slabs])
        columns = torch.cat([slab["column_indices"] for slab in slabs])
        self._check_count(len(values))
        counts = torch.cat([columns.new_zeros(1), *(slab["row_offsets"].diff() for slab in slabs)])
        return self, _arrays(values, counts.cumsum(0).int(), columns)


def _arrays(
    values: torch.Tensor, row_offsets: torch.Tensor, column_indices: torch.Tensor
) -> Tensors:
    return {
        "values": values,
        "row_indices": longest_first(row_offsets),
        "row_offsets": row_offsets,
        "column_indices": column_indices,
    }
