"""Weights in e4m3 or e2m1 with a table of scales, as transformers' fp8 and ModelOpt store them.

Both keep the codes under the weight's own name, for one matrix or for experts fused in 3-D. The
dtypes and the shape of the table tell which of our formats holds them.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from weightpress.bits import cdiv
from weightpress.checkpoint.io.source import Source
from weightpress.checkpoint.stored_weight import StoredWeight, Translation
from weightpress.errors import InputError
from weightpress.formats.base import Format
from weightpress.formats.fp8 import Fp8
from weightpress.formats.microscaled import Mxfp4, Mxfp8
from weightpress.quant.elements import scale_values
from weightpress.specs import FLOATS, Shape, Spec, Tensors

Block = tuple[int, int]  # the rows and the columns that share a scale
_EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)  # a byte e stands for 2**(e - 127)


def as_rows(tensor: torch.Tensor, transposed: bool) -> torch.Tensor:
    """A matrix, or those of all experts, as one matrix whose rows run along K."""
    return (tensor.mT if transposed else tensor).flatten(0, -2)


def read_weight(
    source: Source, name: str, scale: str, dtype: torch.dtype, block: Block | None, transposed: bool
) -> StoredWeight:
    """The weight with its codes in the tensor `name` and its scales in the tensor `scale`.

    `block` is the config's, in the order of the stored axes. Partial blocks hide it in the shapes.
    """
    if (codes := source.specs.get(name)) is None or len(codes.shape) not in (2, 3):
        raise InputError(f"needs a matrix {name}, got {codes}")
    table, (*experts, a, b) = source.specs[scale], codes.shape
    nibbles = codes.dtype in (torch.int8, torch.uint8)
    if nibbles:
        a, b = (2 * a, b) if transposed else (a, 2 * b)
    grid = (cdiv(a, 32), b) if transposed else (a, cdiv(b, 32))
    microscaled = table.dtype in _EXPONENTS and table.shape == (*experts, *grid)

    format: Format
    to_format: Callable[[Tensors], Tensors]
    if microscaled and (nibbles or codes.dtype == torch.float8_e4m3fn):
        format, to_format = Mxfp4() if nibbles else Mxfp8(), partial(_mx_tensors, transposed)
    elif codes.dtype == torch.float8_e4m3fn and table.dtype in (*FLOATS, *_EXPONENTS):
        shared = _block_of(codes.shape, table.shape, block, transposed)
        format, to_format = _fp8(codes.shape, shared, transposed)
    else:
        raise InputError(
            "needs float8_e4m3fn codes with float or e8m0 scales, or pairs of e2m1 codes with an "
            f"e8m0 scale for each 32, got {codes} and {table}"
        )
    return StoredWeight(
        name,
        Spec((*experts, a, b), dtype),
        format,
        transposed,
        stacked=bool(experts),
        parts={"codes": codes, "scales": table},
        keys={"codes": name, "scales": scale},
        translation=Translation(to_format),
    )


def with_activation_scales(weight: StoredWeight, source: Source, *names: str) -> StoredWeight:
    """A copy that owns these tensors of its module. Those of fused experts are `<name>_<scale>`."""
    plain = weight.name.endswith("weight")
    return weight.with_extras(source.specs, names if plain else [f"_{name}" for name in names])


def with_activations(weight: StoredWeight, kind: str | None) -> StoredWeight:
    """A copy that declares `kind`. The matmul takes fp8 activations only with fp8 weights."""
    if kind in ("fp8", "fp8-block") and not isinstance(weight.format, Fp8):
        kind = f"fp8 activations with {weight.format} weights"
    return replace(weight, activations=kind)


def _mx_tensors(transposed: bool, stored: Tensors) -> Tensors:
    codes, scales = (as_rows(stored[part], transposed) for part in ("codes", "scales"))
    if codes.dtype == torch.float8_e4m3fn:
        return {"weight": codes, "weight_scale": scales.view(torch.uint8)}
    return {"weight_packed": codes.view(torch.uint8), "weight_scale": scales.view(torch.uint8)}


def _block_of(codes: Shape, table: Shape, declared: Block | None, transposed: bool) -> Block | None:
    """The block that shares a scale, in the order of the stored axes. None if one serves all."""
    *experts, a, b = codes
    row = (a, 1) if transposed else (1, b)
    candidates = [declared, row]
    if declared is None and len(table) == len(codes) and all(table):
        height, width = table[-2:]
        candidates += [(128, 128), None if a % height or b % width else (a // height, b // width)]
    if declared is None and math.prod(table) == 1:
        return None
    for block in candidates:
        if block and all(block):
            rows, columns = cdiv(a, block[0]), cdiv(b, block[1])
            # ModelOpt keeps an axis of 1 for each axis of the block.
            if table in ((*experts, rows, columns), (*experts, rows, 1, columns, 1)):
                return block
    if math.prod(table) == 1:
        return None
    if table == (*experts, b if transposed else a):
        return row
    if experts and table[:1] == codes[:1] and math.prod(table[1:]) == 1:
        return a, b
    blocks = f"each block of {list(declared)}" if declared else "each block"
    raise InputError(
        f"codes of shape {list(codes)} need a scale for {blocks}, each row or all, "
        f"got scales of shape {list(table)}"
    )


def _fp8(
    codes: Shape, block: Block | None, transposed: bool
) -> tuple[Fp8, Callable[[Tensors], Tensors]]:
    """The format, and the function that gives its tensors."""
    *experts, a, b = codes
    N, K = (b, a) if transposed else (a, b)
    height, width = (block[::-1] if transposed else block) if block else (N, K)
    # The experts' rows follow each other, so a block of the format must not span two experts.
    rows = height
    if experts and block:
        rows = 1 if height >= N and width == K else math.gcd(N, height)
    strategy = "channel" if (rows, width) == (1, K) else f"{rows}x{width}"

    def to_format(stored: Tensors) -> Tensors:
        scales = stored["scales"]
        if scales.dtype in _EXPONENTS:
            scales = scale_values(scales.view(torch.uint8), "e8m0")
        if block is None:
            scales = scales.reshape(1)
        else:
            scales = scales.reshape(*experts, cdiv(a, block[0]), cdiv(b, block[1]))
            scales = scales.mT if transposed else scales
            owners = torch.arange(0, N, rows, device=scales.device) // height
            scales = scales.index_select(-2, owners).flatten(0, -2)
        return {"weight": as_rows(stored["codes"], transposed), "weight_scale": scales}

    return Fp8(strategy=strategy if block else "tensor"), to_format
