"""The matmul's default configuration and search space. The rules come from timings on an H100.

With few tokens the matmul is bound by memory, so K is split until each SM has several programs'
loads in flight. With many, wide tiles reuse each dequantized weight, but splitting them costs more.

A configuration has these keys, besides Triton's `num_warps` and `num_stages`:

    ROWS     the tile along N (BLOCK_N in Triton's tutorials)
    TOKENS   the tile along M (BLOCK_M)
    SPLITS   the programs that share a tile's K range (SPLIT_K)
    LATE     1 to scale each K tile's product instead of its weights
    GEMV     1 for the kernel of `gemv`, which has neither TOKENS nor SPLITS
"""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from weightpress.autotune.space import Config, combinations
from weightpress.bits import cdiv
from weightpress.kernels.common.launch import DeviceProperties, next_power_of_2

DECODE_FIRST: Config = {"DECODE": 1}  # dequantize the whole weight, then multiply with torch
_ALWAYS_FUSED = 128  # tokens up to which DECODE_FIRST is no candidate
_GEMV_TOKENS = 8
_INT32_K_TILES = 1024  # over which a sum of int8 products cannot overflow
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16)


class GemmProblem(NamedTuple):
    """What the choice of a configuration depends on."""

    M: int  # a power of two
    rows: int  # stored rows of the weight
    k_tiles: int
    code_bits: int
    row_bytes: int  # the most that passes through shared memory for one row of one K tile
    gathers: bool  # whether the loads of values depend on those of masks
    issue_bound: bool  # whether its bytes are so few that instructions limit a narrow tile
    register_heavy: bool  # whether decoding needs more registers than the widest tile leaves
    two_level: bool  # whether each weight is scaled in fp32, by a product of scale and factor
    x_bytes: int  # of an element of x, as the kernel reads it
    two_accumulators: bool  # whether each K tile is summed on its own before it is added
    may_decode: bool  # whether DECODE_FIRST is possible
    may_scale_late: bool  # whether LATE is possible
    may_gemv: bool  # whether GEMV is possible, for few enough tokens
    gpu: DeviceProperties
    active_experts: int = 1  # how many have tokens. M and `rows` are those of one expert

    @property
    def wide_codes(self) -> bool:
        """Whether registers hold only one block for each warp."""
        return self.gathers or self.code_bits > 16

    @property
    def costly_bytes(self) -> bool:
        """Whether 4-bit codes become bytes at such a cost that only large tiles repay it."""
        return self.x_bytes == 1 and self.code_bits == 4 and (self.M >= 128 or self.register_heavy)

    @property
    def warps_of_128_by_64(self) -> int:
        """Four, so that two programs share an SM, unless the codes would then spill."""
        return 8 if self.gathers or self.code_bits > 8 else 4

    def shared(self, config: Config) -> int:
        """An upper bound on the bytes of shared memory that a program takes."""
        rows, stages = config["ROWS"], config["num_stages"]
        if "GEMV" in config:
            stage = config["num_warps"] * (256 * self.M + rows * self.row_bytes)
            return max(stages - 1, 1) * stage + 1024
        x_tiles = stages * 128 * config["TOKENS"] * self.x_bytes
        w_tiles = (stages - self.gpu.wgmma) * rows * self.row_bytes
        if not self.gpu.wgmma:  # before `mma`, some layouts change threads through shared memory
            w_tiles += 128 * rows
        return max(x_tiles + w_tiles, rows * config["TOKENS"] * 4) + 1024

    def fits(self, config: Config) -> bool:
        """Whether the kernel can run: shared memory suffices, and registers for the sums."""
        if "GEMV" in config:
            possible = self.may_gemv and self.gpu.mma and self.x_bytes == 2
            fits = possible and self.M <= _GEMV_TOKENS and self.k_tiles % config["num_warps"] == 0
        else:
            sums = config["ROWS"] * config["TOKENS"] * (1 + self.two_accumulators)
            fits = sums <= 128 * 32 * config["num_warps"]
        return fits and self.shared(config) <= self.gpu.shared

    def scalings(self, tokens: int) -> list[Config]:
        """The choices for LATE, best first. It saves instructions, but waits for each dot."""
        # LATE skips the rounding of the weights to x's dtype. With very few rows, that difference
        # from `decode` could be large beside the result.
        late = self.may_scale_late and tokens <= 32 and self.rows >= 16
        return [{"LATE": 1}, {}] if late else [{}]

    def tiles(self, tile: Config) -> int:
        return cdiv(self.rows, tile["ROWS"]) * cdiv(self.M, tile["TOKENS"]) * self.active_experts

    def splits(self, tile: Config, programs: int) -> int:
        """The most splits, a power of two, that give each SM at most `programs` programs."""
        wanted = min(programs * self.gpu.processors // self.tiles(tile), self.k_tiles // 2, 16)
        return max(1 << max(wanted.bit_length() - 1, 0), cdiv(self.k_tiles, _INT32_K_TILES))


def _tile(rows: int, tokens: int, warps: int, stages: int) -> Config:
    return {"ROWS": rows, "TOKENS": tokens, "num_warps": warps, "num_stages": stages}


def default_config(problem: GemmProblem) -> Config:
    if problem.may_decode and problem.M > _most_fused(problem):
        return DECODE_FIRST
    if gemv := next(filter(problem.fits, _gemv_configs(problem)), None):
        return {**gemv, **problem.scalings(problem.M)[0]}
    candidates = [
        {**tile, **problem.scalings(tile["TOKENS"])[0], "SPLITS": _default_splits(problem, tile)}
        for tile in _preferred_tiles(problem)
        if problem.fits(tile)
    ]
    if not candidates:
        tile = _tile(32 if problem.x_bytes == 4 else 64, 16, 4, 1)
        return {**tile, "SPLITS": problem.splits(tile, 2)}
    enough = 0.8 * problem.gpu.processors
    return max(candidates, key=lambda c: min(problem.tiles(c) * c["SPLITS"], enough))


def _most_fused(problem: GemmProblem) -> int:
    """The tokens above which decoding the weight once beats decoding it for every tile."""
    if problem.gathers:
        return 256
    return 512 if problem.code_bits > 8 or problem.register_heavy else 2048


def _gemv_configs(problem: GemmProblem) -> Iterator[Config]:
    """Candidates for the default: the deepest pipeline that lets all programs run at once."""
    per_processor = cdiv(cdiv(problem.rows, 16), problem.gpu.processors)
    for warps, stages in product((8, 4) if per_processor == 1 else (4,), (4, 3)):
        config = {"GEMV": 1, "ROWS": 16, "num_warps": warps, "num_stages": stages}
        if stages == 3 or per_processor * problem.shared(config) <= problem.gpu.shared:
            yield config


def _preferred_tiles(problem: GemmProblem) -> Iterator[Config]:
    """Candidates for the default, which is the first that keeps the SMs busy."""
    M, wide = problem.M, problem.wide_codes
    if problem.x_bytes == 4:  # fp32 runs without tensor cores
        return
    widest = problem.gpu.wgmma and not (wide or problem.register_heavy or problem.x_bytes == 1)
    if M >= 256 and widest:
        yield _tile(128, 256, 8, 3)
    if M >= 128:
        yield from (_tile(128, 128, 8, stages) for stages in (3, 2))
    if problem.costly_bytes:
        tokens = min(max(M, 16), 128)
        yield from (_tile(128, tokens, 4 if tokens <= 32 else 8, stages) for stages in (4, 3, 2))
        return
    if M >= 64:
        yield from (_tile(128, 64, problem.warps_of_128_by_64, stages) for stages in (4, 3, 2))
    if problem.issue_bound and M <= 16:  # two blocks to a warp share each fragment of x
        yield _tile(128, 16, 4, 4)
    for tokens in (t for t in (64, 32, 16) if t <= max(M, 16)):
        depths = (1,) if problem.gathers else (6, 4, 2) if problem.code_bits == 4 else (5, 3, 2)
        yield from (_tile(64, tokens, 4, stages) for stages in depths[tokens == 64 :] or depths)


def _default_splits(problem: GemmProblem, tile: Config) -> int:
    if tile["TOKENS"] <= 32:
        splits = problem.splits(tile, 4)
        return splits if problem.k_tiles >= 8 * splits else problem.splits(tile, 2)
    # One program reads all the partial sums of a wide tile, so only a long K repays more than two.
    splits = problem.splits(tile, 1 if tile["num_warps"] == 8 else 2)
    costly = problem.costly_bytes or problem.two_level  # a narrower tile would decode twice
    return splits if costly else min(splits, max(2, problem.k_tiles // 28))


def can_decode_first(problem: GemmProblem) -> bool:
    return problem.may_decode and problem.M > _ALWAYS_FUSED


def search_space(problem: GemmProblem) -> list[Config]:
    configs: list[Config] = [DECODE_FIRST] if can_decode_first(problem) else []
    if problem.x_bytes == 4:
        return configs
    late = problem.scalings(problem.M)[0]
    gemv = combinations(GEMV=(1,), ROWS=(16,), num_warps=(2, 4, 8), num_stages=(3, 4, 6))
    configs += [{**config, **late} for config in gemv if problem.fits(config)]
    # A table's row serves every N and K that round up to the same powers of two.
    rounded = problem._replace(rows=next_power_of_2(problem.rows))
    fewest, most = cdiv(problem.k_tiles, _INT32_K_TILES), max(problem.k_tiles // 2, 1)
    for tile in filter(problem.fits, _tile_space(problem)):
        programs = problem.gpu.processors * (8 if tile["TOKENS"] <= 32 else 2)
        counts = [n for n in _SPLITS if fewest <= n <= most] or [fewest]
        counts = [n for n in counts if n * rounded.tiles(tile) <= programs] or counts[:1]
        late = problem.scalings(tile["TOKENS"])[0]
        configs += [{**tile, **late, "SPLITS": count} for count in counts]
    return configs


def _tile_space(problem: GemmProblem) -> Iterator[Config]:
    M, two_blocks = max(problem.M, 16), not problem.wide_codes
    if M <= 32:
        shapes = [(64, M, 4), (128, M, 8)] + [(128, M, 4)] * two_blocks
    else:
        shapes = [(64, 64, 4), (128, 64, problem.warps_of_128_by_64)] * (
            M <= 512 or problem.x_bytes == 1
        )
        shapes += [(128, 128, 8)] * (M >= 128) + [(128, 256, 8)] * (M >= 256 and two_blocks)
    depths = (1, 3) if problem.gathers else (4, 6) if M <= 32 else (3, 4)
    return (_tile(*shape, stages) for shape in shapes for stages in depths)
