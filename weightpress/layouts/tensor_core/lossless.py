"""The storage "lossless": bf16 in 12 bits, as `quant/shared_exponents.py` defines them.

    codes     the low bytes, interleaved like any 8-bit codes
    masks     the nibbles: a sign, and three bits that count up from the base
    starts    the base of each row in each K tile, packed like scales
    outliers  int64: an index, then an entry for each outlier

A *band* is 128 rows, and a *cell* is one K tile of a band. The index says where in the tensor each
cell's entries begin, and where the last cell's end. An entry is

    bits 63..32   31..24        23..16   15..0
    column        row in band   base     the bf16

An outlier's 12 bits are 0, so it decodes to a *placeholder*: the bf16 whose high byte is the base.
"""

import torch

from weightpress.bits import cdiv
from weightpress.layouts.tensor_core.interleave import Interleave, interleaves
from weightpress.layouts.tensor_core.scales import unpack_params
from weightpress.quant.elements import INT
from weightpress.quant.shared_exponents import GROUP, SharedExponents, merge_fields

_BAND = 128
INTERLEAVES = (*interleaves("plain", INT[8]), Interleave(4, "jqath", (4, 2, 2, 4, 2), "rtjahq"))


def list_outliers(stored: SharedExponents) -> torch.Tensor:
    """Build the tensor `outliers`."""
    (N, K), k_tiles = stored.low.shape, stored.bases.shape[1]
    n, k = stored.positions // K, stored.positions % K
    entries = stored.values.view(torch.int16).long() & 0xFFFF
    entries |= stored.bases[n, k // GROUP].long() << 16 | n % _BAND << 24 | k << 32
    cells, order = (n // _BAND * k_tiles + k // GROUP).sort(stable=True)
    numbers = torch.arange(cdiv(N, _BAND) * k_tiles + 1, device=cells.device)
    return torch.cat([torch.searchsorted(cells, numbers) + len(numbers), entries[order]])


def expand(parts: dict[str, torch.Tensor], row_blocks: slice, k_tiles: int) -> torch.Tensor:
    """Decode some row blocks to a padded matrix of the bf16 bits, as int16."""
    low = INTERLEAVES[0].unpack(parts["codes"][row_blocks])
    nibbles = INTERLEAVES[1].unpack(parts["masks"][row_blocks])
    bases = unpack_params(parts["starts"][row_blocks], torch.uint8, len(low))
    bits = merge_fields(low, nibbles, bases)
    top, listed = 16 * row_blocks.start, parts["outliers"]
    for band in range(top // _BAND, cdiv(top + len(bits), _BAND)):
        entries = listed[int(listed[band * k_tiles]) : int(listed[(band + 1) * k_tiles])]
        n = (entries >> 24 & _BAND - 1) + band * _BAND - top
        ours = (n >= 0) & (n < len(bits))
        bits[n[ours], entries[ours] >> 32] = entries[ours].short()
    return bits
