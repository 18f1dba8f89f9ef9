"""`sparse24`: compressed-tensors' `sparse-24-bitmask`.

shape       int64 [2, 1]
compressed  the weight's dtype [N, K / 2]  two of every four, in order, bits unchanged
bitmask     uint8 [N, ceil(K / 8)]         as in `bitmask`; two of every four bits are set
"""

import functools
import itertools
from typing import NamedTuple

import torch

from weightpress.autotune.space import Job
from weightpress.bits import as_integers, cdiv, pack, popcount, tiles, unpack
from weightpress.errors import InputError, NotSparseError
from weightpress.formats.base import Format
from weightpress.formats.common.sparse_rows import element_of
from weightpress.formats.common.validation import require_options, require_shape, require_specs
from weightpress.quant.weight import QuantizedWeight, stored_qdata
from weightpress.specs import Spec, Tensors, dtype_name


class Ranking(NamedTuple):
    """How a dtype's bits become keys that order by magnitude."""

    nan: int = 0  # the least NaN of a float. NaNs tie, above everything
    zero: int = 0  # 1 where -0.0 ranks below +0.0, as compressed-tensors has it for e4m3


_RANKINGS = {
    torch.float64: Ranking(0x7FF0000000000001),
    torch.float32: Ranking(0x7F800001),
    torch.bfloat16: Ranking(0x7F81),
    torch.float16: Ranking(0x7C01),
    torch.float8_e5m2: Ranking(0x7D),
    torch.float8_e4m3fn: Ranking(0x7F, zero=1),
    **dict.fromkeys((torch.int8, torch.int16, torch.int32, torch.int64), Ranking()),
}

# Ties decide the bytes of every group with under two nonzeros, so they follow compressed-tensors,
# that is torch.topk on a CPU. A pattern compares each key with the group's second largest.
_TIES = {
    (2, 3): "==== <=== =<== <==> <=>= =<=> =<>= ===> ==>=",
    (1, 3): "<>== ==<= ==<> =><= =>==",
    (1, 2): "===< ==>< =>=<",
    (0, 2): "><== >===",
    (0, 1): ">=<= >==<",
}


def _positions(pattern: str) -> tuple[int, ...]:
    """The two positions to keep in a group with this pattern."""
    if pattern.count("<") == 2:
        return tuple(i for i, sign in enumerate(pattern) if sign != "<")
    return next((kept for kept, listed in _TIES.items() if pattern in listed.split()), (0, 1))


_KEPT = [_positions("".join(signs)) for signs in itertools.product("<=>", repeat=4)]


def _negated_keys(tile: torch.Tensor) -> list[torch.Tensor]:
    """The negated key at each of a group's four positions. A negated key cannot overflow."""
    bits, (nan, zero) = as_integers(tile), _RANKINGS[tile.dtype]
    if not nan:
        keys = torch.minimum(bits, -bits)
    else:
        keys = -(bits & torch.iinfo(bits.dtype).max).clamp(max=nan)
    if zero:
        keys = keys.masked_fill(bits == -128, 1)
    return list(keys.reshape(len(tile), -1, 4).unbind(2))


def _choose(tile: torch.Tensor) -> torch.Tensor:
    """[rows, groups, 2]: the positions to keep."""
    keys = _negated_keys(tile)
    pairs = (torch.maximum(a, b) for a, b in itertools.combinations(keys, 2))
    second = functools.reduce(torch.minimum, pairs)
    pattern = torch.zeros_like(second, dtype=torch.int32)
    for key in keys:
        pattern = 3 * pattern + (key <= second) + (key < second)
    return torch.tensor(_KEPT, device=tile.device)[pattern]


