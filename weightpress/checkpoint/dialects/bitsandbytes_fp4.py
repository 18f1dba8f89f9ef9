"""bitsandbytes' fp4, which is stored as nf4 is, with other levels.

No kernel decodes these levels. Twelve times each is an e4m3 number, so a weight runs as `fp8`, with
a scale of absmax / 12 for each block.
"""

import json
import math
from dataclasses import replace
from functools import partial

import torch

from weightpress.bits import cdiv, round_into, tiles
from weightpress.checkpoint.stored_weight import StoredWeight, Translation
from weightpress.errors import InputError
from weightpress.formats.fp8 import Fp8
from weightpress.formats.nf4 import LEVELS, STATE, Nf4, read_state
from weightpress.quant.elements import NF4
from weightpress.quant.scheme import Scheme
from weightpress.specs import Spec, Tensors

_STATE = STATE.removesuffix("nf4") + "fp4"
_MAGNITUDES = (0.0, 0.0625, 8.0, 12.0, 4.0, 6.0, 2.0, 3.0)
_TWELFTHS = (*_MAGNITUDES, *(0 - level for level in _MAGNITUDES))
_NOTE = (
    "bitsandbytes' fp4 has no kernel here, so its weights are held as fp8, in twice the memory. "
    "They keep their values."
)


def as_fp8(weight: StoredWeight, twin: Nf4) -> StoredWeight:
    """`weight` was read as if it were in the format `twin`."""
    # Blocks run across rows, so a group is the longest run that no block and no row cuts.
    group = math.gcd(weight.spec.shape[1], twin.block_size)
    to_format = partial(_fp8_tensors, twin, weight.spec, group)
    translation = Translation(to_format, partial(_decode, twin), _NOTE)
    return replace(weight, format=Fp8(strategy=f"1x{group}"), translation=translation)


def _as_nf4(twin: Nf4, stored: Tensors, matrix: Spec) -> Tensors:
    """The tensors, checked and with plain scales, but under nf4's levels."""
    tensors, levels = dict(stored), stored[LEVELS]
    twelfths = torch.tensor(_TWELFTHS, device=levels.device)
    if Spec.of(levels) != Spec.of(twelfths) or not torch.allclose(levels * 12, twelfths, atol=1e-3):
        raise InputError(f"{LEVELS} does not hold fp4's levels")
    state = read_state(tensors.pop(_STATE)) | {"quant_type": "nf4"}
    tensors[STATE] = stored[_STATE].new_tensor(list(json.dumps(state).encode()))
    return twin.validate(tensors | {LEVELS: levels.new_tensor(NF4.levels)}, matrix)


def _fp8_tensors(twin: Nf4, matrix: Spec, group: int, stored: Tensors) -> Tensors:
    (N, K), packer, tensors = matrix.shape, twin.packer(matrix), _as_nf4(twin, stored, matrix)
    largest = tensors[packer.scale_name]
    table = largest.new_tensor(_TWELFTHS).to(torch.float8_e4m3fn).view(torch.uint8)
    codes = table.new_empty((N, K))
    for rows, cols in tiles(codes):
        codes[rows, cols] = table[packer.read_codes(tensors, rows, cols).int()]
    scales = (largest / largest.new_full((1,), 12)).repeat_interleave(twin.block_size // group)
    scales = scales[: N * K // group].view(N, cdiv(K, group))
    return {"weight": codes.view(torch.float8_e4m3fn), "weight_scale": scales}


def _decode(twin: Nf4, stored: Tensors, out: torch.Tensor) -> None:
    packer, tensors = twin.packer(Spec.of(out)), _as_nf4(twin, stored, Spec.of(out))
    element = replace(NF4, levels=tuple(stored[LEVELS].tolist()))
    scheme, qparams = Scheme(element, twin.scheme.granularity), packer.read_qparams(tensors)
    for rows, cols in tiles(out):
        codes = packer.read_codes(tensors, rows, cols)
        round_into(out[rows, cols], scheme.dequantize(codes, qparams, rows.start, cols.start))
