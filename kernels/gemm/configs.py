"""The matmul's default configuration and search space.

One kernel serves every M. With few tokens it is bound by memory, so K is split until each SM has
several programs' loads in flight. With many, wide tiles reuse each dequantized weight.

A configuration has these keys, besides Triton's `num_warps` and `num_stages`:

    ROWS     the tile along N (BLOCK_N in Triton's tutorials)
    TOKENS   the tile along M (BLOCK_M)
    SPLITS   the programs that share a tile's K range (SPLIT_K)
    LATE     1 to scale each K tile's product instead of its weights
"""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from weightpress.autotune.space import Config, combinations
from weightpress.bits import cdiv
from weightpress.kernels.common.launch import DeviceProperties

DECODE_FIRST: Config = {"DECODE": 1}  # dequantize the whole weight, then multiply with torch
_ALWAYS_FUSED = 128  # tokens up to which DECODE_FIRST is no candidate
_FUSED_BY_DEFAULT = 2048  # tokens up to which it is not the default
_FEW_TILES = 256  # tokens up to which wide tiles may leave SMs idle unless K is split
_INT32_K_TILES = 1024  # over which a sum of int8 products cannot overflow


class GemmProblem(NamedTuple):
    """What the choice of a configuration depends on."""

    M: int  # a power of two, at least 16
    rows: int  # stored rows of the weight
    k_tiles: int
    code_bits: int
    row_bytes: int  # the most that is loaded for one row of one K tile
    gathers: bool  # whether the loads of values depend on those of masks
    register_heavy: bool  # whether decoding needs more registers than the widest tile leaves
    x_bytes: int  # of an element of x, as the kernel reads it
    two_accumulators: bool  # whether each K tile is summed on its own before it is added
    may_decode: bool  # whether DECODE_FIRST is possible
    may_scale_late: bool  # whether LATE is possible
    gpu: DeviceProperties
    active_experts: int = 1  # how many have tokens. M and `rows` are those of one expert

    def fits(self, config: Config) -> bool:
        """Whether shared memory is sure to suffice, and the accumulators fit in registers."""
        rows, tokens = config["ROWS"], config["TOKENS"]
        stages = config["num_stages"]
        shared = (
            stages * 128 * tokens * self.x_bytes + (stages - self.gpu.wgmma) * rows * self.row_bytes
        )
        shared = max(shared, rows * tokens * 4) + 1024
        accumulators = rows * tokens * (1 + self.two_accumulators) // (32 * config["num_warps"])
        return shared <= self.gpu.shared and accumulators <= 128

    def scalings(self, tokens: int) -> list[Config]:
        """The choices for LATE, best first. It saves instructions, but waits for each dot."""
        # LATE skips the rounding of the weights to x's dtype. With very few rows, that difference
        # from `decode` could be large beside the result.
        late = self.may_scale_late and tokens <= 32 and self.rows >= 16
        return [{"LATE": 1}, {}] if late else [{}]

    def tiles(self, rows: int, tokens: int) -> int:
        return cdiv(self.rows, rows) * cdiv(self.M, tokens) * self.active_experts

    def splits(self, rows: int, tokens: int, waves: int) -> int:
        """How far to split K for about `waves` programs on each SM. 0 gives the fewest splits."""
        tiles = self.tiles(rows, tokens)
        wanted = min(waves * self.gpu.processors // tiles, self.k_tiles // 2, 16)
        return max(1 << max(wanted.bit_length() - 1, 0), cdiv(self.k_tiles, _INT32_K_TILES))


def default_config(problem: GemmProblem) -> Config:
    if problem.may_decode and problem.M > _FUSED_BY_DEFAULT:
        return DECODE_FIRST
    tile = next(filter(problem.fits, _preferred_tiles(problem)), None)
    if tile is None:
        rows = 32 if problem.x_bytes == 4 else 64
        tile = {"ROWS": rows, "TOKENS": 16, "num_warps": 4, "num_stages": 1}
        return {**tile, "SPLITS": problem.splits(rows, 16, 2)}
    rows, tokens = tile["ROWS"], tile["TOKENS"]
    waves = 1 if tokens > 64 else 4 if rows == 64 else 2
    splits = problem.splits(rows, tokens, waves)
    occupancy = problem.tiles(rows, tokens) * splits / (waves * problem.gpu.processors)
    if tokens <= 32 and occupancy < 0.96:  # rounding down has left SMs idle
        splits = problem.splits(rows, tokens, 2 * waves)
    return {**tile, **problem.scalings(tokens)[0], "SPLITS": splits}


def _preferred_tiles(problem: GemmProblem) -> Iterator[Config]:
    """Candidates for the default: the widest tile first, then the deepest pipeline."""
    if problem.x_bytes == 4:  # fp32 runs without tensor cores
        return
    wide = problem.gathers or problem.code_bits > 16  # registers hold only one block for each warp
    if problem.M >= 1024 and problem.gpu.wgmma and not (wide or problem.register_heavy):
        yield {"ROWS": 128, "TOKENS": 256, "num_warps": 8, "num_stages": 3}
    for stages in (3, 2) if problem.M >= 128 else ():
        yield {"ROWS": 128, "TOKENS": 128, "num_warps": 8, "num_stages": stages}
    for tokens in (t for t in (64, 32, 16) if t <= problem.M):
        rows, warps = (128, 8) if tokens == 64 else (64 if wide else 128, 4)
        for stages in (1,) if problem.gathers else (4, 3, 2):
            yield {"ROWS": rows, "TOKENS": tokens, "num_warps": warps, "num_stages": stages}


def can_decode_first(problem: GemmProblem) -> bool:
    return problem.may_decode and problem.M > _ALWAYS_FUSED


def search_space(problem: GemmProblem) -> list[Config]:
    configs: list[Config] = [DECODE_FIRST] if can_decode_first(problem) else []
    if problem.x_bytes == 4:
        return configs
    small = problem.M <= 64
    for config in combinations(
        ROWS=(64, 128) if small else (64, 128, 256) if problem.M <= _FEW_TILES else (128, 256),
        TOKENS=(problem.M,) if small else [t for t in (64, 128, 256) if t <= problem.M],
        num_warps=(4, 8),
        num_stages=(1, 3) if problem.gathers else (3, 5) if small else (2, 3, 4),
    ):
        rows, tokens = config["ROWS"], config["TOKENS"]
        blocks_per_warp = rows // (16 * config["num_warps"])
        if problem.fits(config) and tokens <= 2 * rows and blocks_per_warp in (1, 2):
            # Partial sums cost traffic, so tiles of 64 rows are also tried without split-K.
            waves = [0] * (rows == 64) + ([1, 2, 4, 8] if small else [1, 2])
            splits = {problem.splits(rows, tokens, n) for n in waves}
            for count, scaling in product(sorted(splits), problem.scalings(tokens)):
                configs.append({**config, **scaling, "SPLITS": count})
    return configs
