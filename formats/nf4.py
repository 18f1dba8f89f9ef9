"""`nf4`: bitsandbytes' 4-bit NormalFloat. Blocks run through the flattened matrix, across rows.

weight                                uint8 [ceil(N K / 2), 1]  the even weight in the high nibble
weight.absmax                         float32 [blocks]
weight.quant_map                      float32 [16]              the levels
weight.quant_state.bitsandbytes__nf4  uint8                     JSON: block size, dtype and shape

Nested scales are read, and become plain ones.
"""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from weightpress.autotune.space import Job
from weightpress.bits import cdiv, round_into, same_bits, tile_size, tiles
from weightpress.errors import InputError
from weightpress.formats.base import FLOATS, Format, Spec, Tensors, dtype_name
from weightpress.formats.common.quantized import Quantized, fold
from weightpress.quant.elements import nf4_values
from weightpress.quant.weight import QData, QuantizedWeight, regular_groups

if TYPE_CHECKING:
    from weightpress.kernels.gemm.repack import StoredCodes

STATE, LEVELS = "weight.quant_state.bitsandbytes__nf4", "weight.quant_map"
NESTED = ("weight.nested_absmax", "weight.nested_quant_map")
_SIZES = tuple(32 << shift for shift in range(8))
_ZERO = 7  # the code that pads an odd count
_TINY = 1e-38


def read_state(stored: torch.Tensor) -> dict[str, Any]:
    try:
        plain = stored.dtype == torch.uint8 and stored.ndim == 1
        state = json.loads(bytes(stored.tolist())) if plain else None
    except (ValueError, RecursionError):
        state = None
    if not isinstance(state, dict):
        raise InputError(f"{STATE} must be the bytes of a JSON object")
    return state


def _levels(device: torch.device) -> torch.Tensor:
    return nf4_values(torch.arange(16, device=device))


