"""From a weight's contents to its compute layout, and back."""

from dataclasses import replace
from functools import partial

import torch

from weightpress.bits import INTEGERS, cdiv
from weightpress.layouts.tensor_core import bitmask, lossless
from weightpress.layouts.tensor_core.interleave import Interleave, table
from weightpress.layouts.tensor_core.layout import BYTE_SCALES, ELEMENTS, ComputeLayout, bits_of
from weightpress.layouts.tensor_core.scales import pack_table, plan_columns, unpack_table
from weightpress.quant.weight import QData, QuantizedWeight, stored_qdata

LayoutTensors = dict[str, torch.Tensor]


def to_compute_layout(
    contents: QuantizedWeight, kernels: bool
) -> tuple[ComputeLayout, LayoutTensors]:
    """The layout and its tensors. Both backends give the same bytes."""
    if contents.storage == "lossless" and contents.shared_exponents is None:
        found = lossless.split(contents.pieces(), contents.N, contents.K, contents.device)
        contents = replace(
            contents, storage="lossless" if found else "plain", shared_exponents=found
        )
    tables = {"scales": contents.scales, "zeros": contents.zeros}
    table_bits = sum(8 * t.element_size() for t in tables.values() if t is not None)
    paired = bool(contents.byte_scales)
    columns = plan_columns(contents.column_groups, bits_of(contents.element), table_bits, paired)
    scale = "" if contents.scales is None else str(contents.scales.dtype).removeprefix("torch.")
    layout = ComputeLayout(
        contents.storage,
        contents.element,
        columns.group,
        contents.byte_scales or scale,
        contents.zeros is not None,
        columns.order is not None,
        contents.N,
        contents.K,
        contents.stored,
        columns.steps,
        _usual(contents),
    )
    parts = {}
    for name, entries in tables.items():
        if entries is not None:
            entries = entries[:, columns.slots]
            if paired:
                entries = entries[:, ::2].short() | entries[:, 1::2].short() << 8
            parts[name] = pack_table(entries, columns.group << paired)
    if contents.global_scale is not None:
        parts["global_scale"] = pack_table(contents.global_scale, 0)
    if contents.kept is not None:
        dropped = contents.kept.new_ones(contents.N).index_fill_(0, contents.kept, 0)
        parts["places"] = dropped.argsort(stable=True).int()
    order = None
    if columns.order is not None:
        order = parts["perm"] = columns.order.to(contents.device)

    if layout.storage == "bitmask":
        parts |= _compact(contents, layout, order, kernels)
    else:
        qdata, interleaves = contents.qdata, layout.interleaves
        if narrow := contents.shared_exponents:
            qdata = (stored_qdata(narrow.low, 8, layout.K), stored_qdata(narrow.high, 4, layout.K))
            interleaves, parts["starts"] = lossless.WEAVES, pack_table(narrow.bases, lossless.GROUP)
            parts["outliers"] = lossless.list_outliers(narrow)
        for name, sheet, weave in zip(("codes", "masks"), qdata, interleaves, strict=False):
            parts[name] = _weave(contents, layout, sheet, weave, order, kernels)
    return layout, {name: parts[name] for name in layout.names}


def _usual(contents: QuantizedWeight) -> bool:
    scales, fast_scales = contents.scales, BYTE_SCALES.get(contents.byte_scales)
    if scales is None or fast_scales is None or contents.element != "e2m1":
        return False
    return not scales.numel() or all(int(bound) in fast_scales for bound in scales.aminmax())


def _unit(layout: ComputeLayout) -> int:
    """The columns that can only move together."""
    return 4 if layout.storage == "2:4" else 1


