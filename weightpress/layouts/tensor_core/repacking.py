"""Repacks a `QuantizedWeight` into the compute layout, and reads one back from the layout."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from weightpress.bits import INTEGERS, cdiv
from weightpress.kernels.gemm.layout import BYTE_SCALES, ComputeLayout
from weightpress.layouts.tensor_core import bitmask, block_scales, lossless
from weightpress.layouts.tensor_core.bit_planes import BitPlanes
from weightpress.layouts.tensor_core.interleave import Interleave, interleaves, table
from weightpress.layouts.tensor_core.scales import (
    groups_of_slots,
    pack_nibbles,
    pack_params,
    plan_columns,
    unpack_nibbles,
    unpack_params,
)
from weightpress.quant import shared_exponents
from weightpress.quant.elements import E2M1
from weightpress.quant.weight import QData, QuantizedWeight, stored_qdata

LayoutTensors = dict[str, torch.Tensor]


def to_compute_layout(
    quantized: QuantizedWeight, use_kernels: bool
) -> tuple[ComputeLayout, LayoutTensors]:
    """The layout and its tensors. `use_kernels` selects Triton, which gives the same bytes."""
    N, K, bits = quantized.N, quantized.K, quantized.bits
    if quantized.storage == "lossless" and quantized.shared_exponents is None:
        found = shared_exponents.split(quantized.pieces(), N, K, quantized.device)
        storage = "lossless" if found else "plain"  # 12 bits save nothing with many outliers
        quantized = replace(quantized, storage=storage, shared_exponents=found)
    tables = quantized.tables
    param_bits = sum(8 * table.element_size() for table in tables.values())
    in_blocks = "offsets" in tables or "scale_factors" in tables
    paired = bool(quantized.byte_scales) or in_blocks
    columns = plan_columns(quantized.column_groups, bits, param_bits, paired)
    scale = "" if quantized.scales is None else str(quantized.scales.dtype).removeprefix("torch.")
    layout = ComputeLayout(
        quantized.storage,
        quantized.element,
        columns.group_size,
        quantized.byte_scales or scale,
        quantized.zeros is not None,
        columns.perm is not None,
        N,
        K,
        quantized.stored,
        columns.k_tiles,
        _has_fast_scales(quantized),
        quantized.narrow_bits,
        has_offsets="offsets" in tables,
        factor_bits=block_scales.factor_bits(tables, bits),
    )
    parts, tables = {}, {name: table[:, columns.slots] for name, table in tables.items()}
    if in_blocks:
        layout, parts["scales"] = block_scales.pack(layout, tables)
    for name, params in () if in_blocks else tables.items():
        if paired:  # two byte scales make one 16-bit param
            params = params[:, ::2].short() | params[:, 1::2].short() << 8
        pack = pack_nibbles if name == "zeros" and layout.zero_bits == 4 else pack_params
        parts[name] = pack(params, columns.group_size << paired)
    if quantized.global_scale is not None:
        parts["global_scale"] = pack_params(quantized.global_scale, 0)
    if quantized.kept is not None:
        dropped = quantized.kept.new_ones(N).index_fill_(0, quantized.kept, 0)
        parts["row_map"] = dropped.argsort(stable=True).int()
    if columns.perm is not None:
        parts["perm"] = columns.perm.to(quantized.device)

    perm = parts.get("perm")
    if layout.storage == "bitmask":
        parts |= _compact(quantized, layout, perm, use_kernels)
    else:
        matrices, orders = quantized.qdata, _orders(layout)
        if shared := quantized.shared_exponents:
            matrices = (stored_qdata(shared.low, 8, K), stored_qdata(shared.high, 4, K))
            orders = lossless.INTERLEAVES
            parts["starts"] = pack_params(shared.bases, shared_exponents.GROUP)
            parts["outliers"] = lossless.list_outliers(shared)
        for name, qdata, order in zip(("codes", "masks"), matrices, orders, strict=False):
            parts[name] = _interleave(quantized, layout, qdata, order, perm, use_kernels)
    return layout, {name: parts[name] for name in layout.names}


def _orders(layout: ComputeLayout) -> tuple[Interleave | BitPlanes, ...]:
    if layout.narrow_bits:
        return (BitPlanes(layout.narrow_bits),)
    return interleaves(layout.storage, layout.element_type)


def _has_fast_scales(quantized: QuantizedWeight) -> bool:
    scales, allowed = quantized.scales, BYTE_SCALES.get(quantized.byte_scales)
    if scales is None or allowed is None or quantized.element != E2M1.name:
        return False
    return not scales.numel() or all(int(bound) in allowed for bound in scales.aminmax())


def _column_unit(layout: ComputeLayout) -> int:
    """How many adjacent columns a permutation must keep together: a 2:4 group, or one."""
    return 4 if layout.storage == "2:4" else 1


def _read_permuted(
    qdata: QData, layout: ComputeLayout, perm: torch.Tensor | None, rows: slice
) -> torch.Tensor:
    """The fields of some rows, in the order of the stored columns. Padding is zeros."""
    fields = qdata.read(rows)
    if perm is None:
        return fields
    unit = _column_unit(layout)
    units = torch.nn.functional.pad(fields.reshape(len(fields), layout.K // unit, -1), (0, 0, 0, 1))
    return units[:, perm[::unit] // unit].flatten(1)


def _interleave(
    quantized: QuantizedWeight,
    layout: ComputeLayout,
    qdata: QData,
    interleave: Interleave | BitPlanes,
    perm: torch.Tensor | None,
    use_kernels: bool,
) -> torch.Tensor:
    shape = (cdiv(layout.stored, 16), layout.k_tiles, interleave.words)
    words = torch.empty(shape, dtype=torch.int32, device=quantized.device)
    if use_kernels and words.numel():
        from weightpress.kernels.gemm import repack

        assert qdata.source is not None
        assert perm is None or interleave.width == 128
        fields = (layout.stored, layout.K * interleave.width // 128)
        source = qdata.source()
        for low, plane in interleave.planes:
            part = words[:, :, 64 * low :][:, :, : plane.words]
            repack.interleave(source, fields, table(plane, quantized.device), perm, part, low)
    else:
        for rows in quantized.slabs():
            slab = interleave.pack(_read_permuted(qdata, layout, perm, rows), layout.k_tiles)
            words[rows.start // 16 : cdiv(rows.stop, 16)] = slab
    return words


def _compact(
    quantized: QuantizedWeight, layout: ComputeLayout, perm: torch.Tensor | None, use_kernels: bool
) -> LayoutTensors:
    dtype, compact = INTEGERS[layout.element_type.dtype.itemsize], bitmask.compact
    if use_kernels:
        from weightpress.kernels.gemm import repack

        compact = repack.compact
    empty = partial(torch.empty, dtype=torch.int32, device=quantized.device)
    no_rows: tuple[torch.Tensor, ...] = (empty(0, dtype.itemsize), empty(0, 32), empty(0).long())
    slabs = [no_rows]
    for rows in quantized.slabs():
        fields = _read_permuted(quantized.qdata[0], layout, perm, rows)
        dense = fields.reshape(-1).view(dtype).view(len(fields), -1)
        slabs.append(compact(dense, layout.k_tiles))
    return bitmask.join(slabs)


def to_quantized(
    layout: ComputeLayout, parts: LayoutTensors, groups: torch.Tensor | None = None
) -> QuantizedWeight:
    """Read a layout back. Its codes are unpacked only when they are asked for.

    `groups_of_slots` explains `groups`.
    """
    device, unit = parts["codes"].device, _column_unit(layout)
    orders = _orders(layout)
    # Where each column is stored. Padding sorts last.
    inverse_perm = parts["perm"].argsort(stable=True)[: layout.K] if layout.permuted else None

    def read(matrix: int, rows: slice) -> torch.Tensor:
        row_blocks = slice(rows.start // 16, cdiv(rows.stop, 16))
        if layout.storage == "bitmask":
            dtype = INTEGERS[layout.element_type.dtype.itemsize]
            fields = bitmask.expand(parts, row_blocks, layout.k_tiles, dtype).view(torch.uint8)
        elif layout.storage == "lossless":
            fields = lossless.expand(parts, row_blocks, layout.k_tiles).view(torch.uint8)
        else:
            fields = orders[matrix].unpack(parts[("codes", "masks")[matrix]][row_blocks])
        fields = fields[rows.start % 16 :][: rows.stop - rows.start]
        if inverse_perm is None:
            return fields[:, : layout.K * orders[matrix].width // 128]
        units = fields.view(len(fields), 128 * layout.k_tiles // unit, -1)
        return units[:, inverse_perm[::unit] // unit].flatten(1)

    chosen: torch.Tensor | slice = slice(None)  # a slot for each group
    if layout.group_size and layout.K:
        slots = torch.arange(layout.K, device="cpu") if inverse_perm is None else inverse_perm.cpu()
        groups, chosen = groups_of_slots(slots // layout.group_size, groups)
    else:
        groups = None

    tables: dict[str, Any] = {
        name: table[:, chosen] if table.shape[1] else table.new_zeros(layout.stored, 1)
        for name, table in _read_tables(layout, parts).items()
    }
    if "global_scale" in parts:
        tables["global_scale"] = unpack_params(parts["global_scale"], torch.float32, layout.stored)
    return QuantizedWeight(
        layout.storage,
        layout.element,
        layout.N,
        layout.K,
        device,
        tuple(QData(partial(read, matrix)) for matrix in range(len(orders))),
        groups=groups,
        kept=parts["row_map"][: layout.stored].long() if "row_map" in parts else None,
        byte_scales=layout.byte_scales,
        narrow_bits=layout.narrow_bits,
        **tables,
    )


def _read_tables(layout: ComputeLayout, parts: LayoutTensors) -> LayoutTensors:
    """The tables of a `QuantizedWeight`, with a column for each slot."""
    rows, tables = layout.stored, {}
    if layout.block_size:
        return block_scales.unpack(layout, parts["scales"])
    if layout.byte_scales:
        both = unpack_params(parts["scales"], torch.int16, rows)
        tables["scales"] = torch.stack([both, both >> 8], 2).flatten(1).to(torch.uint8)
    elif layout.scale_type:
        tables["scales"] = unpack_params(parts["scales"], getattr(torch, layout.scale_type), rows)
    if layout.has_zeros and layout.zero_bits == 4:
        tables["zeros"] = unpack_nibbles(parts["zeros"], rows)
    elif layout.has_zeros:
        tables["zeros"] = unpack_params(parts["zeros"], torch.int8, rows)
    return tables
