"""The launcher of block-norm pruning: score the blocks, select the lowest, and mask within them.

Scoring and masking each read the data once, unless a block has more than TILE elements. Selection
reads the scores once per digit, and twice more for ties. Steps that cannot change the mask are
skipped.
"""

import torch

from weightpress.autotune.space import Config, Job, Problem, combinations
from weightpress.bits import cdiv
from weightpress.kernels.common.addressing import as_matrix
from weightpress.kernels.common.launch import index_type, launch, next_power_of_2
from weightpress.kernels.pruning.masks import mask_blocks
from weightpress.kernels.pruning.radix_select import KERNELS, keep_highest
from weightpress.kernels.pruning.scores import BlockGrid, score_blocks


def _space() -> list[Config]:
    configs = combinations(TILE=(512, 1024, 2048), RADIX_BITS=(5, 8), num_warps=(4, 8))
    return [c for c in configs if 4 <= c["TILE"] // (32 * c["num_warps"]) <= 8]


def masker(
    data: torch.Tensor, block: tuple[int, int], count: int, zeros: int, square: bool
) -> Job[torch.Tensor]:
    """The job whose int8 mask drops `zeros` elements in each of the `count` lowest-scoring blocks.

    `count` and `zeros` are at least 1. `square` selects the L2 norm over L1.
    """
    (N, K), (h, w) = data.shape, block
    shape = (cdiv(N, h), cdiv(K, w))
    grid = BlockGrid(N, K, shape[1], shape[0] * shape[1])
    index = index_type(grid.total * next_power_of_2(h * w), [data])

    def run(config: Config) -> torch.Tensor:
        if h * w == 1:  # each element is its own score, so the selection is the mask
            return keep_highest(data, count, square, config)
        options = {"H": h, "W": w, "SQUARE": square, "INDEX": index}
        options["num_warps"] = config["num_warps"]
        keep = None
        if count < grid.total:
            scores, blocks = data.new_empty(shape), config["TILE"] // 4
            args = (as_matrix(data), scores, grid)
            launch(score_blocks, cdiv(grid.total, blocks), args, BLOCKS=blocks, **options)
            keep = keep_highest(scores, count, False, config)
        mask = data.new_empty((N, K), dtype=torch.int8)
        chunk = min(next_power_of_2(h * w), config["TILE"])
        blocks = config["TILE"] // chunk
        launch(
            mask_blocks,
            cdiv(grid.total, blocks),
            (as_matrix(data), keep, mask, grid, zeros),
            ZERO_ALL=zeros == h * w,
            BLOCKS=blocks,
            CHUNK=chunk,
            **options,
        )
        return mask

    steps = ("" if count < grid.total else ".all") + ("" if zeros < h * w else ".zero_all")
    problem = Problem(f"block_norm.l{1 + square}.{h}x{w}{steps}", data.dtype, N, K)
    default = {"TILE": 1024, "RADIX_BITS": 8, "num_warps": 4}
    return Job(problem, data.device, default, _space, run, [score_blocks, *KERNELS, mask_blocks])
