"""The matmul's rule and search space.

One kernel serves every M. For a few tokens it is bound by memory, so K is split until each
processor has several programs' loads in flight. For many, wide tiles share each decoded weight.
"""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from weightpress.autotune.space import Config, combinations
from weightpress.kernels.common.launch import Machine, cdiv

DECODE_FIRST: Config = {"DECODE": 1}  # then multiply with torch
_ALWAYS_FUSED = 128  # tokens
_FUSED_BY_RULE = 2048
_FEW_TILES = 256  # tokens up to which wide tiles may leave processors idle unless K is split
_INT32_STEPS = 1024  # that a sum of int8 products is sure to survive


class Task(NamedTuple):
    """What the choice of a schedule depends on."""

    M: int  # a power of two, at least 16
    rows: int  # that hold weights
    steps: int
    code_bits: int
    row_bytes: int  # loaded for one row in one step, at the most
    gathers: bool  # whether the loads of values depend on those of masks
    crowded: bool  # whether decoding needs more registers than the widest tile leaves
    x_bytes: int  # of an activation that the kernel reads
    two_sums: bool  # whether each step is summed apart from the total
    may_decode: bool
    may_scale_late: bool  # whether a step's product can take its scale, instead of each weight
    machine: Machine
    busy: int = 1  # the experts that have tokens. Then M and the rows are those of one

    def fits(self, config: Config) -> bool:
        """Whether its shared memory is sure to suffice, and its sums to stay in registers."""
        rows, tokens = config["ROWS"], config["TOKENS"]
        stages = config["num_stages"]
        shared = (
            stages * 128 * tokens * self.x_bytes
            + (stages - self.machine.wgmma) * rows * self.row_bytes
        )
        shared = max(shared, rows * tokens * 4) + 1024
        sums = rows * tokens * (1 + self.two_sums) // (32 * config["num_warps"])
        return shared <= self.machine.shared and sums <= 128

    def scalings(self, tokens: int) -> list[Config]:
        """Scaling late takes fewer instructions, but waits for the tensor cores in each step."""
        # It skips the rounding of the weights, which could outweigh a result of very few rows.
        late = self.may_scale_late and tokens <= 32 and self.rows >= 16
        return [{"LATE": 1}, {}] if late else [{}]

    def tiles(self, rows: int, tokens: int) -> int:
        return cdiv(self.rows, rows) * cdiv(self.M, tokens) * self.busy

    def splits(self, rows: int, tokens: int, waves: int) -> int:
        """How far to split K, for `waves` programs to a processor. 0 gives the fewest."""
        tiles = self.tiles(rows, tokens)
        wanted = min(waves * self.machine.processors // tiles, self.steps // 2, 16)
        return max(1 << max(wanted.bit_length() - 1, 0), cdiv(self.steps, _INT32_STEPS))


def default_config(task: Task) -> Config:
    if task.may_decode and task.M > _FUSED_BY_RULE:
        return DECODE_FIRST
    tile = next(filter(task.fits, _preferred_tiles(task)), None)
    if tile is None:
        rows = 32 if task.x_bytes == 4 else 64
        tile = {"ROWS": rows, "TOKENS": 16, "num_warps": 4, "num_stages": 1}
        return {**tile, "SPLITS": task.splits(rows, 16, 2)}
    rows, tokens = tile["ROWS"], tile["TOKENS"]
    waves = 1 if tokens > 64 else 4 if rows == 64 else 2
    splits = task.splits(rows, tokens, waves)
    share = task.tiles(rows, tokens) * splits / (waves * task.machine.processors)
    if tokens <= 32 and share < 0.96:  # rounding down has left processors idle
        splits = task.splits(rows, tokens, 2 * waves)
    return {**tile, **task.scalings(tokens)[0], "SPLITS": splits}


def _preferred_tiles(task: Task) -> Iterator[Config]:
    """The widest first, and of one width the deepest pipeline."""
    if task.x_bytes == 4:  # without tensor cores
        return
    wide = task.gathers or task.code_bits > 16  # registers hold only one fragment to a warp
    if task.M >= 1024 and task.machine.wgmma and not (wide or task.crowded):
        yield {"ROWS": 128, "TOKENS": 256, "num_warps": 8, "num_stages": 3}
    for stages in (3, 2) if task.M >= 128 else ():
        yield {"ROWS": 128, "TOKENS": 128, "num_warps": 8, "num_stages": stages}
    for tokens in (t for t in (64, 32, 16) if t <= task.M):
        rows, warps = (128, 8) if tokens == 64 else (64 if wide else 128, 4)
        for stages in (1,) if task.gathers else (4, 3, 2):
            yield {"ROWS": rows, "TOKENS": tokens, "num_warps": warps, "num_stages": stages}


def can_decode_first(task: Task) -> bool:
    return task.may_decode and task.M > _ALWAYS_FUSED


def space(task: Task) -> list[Config]:
    configs: list[Config] = [DECODE_FIRST] if can_decode_first(task) else []
    if task.x_bytes == 4:
        return configs
    small = task.M <= 64
    for config in combinations(
        ROWS=(64, 128) if small else (64, 128, 256) if task.M <= _FEW_TILES else (128, 256),
        TOKENS=(task.M,) if small else [t for t in (64, 128, 256) if t <= task.M],
        num_warps=(4, 8),
        num_stages=(1, 3) if task.gathers else (3, 5) if small else (2, 3, 4),
    ):
        rows, tokens = config["ROWS"], config["TOKENS"]
        if (
            task.fits(config)
            and tokens <= 2 * rows
            and rows // (16 * config["num_warps"]) in (1, 2)
        ):
            # Partial sums cost traffic, so the narrowest tiles are also tried without any.
            waves = [0] * (rows == 64) + ([1, 2, 4, 8] if small else [1, 2])
            splits = {task.splits(rows, tokens, n) for n in waves}
            for count, scaling in product(sorted(splits), task.scalings(tokens)):
                configs.append({**config, **scaling, "SPLITS": count})
    return configs