def _read(
    sheet: QData, layout: ComputeLayout, order: torch.Tensor | None, rows: slice
) -> torch.Tensor:
    fields = sheet.read(rows)
    if order is None:
        return fields
    unit = _unit(layout)
    units = torch.nn.functional.pad(fields.reshape(len(fields), layout.K // unit, -1), (0, 0, 0, 1))
    return units[:, order[::unit] // unit].flatten(1)


def _weave(
    contents: QuantizedWeight,
    layout: ComputeLayout,
    sheet: QData,
    weave: Interleave,
    order: torch.Tensor | None,
    kernels: bool,
) -> torch.Tensor:
    shape = (cdiv(layout.stored, 16), layout.steps, weave.words)
    words = torch.empty(shape, dtype=torch.int32, device=contents.device)
    if kernels and words.numel():
        from weightpress.kernels.gemm import repack

        assert sheet.source is not None
        assert order is None or weave.width == 128
        fields = (layout.stored, layout.K * weave.width // 128)
        repack.weave(sheet.source(), fields, table(weave, contents.device), order, words)
    else:
        for rows in contents.slabs():
            slab = weave.pack(_read(sheet, layout, order, rows), layout.steps)
            words[rows.start // 16 : cdiv(rows.stop, 16)] = slab
    return words


def _compact(
    contents: QuantizedWeight, layout: ComputeLayout, order: torch.Tensor | None, kernels: bool
) -> LayoutTensors:
    dtype, shrink = INTEGERS[ELEMENTS[layout.element].itemsize], bitmask.compact
    if kernels:
        from weightpress.kernels.gemm import repack

        shrink = repack.compact
    none = partial(torch.empty, dtype=torch.int32, device=contents.device)
    slabs: list[tuple[torch.Tensor, ...]] = [(none(0, dtype.itemsize), none(0, 32), none(0).long())]
    for rows in contents.slabs():
        fields = _read(contents.qdata[0], layout, order, rows)
        dense = fields.reshape(-1).view(dtype).view(len(fields), -1)
        slabs.append(shrink(dense, layout.steps))
    return bitmask.join(slabs)


def to_quantized(
    layout: ComputeLayout, parts: LayoutTensors, groups: torch.Tensor | None = None
) -> QuantizedWeight:
    """What a layout holds. Without the `groups` that it was made from, each slot is one."""
    device, unit = parts["codes"].device, _unit(layout)
    # Where each column is stored. Padding sorts last.
    homes = parts["perm"].argsort(stable=True)[: layout.K] if layout.permuted else None

    def read(sheet: int, rows: slice) -> torch.Tensor:
        fragments, weave = slice(rows.start // 16, cdiv(rows.stop, 16)), layout.interleaves[sheet]
        if layout.storage == "bitmask":
            dtype = INTEGERS[ELEMENTS[layout.element].itemsize]
            fields = bitmask.expand(parts, fragments, layout.steps, dtype).view(torch.uint8)
        elif layout.storage == "lossless":
            fields = lossless.expand(parts, fragments, layout.steps).view(torch.uint8)
        else:
            fields = weave.unpack(parts[("codes", "masks")[sheet]][fragments])
        fields = fields[rows.start % 16 :][: rows.stop - rows.start]
        if homes is None:
            return fields[:, : layout.K * weave.width // 128]
        units = fields.view(len(fields), 128 * layout.steps // unit, -1)
        return units[:, homes[::unit] // unit].flatten(1)

    chosen: torch.Tensor | slice = slice(None)
    if layout.group and layout.K:
        slots = torch.arange(layout.K, device="cpu") if homes is None else homes.cpu()
        slots = slots // layout.group
        if groups is None:
            groups, chosen = slots, slice(0, int(slots.max()) + 1)  # the rest are padding
        else:
            chosen = slots.new_zeros(int(groups.max()) + 1).scatter_(0, groups, slots)
    else:
        groups = None

    kind = layout.scale if layout.scale in BYTE_SCALES else ""

    def entries(name: str, dtype: torch.dtype) -> torch.Tensor:
        if not kind:
            return unpack_table(parts[name], dtype, layout.stored)[:, chosen]
        both = unpack_table(parts[name], torch.int16, layout.stored)
        if not layout.K:
            return both.new_zeros((layout.stored, 1), dtype=torch.uint8)
        return torch.stack([both, both >> 8], 2).flatten(1).to(torch.uint8)[:, chosen]

    return QuantizedWeight(
        layout.storage,
        layout.element,
        layout.N,
        layout.K,
        device,
        tuple(QData(partial(read, sheet)) for sheet in range(len(layout.interleaves))),
        entries("scales", ELEMENTS.get(layout.scale, torch.uint8)) if layout.scale else None,
        entries("zeros", torch.int8) if layout.zeros else None,
        groups,
        parts["places"][: layout.stored].long() if "places" in parts else None,
        kind,
        unpack_table(parts["global_scale"], torch.float32, layout.stored)
        if "global_scale" in parts
        else None,
    )