def require_two_of_four(name: str, mask: torch.Tensor, K: int) -> None:
    """Raise unless the stored bitmask marks exactly two of every four columns."""
    for rows, cols in tiles(mask):
        counts = popcount(unpack(mask[rows], 4, slice(2 * cols.start, 2 * cols.stop)))
        groups = torch.arange(2 * cols.start, 2 * cols.stop, device=mask.device)
        if (counts != 2 * (groups < K // 4)).any():
            raise InputError(
                f"{name}: bitmask must mark two of every four columns, and none beyond"
            )


class Sparse24(Format):
    prune: bool = False

    name = "sparse24"
    sparse = True
    variants = ({}, {"prune": True})

    def __post_init__(self) -> None:
        require_options(self, prune=(True, False))

    def check(self, weight: Spec) -> None:
        if len(weight.shape) != 2 or weight.shape[1] % 4:
            raise InputError(f"{self.name} needs a weight [N, K] with K % 4 == 0, got {weight}")
        self.check_output(weight.dtype)

    def check_output(self, dtype: torch.dtype) -> None:
        if dtype not in _RANKINGS:
            known = ", ".join(map(dtype_name, _RANKINGS))
            raise InputError(f"{self.name} needs one of {known}, got {dtype_name(dtype)}")

    def fit(self, weight: Spec) -> Spec:
        N, K = weight.shape
        return Spec((N, 4 * cdiv(K, 4)), weight.dtype)

    def specs(self, weight: Spec) -> dict[str, Spec]:
        N, K = weight.shape
        return {
            "shape": Spec((2, 1), torch.int64),
            "compressed": Spec((N, K // 2), weight.dtype),
            "bitmask": Spec((N, cdiv(K, 8)), torch.uint8),
        }

    def measure(self, weight: torch.Tensor) -> dict[str, Spec]:
        self.require_sparse(weight)
        return super().measure(weight)

    def require_sparse(self, weight: torch.Tensor) -> None:
        if self.prune:
            return
        for rows, cols in tiles(weight):
            counts = torch.stack([key < 0 for key in _negated_keys(weight[rows, cols])]).sum(0)
            for n, group in (counts > 2).nonzero()[:1].tolist():
                k = cols.start + 4 * group
                raise NotSparseError(
                    f"the weight is not 2:4 sparse: row {rows.start + n} has {counts[n, group]} "
                    f"nonzeros in columns {k} to {k + 3}. Prune it first, or give sparse24 "
                    "prune=True to keep the two largest"
                )

    def validate(self, tensors: Tensors, weight: Spec) -> Tensors:
        require_specs(self, tensors, self.specs(weight), weight)
        require_shape(self, tensors, "shape", weight)
        require_two_of_four(self.name, tensors["bitmask"], weight.shape[1])
        return tensors

    def encode(self, weight: torch.Tensor) -> Tensors:
        self.require_sparse(weight)
        tensors = self._allocate(weight)
        values, mask = tensors["compressed"], tensors["bitmask"]
        for rows, cols in tiles(weight):
            tile = weight[rows, cols]
            kept = _choose(tile)
            pairs = as_integers(tile).reshape(len(tile), -1, 4).gather(2, kept)
            as_integers(values)[rows, cols.start // 2 : cols.stop // 2] = pairs.flatten(1)
            nibbles = (1 << kept).sum(2).to(torch.uint8)
            mask[rows, cols.start // 8 : cdiv(cols.stop, 8)] = pack(nibbles, 4)
        return tensors | {"shape": torch.tensor(weight.shape, device=weight.device)[:, None]}

    def decode(self, tensors: Tensors, out: torch.Tensor) -> None:
        values = as_integers(tensors["compressed"].to(out.dtype))
        for rows, cols in tiles(out):
            kept = unpack(tensors["bitmask"][rows], 1, cols).bool()
            pairs = values[rows, cols.start // 2 : cols.stop // 2]
            as_integers(out)[rows, cols] = pairs.new_zeros(kept.shape).masked_scatter_(kept, pairs)

    def encoder(self, weight: torch.Tensor) -> Job[Tensors]:
        from weightpress.kernels.codecs import sparse24

        refuse = None if self.prune else functools.partial(self.require_sparse, weight)
        return sparse24.encoder(weight, *_RANKINGS[weight.dtype], refuse)

    def decoder(self, tensors: Tensors, out: torch.Tensor) -> Job[torch.Tensor]:
        from weightpress.kernels.codecs import sparse24

        return sparse24.decoder({**tensors, "compressed": tensors["compressed"].to(out.dtype)}, out)

    def to_quantized(self, tensors: Tensors, weight: Spec, use_kernels: bool) -> QuantizedWeight:
        (N, K), values = weight.shape, tensors["compressed"]
        kept = stored_qdata(values, 8, K // 2 * values.element_size())
        mask = stored_qdata(tensors["bitmask"], 1, K)
        return QuantizedWeight("2:4", element_of(values.dtype), N, K, values.device, (kept, mask))

    def from_quantized(self, weight: QuantizedWeight) -> tuple[Format, Tensors]:
        self._require_unscaled(weight)
        if weight.storage != "2:4":  # the zeros among the codes decide the mask
            return self, self.encode(weight.whole())
        N, K = weight.N, weight.K
        mask = torch.empty((N, cdiv(K, 8)), dtype=torch.uint8, device=weight.device)
        for rows in weight.slabs():
            mask[rows] = pack(weight.qdata[1].read(rows), 1)
        shape = torch.tensor([[N], [K]], device=weight.device)
        return self, {"shape": shape, "compressed": weight.whole(), "bitmask": mask}

    def example(self, weight: Spec, generator: torch.Generator) -> torch.Tensor:
        dense = super().example(weight, generator)
        if self.prune:
            return dense
        N, K = dense.shape
        nibbles = torch.tensor([3, 5, 6, 9, 10, 12], dtype=torch.uint8, device=dense.device)
        picks = torch.randint(6, (N, K // 4), generator=generator, device=dense.device)
        return dense.masked_fill_(unpack(pack(nibbles[picks], 4), 1, slice(0, K)) == 0, 0)
