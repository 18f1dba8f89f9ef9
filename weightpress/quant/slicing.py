"""Cutting and joining quantized weights. Every code keeps its value and its scale."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import accumulate, pairwise
from typing import Any

import torch

from weightpress.bits import same_bits
from weightpress.errors import InputError
from weightpress.quant.weight import QData, QuantizedWeight

_Reader = Callable[[int, slice], torch.Tensor]  # (index, rows) -> those rows of `qdata[index]`


def _with_qdata(weight: QuantizedWeight, read: _Reader) -> QuantizedWeight:
    qdata = tuple(QData(partial(read, index)) for index in range(len(weight.qdata)))
    return replace(weight, qdata=qdata, shared_exponents=None)


def _with_tables(
    weight: QuantizedWeight, make: Callable[[str], torch.Tensor], groups: torch.Tensor | None
) -> QuantizedWeight:
    """`make` gives the new table of each name."""
    tables: dict[str, Any] = {name: make(name) for name in weight.tables}
    return replace(weight, **tables, groups=groups if groups is not None and groups.any() else None)


def cut_rows(whole: QuantizedWeight, start: int, stop: int) -> QuantizedWeight:
    first, last, kept = start, stop, whole.kept
    if kept is not None:
        first, last = int((kept < start).sum()), int((kept < stop).sum())
        kept = kept[first:last] - start

    def read(index: int, rows: slice) -> torch.Tensor:
        return whole.qdata[index].read(slice(first + rows.start, first + rows.stop))

    global_scale = None if whole.global_scale is None else whole.global_scale[first:last]
    part = _with_qdata(replace(whole, N=stop - start, kept=kept, global_scale=global_scale), read)
    return _with_tables(part, lambda name: getattr(whole, name)[first:last], whole.groups)


def cut_columns(whole: QuantizedWeight, start: int, stop: int) -> QuantizedWeight:
    if whole.storage == "2:4" and (start % 4 or stop % 4):
        raise InputError(f"a 2:4 weight can only be cut at multiples of 4, got {start} to {stop}")

    def read(index: int, rows: slice) -> torch.Tensor:
        fields = whole.qdata[index].read(rows)
        return fields[:, whole.fields(index, start) : whole.fields(index, stop)].clone()

    used, groups = torch.unique(whole.column_groups[start:stop], return_inverse=True)
    used = used if len(used) else used.new_zeros(1)
    part = _with_qdata(replace(whole, K=stop - start), read)
    return _with_tables(part, lambda name: getattr(whole, name)[:, used], groups)


def _kept(part: QuantizedWeight) -> torch.Tensor:
    return torch.arange(part.N, device=part.device) if part.kept is None else part.kept


def _widest(parts: Sequence[QuantizedWeight]) -> QuantizedWeight:
    """The first part, with room for the codes of all."""
    return replace(parts[0], narrow_bits=max(parts, key=lambda part: part.bits).narrow_bits)


def join_rows(parts: Sequence[QuantizedWeight]) -> QuantizedWeight:
    firsts = [0, *accumulate(part.stored for part in parts)]
    tops = [0, *accumulate(part.N for part in parts)]

    def read(index: int, rows: slice) -> torch.Tensor:
        pieces = []
        for part, first in zip(parts, firsts, strict=False):
            start, stop = max(rows.start - first, 0), min(rows.stop - first, part.stored)
            if start < stop:
                pieces.append(part.qdata[index].read(slice(start, stop)))
        return torch.cat(pieces)

    # Columns stay in one group only if they share a group in every part.
    used = groups = torch.zeros(len(parts), 1, dtype=torch.int64, device="cpu")
    if parts[0].K:
        ids = torch.stack([part.column_groups for part in parts])
        used, groups = torch.unique(ids, return_inverse=True, dim=1)

    def make(name: str) -> torch.Tensor:
        return torch.cat([getattr(p, name)[:, ids] for p, ids in zip(parts, used, strict=True)])

    kept = None
    if any(part.kept is not None for part in parts):
        kept = torch.cat([_kept(part) + top for part, top in zip(parts, tops, strict=False)])
    global_scales = [part.global_scale for part in parts if part.global_scale is not None]
    global_scale = torch.cat(global_scales) if global_scales else None
    whole = replace(_widest(parts), N=tops[-1], kept=kept, global_scale=global_scale)
    return _with_tables(_with_qdata(whole, read), make, groups)


def join_columns(parts: Sequence[QuantizedWeight]) -> QuantizedWeight:
    if not all(torch.equal(_kept(part), _kept(parts[0])) for part in parts):
        raise InputError("rowwise weights can only be joined along K if they keep the same rows")
    parts = [part for part in parts if part.K] or parts[:1]
    global_scale = [part.global_scale for part in parts if part.global_scale is not None]
    if not all(same_bits(other, global_scale[0]) for other in global_scale):
        raise InputError(
            "nvfp4 weights can only be joined along K if their global scales are equal"
        )

    def read(index: int, rows: slice) -> torch.Tensor:
        return torch.cat([part.qdata[index].read(rows) for part in parts], 1)

    whole = _with_qdata(replace(_widest(parts), K=sum(part.K for part in parts)), read)
    if whole.scales is None:
        return whole
    dtype = reduce(torch.promote_types, (p.scales.dtype for p in parts if p.scales is not None))
    parts = [p if p.scales is None else replace(p, scales=p.scales.to(dtype)) for p in parts]
    names = list(whole.tables)
    tables = {name: [getattr(parts[0], name)] for name in names}
    groups, count = [parts[0].column_groups], whole.scales.shape[1]
    for before, part in pairwise(parts):
        ends = ((getattr(before, name)[:, -1], getattr(part, name)[:, 0]) for name in names)
        shared = int(all(same_bits(*pair) for pair in ends))  # 1 to mend a group that a cut split
        for name in names:
            tables[name].append(getattr(part, name)[:, shared:])
        groups.append(part.column_groups + count - shared)
        count += tables["scales"][-1].shape[1]
    return _with_tables(whole, lambda name: torch.cat(tables[name], 1), torch.cat(groups))
