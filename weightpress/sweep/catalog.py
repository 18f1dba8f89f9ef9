"""Which kernels and config keys this version has, so that `table import` can spot stale rows.

Kernels declare both only as they make a job, so the catalog makes a small job of each kernel.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from weightpress.autotune.space import Config, Job
from weightpress.encoding import encode
from weightpress.formats.registry import all_variants, make_format
from weightpress.prepared import prepare
from weightpress.quant.elements import INT
from weightpress.specs import Spec
from weightpress.sweep.cases import Case, build, shape_cases

_WEIGHT = Spec((16, 256), torch.bfloat16)
_LONG_ROWS = Spec((16, 33024), torch.bfloat16)  # encoded in two passes, with other config keys


class Catalog:
    """Making one needs a Triton driver, but launches nothing.

    A kernel's name is FAMILY.OPERATION[.OPTION...], as in `int4.encode.g128`, or for a matmul
    FAMILY.STORAGE[.OPTION...]. Options are open-ended, so only the first two words are compared.
    """

    def __init__(self) -> None:
        self._kernels: set[tuple[str, ...]] = set()
        self._key_sets: dict[str, set[frozenset[str]]] = defaultdict(set)  # by family
        for job in _sample_jobs():
            self._kernels.add(stem := _stem(job.problem.kernel))
            self._key_sets[stem[0]].update(map(_keys, job.candidates()))

    def problem_with(self, row: str, config: Config) -> str | None:
        """Why no launch could use a table's row, or None if one could."""
        match = re.fullmatch(r"(\S+) \w+ M\d+ N\d+ K\d+", row)
        if not match or (stem := _stem(match[1])) not in self._kernels:
            return f"unknown kernel {match[1] if match else row}"
        keys, known = _keys(config), self._key_sets[stem[0]]
        if unknown := keys.difference(*known):
            return f"{match[1]} has no config key {', '.join(sorted(unknown))}"
        if missing := min((needed - keys for needed in known), key=lambda s: (len(s), sorted(s))):
            return f"{match[1]} also needs the config key {', '.join(sorted(missing))}"
        return None


def _stem(kernel: str) -> tuple[str, ...]:
    """The first two words of a kernel's name, less the number of experts in `grouped8`."""
    return tuple(re.sub(r"^grouped\d+", "grouped", kernel).split(".")[:2])


def _keys(config: Config) -> frozenset[str]:
    """A config's keys, less the "0." and "1." that chained jobs put before them."""
    return frozenset(key.rpartition(".")[2] for key in config)


def _sample_jobs() -> Iterator[Job[Any]]:
    from weightpress.kernels.calibration import column_solve, scale_search
    from weightpress.kernels.codecs import rowwise
    from weightpress.kernels.codecs.paddle.repack import repacker
    from weightpress.kernels.embedding import lossless_lookup, quantized_lookup, rowwise_bag
    from weightpress.kernels.pruning.block_norm import masker

    for format in all_variants():
        # Few tokens and many have different config keys.
        cases = shape_cases(format, _WEIGHT, (1, 16, 256), None)
        cases += [Case("matmul", format, _WEIGHT, 1, experts=2), Case("encode", format, _LONG_ROWS)]
        yield from (build(case, None).job for case in cases)

    # The kernels that `tune` does not sweep, but WEIGHTPRESS_AUTOTUNE=1 does.
    table, ids = torch.ones(_WEIGHT.shape, dtype=_WEIGHT.dtype), torch.arange(16)
    rows = encode(table, "rowwise").tensors
    yield rowwise.decoder(rows, table, ids)
    yield rowwise_bag.job(rows, ids, ids, None, "sum", table)
    yield lossless_lookup.job(prepare(encode(table, "lossless"))._parts, 16, ids, table)
    rounded = prepare(encode(table, "int8"), backend="torch")
    yield quantized_lookup.job(rounded._layout, rounded._parts, ids, table)
    yield from (masker(table, (1, 4), 2, 4, l2) for l2 in (False, True))
    yield scale_search.job(INT[4], table[None], table, table[None, None], None, 16)
    yield column_solve.job(INT[4], table[None], table[None], table[None], None, None)
    for name in ("paddle-w4a8", "paddle-w4afp8"):
        paddle: Any = make_format(name, {})
        yield repacker(paddle.kernel_params(), table.to(torch.int8))
