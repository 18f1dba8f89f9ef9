"""What both matmul kernels do with their sums: apply the scales of whole rows, and store."""

import triton
import triton.language as tl

from weightpress.kernels.common.numerics import narrow, widen
from weightpress.kernels.gemm.tile_loads import TileCoord
from weightpress.kernels.gemm.tile_params import global_scale_tile, load_scales, scale_tile


@triton.jit
def scale_rows(
    y: tl.tensor,  # [rows, tokens]
    scales_ptr: tl.tensor,
    global_scale_ptr: tl.tensor,
    coord: TileCoord,
    DECODER: tl.constexpr,
) -> tl.tensor:
    """Multiply by the factors that do not vary along K, which the main loop leaves out."""
    ROWS: tl.constexpr = y.shape[0]
    if DECODER.GROUP == 0 and scales_ptr is not None:
        y *= scale_tile(load_scales(scales_ptr, coord, 0, DECODER, ROWS), DECODER, y.shape[1])
    if DECODER.UNIT != 1:
        y *= DECODER.UNIT
    if global_scale_ptr is not None:
        y *= global_scale_tile(global_scale_ptr, coord, ROWS, y.shape[1])
    return y


@triton.jit
def store_tile(
    y: tl.tensor,  # [rows, tokens]
    y_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    row_map_ptr: tl.tensor,
    pid_n: tl.tensor,
    m: tl.tensor,  # [1, tokens]
    m_mask: tl.tensor,
    N: tl.tensor,
    stored: tl.tensor,
) -> None:
    """Add the bias, round, and store the tile transposed. Pruned rows get only the bias."""
    n = (pid_n * y.shape[0] + tl.arange(0, y.shape[0]))[:, None]
    column = n
    if row_map_ptr is not None:
        y, column = tl.where(n < stored, y, 0.0), tl.load(row_map_ptr + n, n < N, 0)
    if bias_ptr is not None:
        y += widen(tl.load(bias_ptr + column, n < N))
    y = narrow(y, y_ptr.dtype.element_ty)
    tl.store(y_ptr + m.to(tl.int64) * N + column, y, (n < N) & m_mask)