def _codes(stored: torch.Tensor, start: int, stop: int) -> torch.Tensor:
    pairs = stored[start // 2 : cdiv(stop, 2)]
    return torch.cat([pairs >> 4, pairs & 15], 1).flatten()[start % 2 :][: stop - start]


def _store(stored: torch.Tensor, start: int, codes: torch.Tensor) -> None:
    codes = torch.nn.functional.pad(codes, (0, len(codes) % 2), value=_ZERO)
    stored[start // 2 :][: len(codes) // 2, 0] = codes[::2] << 4 | codes[1::2]


def _spread(table: torch.Tensor, size: int, start: int, stop: int) -> torch.Tensor:
    """An entry for each number from `start` to `stop`, of a table with one for every `size`."""
    entries = table[start // size : cdiv(stop, size)].repeat_interleave(size)
    return entries[start % size :][: stop - start]


@dataclass(frozen=True, kw_only=True)
class Nf4(Quantized):
    block_size: int = 64

    name = "nf4"
    scale_name = "weight.absmax"
    variants = ({}, {"block_size": 1024})

    def __post_init__(self) -> None:
        self._require_choice("block_size", _SIZES)

    def _state(self, weight: Spec) -> bytes:
        state = {
            "quant_type": "nf4",
            "blocksize": self.block_size,
            "dtype": dtype_name(weight.dtype),
            "shape": weight.shape,
        }
        return json.dumps(state).encode()

    def specs(self, weight: Spec) -> dict[str, Spec]:
        return {
            "weight": Spec((cdiv(weight.numel, 2), 1), torch.uint8),
            self.scale_name: Spec((cdiv(weight.numel, self.block_size),), torch.float32),
            LEVELS: Spec((16,), torch.float32),
            STATE: Spec((len(self._state(weight)),), torch.uint8),
        }

    def _start(self, weight: Spec, device: torch.device) -> Tensors:
        state = torch.tensor(list(self._state(weight)), dtype=torch.uint8, device=device)
        return self._allocate(weight, device) | {LEVELS: _levels(device), STATE: state}

    def validate(self, tensors: Tensors, weight: Spec) -> Tensors:
        specs, nested = self.specs(weight), any(name in tensors for name in NESTED)
        self._require_names(tensors, [*specs, *NESTED] if nested else specs)
        state, tensors = read_state(tensors[STATE]), dict(tensors)
        wanted = {"quant_type": "nf4", "blocksize": self.block_size, "shape": list(weight.shape)}
        for key, value in wanted.items():
            if state.get(key) != value:
                raise InputError(f"{self}: {STATE} says {key} {state.get(key)!r}, not {value!r}")
        codes = tensors["weight"]
        if codes.dtype in FLOATS and codes.shape[1:] == (1,):  # bnb_4bit_quant_storage
            tensors["weight"] = codes.view(torch.uint8).view(-1, 1)
        if nested:
            tensors[self.scale_name] = self._unnested(tensors, state, weight)
        tensors[STATE] = tensors[STATE].new_tensor(list(self._state(weight)))
        tensors = {name: tensors[name] for name in specs}
        self._require_specs(tensors, specs, weight)
        if not torch.equal(tensors[LEVELS], _levels(codes.device)):
            raise InputError(f"{self}: {LEVELS} does not hold nf4's levels")
        return tensors

    def _unnested(self, tensors: Tensors, state: dict[str, Any], weight: Spec) -> torch.Tensor:
        size, offset = state.get("nested_blocksize"), state.get("nested_offset")
        if type(size) is not int or size not in _SIZES or not isinstance(offset, int | float):
            raise InputError(f"{self}: {STATE} needs a nested_blocksize and a nested_offset")
        blocks = cdiv(weight.numel, self.block_size)
        specs = {
            self.scale_name: Spec((blocks,), torch.uint8),
            NESTED[0]: Spec((cdiv(blocks, size),), torch.float32),
            NESTED[1]: Spec((256,), torch.float32),
        }
        self._require_specs({name: tensors[name] for name in specs}, specs, weight)
        codes, largest, levels = (tensors[name] for name in specs)
        return levels[codes.int()] * _spread(largest, size, 0, blocks) + levels.new_tensor(offset)

    def _runs(self, weight: torch.Tensor) -> Iterator[tuple[int, torch.Tensor]]:
        """Stretches of whole blocks in fp32, each with its place in the flattened weight."""
        K = weight.shape[1]
        length = cdiv(tile_size(weight.device), self.block_size) * self.block_size
        for start in range(0, weight.numel(), length):
            rows = weight[start // K : cdiv(start + length, K)]
            yield start, rows.reshape(-1)[start % K :][:length].float()

    def encode(self, weight: torch.Tensor) -> Tensors:
        tensors, size = self._start(Spec.of(weight), weight.device), self.block_size
        borders = (tensors[LEVELS][:-1] + tensors[LEVELS][1:]) / 2
        for start, run in self._runs(weight):
            largest = fold(run.abs()[None], size, "amax")[0]
            floor, whole = largest.clamp(min=_TINY), len(run) // size * size
            scaled = run * _spread(torch.ones_like(floor) / floor, size, 0, len(run))
            if whole < len(run):
                largest[-1], scaled[whole:] = floor[-1], run[whole:] / floor[-1:]
            tensors[self.scale_name][start // size :][: len(largest)] = largest
            codes = torch.bucketize(scaled, borders, out_int32=True)
            _store(tensors["weight"], start, codes.to(torch.uint8))
        return tensors

    def decode(self, tensors: Tensors, out: torch.Tensor) -> None:
        for rows, cols in tiles(out):
            tile, start = out[rows, cols], rows.start * out.shape[1] + cols.start
            values = nf4_values(_codes(tensors["weight"], start, start + tile.numel()))
            values *= _spread(tensors[self.scale_name], self.block_size, start, start + len(values))
            round_into(tile, values.view(tile.shape))

    def encoder(self, weight: torch.Tensor) -> Job[Tensors]:
        from weightpress.kernels.codecs import nf4

        return nf4.encoder(weight, self.block_size, self._state(Spec.of(weight)))

    def decoder(self, tensors: Tensors, out: torch.Tensor) -> Job[torch.Tensor]:
        from weightpress.kernels.codecs import nf4

        return nf4.decoder(tensors, self.block_size, out)

    def to_quantized(self, tensors: Tensors, weight: Spec, kernels: bool) -> QuantizedWeight:
        (N, K), codes, scales = weight.shape, tensors["weight"], tensors[self.scale_name]

        def read(rows: slice) -> torch.Tensor:
            return _codes(codes, rows.start * K, rows.stop * K).view(-1, K)

        def source() -> "StoredCodes":
            from weightpress.kernels.codecs.nf4 import position
            from weightpress.kernels.gemm.repack import StoredCodes

            return StoredCodes(codes, 4, 0, K, position)

        # A magnitude of the weight's own is exact in its dtype, which the matmul prefers.
        if same_bits(scales.to(weight.dtype).float(), scales):
            scales = scales.to(weight.dtype)
        group = math.gcd(K, self.block_size)  # no block begins inside one, in any row
        scales = _spread(scales, self.block_size // group, 0, N * K // group).view(N, K // group)
        scales = scales if K else scales.new_ones(N, 1)
        qdata, groups = (QData(read, source),), regular_groups(K, group)
        return QuantizedWeight("plain", "nf4", N, K, codes.device, qdata, scales, groups=groups)

    def from_quantized(self, contents: QuantizedWeight) -> tuple[Format, Tensors]:
        assert contents.scales is not None
        N, K, group = contents.N, contents.K, math.gcd(contents.K, self.block_size)
        scales, share = contents.regular(contents.scales, group), self.block_size // group
        flat = None if scales is None else scales.flatten()[: N * K].float()
        if flat is None or not same_bits(_spread(flat[::share], share, 0, len(flat)), flat):
            raise self._unstorable()
        tensors = self._start(Spec((N, K), contents.dtype), contents.device)
        tensors[self.scale_name].copy_(flat[::share])
        for rows in contents.slabs():
            _store(tensors["weight"], rows.start * K, contents.qdata[0].read(rows).flatten())
        return self, tensors
