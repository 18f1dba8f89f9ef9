"""`nf4`: bitsandbytes' 4-bit NormalFloat. Blocks run through the flattened matrix, across rows.

weight                                uint8 [ceil(N K / 2), 1]  the even weight in the high nibble
weight.absmax                         float32 [blocks]
weight.quant_map                      float32 [16]              the levels
weight.quant_state.bitsandbytes__nf4  uint8                     JSON: block size, dtype and shape

Nested scales are read, and become plain ones.
"""

import json
from typing import Any

import torch

from weightpress.autotune.space import Job
from weightpress.bits import cdiv, same_bits
from weightpress.errors import InputError
from weightpress.formats.common.packer import Packer
from weightpress.formats.common.quantized import QuantizedFormat
from weightpress.formats.common.validation import require_names, require_options, require_specs
from weightpress.quant.elements import NF4
from weightpress.quant.granularity import FlatBlocks
from weightpress.quant.scheme import QParams, Scheme
from weightpress.quant.weight import QuantizedWeight, StoredCodes
from weightpress.specs import FLOATS, Spec, Tensors, dtype_name

STATE, LEVELS = "weight.quant_state.bitsandbytes__nf4", "weight.quant_map"
NESTED = ("weight.nested_absmax", "weight.nested_quant_map")
_SIZES = tuple(32 << shift for shift in range(8))
_ZERO = 7  # the code that pads an odd count
_TINY = 1e-38  # the least scale that bitsandbytes divides by


def read_state(stored: torch.Tensor) -> dict[str, Any]:
    """The JSON object in the tensor `STATE`."""
    try:
        plain = stored.dtype == torch.uint8 and stored.ndim == 1
        state = json.loads(bytes(stored.tolist())) if plain else None
    except (ValueError, RecursionError):
        state = None
    if not isinstance(state, dict):
        raise InputError(f"{STATE} must be the bytes of a JSON object")
    return state


class Nf4Scheme(Scheme):
    """The scale is the largest magnitude. The hint marks a short last block."""

    def choose_qparams(self, weight: torch.Tensor) -> QParams:
        scales, short = self.granularity.abs_max(weight).float(), None
        if weight.numel() % (self.granularity.columns or 1):
            scales[:, -1].clamp_(min=_TINY)
            short = torch.zeros_like(scales, dtype=torch.bool)
            short[:, -1] = True
        return QParams(Spec.of(weight), scales, hint=short)

    def _quantize(self, w: torch.Tensor, qparams: QParams) -> torch.Tensor:
        """bitsandbytes multiplies by the scale's reciprocal, but divides in a short block."""
        scales = qparams.scales.float().clamp(min=_TINY)
        scaled = w.float() * (torch.ones_like(scales) / scales)
        if qparams.hint is not None:
            scaled = torch.where(qparams.hint, w.float() / scales, scaled)
        return self.element.to_codes(scaled)


class Nf4Packer(Packer):
    scale_name = "weight.absmax"
    scale_dtypes = ()

    @property
    def state(self) -> bytes:
        """The JSON, written out because `json.dumps` would break a compiled graph."""
        (N, K), size = self.weight.shape, self.scheme.granularity.columns
        dense = f'"dtype": "{dtype_name(self.weight.dtype)}", "shape": [{N}, {K}]'
        return f'{{"quant_type": "nf4", "blocksize": {size}, {dense}}}'.encode()

    def specs(self) -> dict[str, Spec]:
        return {
            "weight": Spec((cdiv(self.weight.numel, 2), 1), torch.uint8),
            self.scale_name: Spec(self.table_shape[1:], torch.float32),
            LEVELS: Spec((16,), torch.float32),
            STATE: Spec((len(self.state),), torch.uint8),
        }

    def write_codes(self, tensors: Tensors, rows: slice, cols: slice, codes: torch.Tensor) -> None:
        start, codes = rows.start * self.weight.shape[1] + cols.start, codes.flatten()
        stored = tensors["weight"][start // 2 :, 0]
        if start % 2:  # the tile before this one wrote the first byte's high nibble
            codes = torch.cat([stored[:1] >> 4, codes])
        codes = torch.nn.functional.pad(codes, (0, len(codes) % 2), value=_ZERO)
        stored[: len(codes) // 2] = codes[::2] << 4 | codes[1::2]

    def read_codes(self, tensors: Tensors, rows: slice, cols: slice) -> torch.Tensor:
        start, width = rows.start * self.weight.shape[1] + cols.start, cols.stop - cols.start
        count = (rows.stop - rows.start) * width
        pairs = tensors["weight"][start // 2 : cdiv(start + count, 2)]
        return torch.cat([pairs >> 4, pairs & 15], 1).flatten()[start % 2 :][:count].view(-1, width)

    def write_qparams(self, tensors: Tensors, qparams: QParams) -> None:
        tensors[self.scale_name].copy_(qparams.scales[0])
        tensors[LEVELS] = tensors[LEVELS].new_tensor(NF4.levels)
        tensors[STATE] = tensors[STATE].new_tensor(list(self.state))

    def read_qparams(self, tensors: Tensors) -> QParams:
        return QParams(self.weight, tensors[self.scale_name][None])

    def stored_codes(self, tensors: Tensors) -> StoredCodes:
        from weightpress.kernels.codecs.nf4 import position

        return StoredCodes(tensors["weight"], 4, 0, self.weight.shape[1], position)


class Nf4(QuantizedFormat):
    block_size: int = 64

    name = "nf4"
    variants = ({}, {"block_size": 1024})

    def __post_init__(self) -> None:
        require_options(self, block_size=_SIZES)

    @property
    def scheme(self) -> Scheme:
        return Nf4Scheme(NF4, FlatBlocks(1, self.block_size))

    def packer(self, weight: Spec) -> Nf4Packer:
        return Nf4Packer(self.scheme, weight)

    def validate(self, tensors: Tensors, weight: Spec) -> Tensors:
        specs, nested = self.specs(weight), any(name in tensors for name in NESTED)
        require_names(self, tensors, [*specs, *NESTED] if nested else specs)
        state, tensors = read_state(tensors[STATE]), dict(tensors)
        wanted = {"quant_type": "nf4", "blocksize": self.block_size, "shape": list(weight.shape)}
        for key, value in wanted.items():
            if state.get(key) != value:
                raise InputError(f"{self}: {STATE} says {key} {state.get(key)!r}, not {value!r}")
        codes = tensors["weight"]
        if codes.dtype in FLOATS and codes.shape[1:] == (1,):  # bnb_4bit_quant_storage
            tensors["weight"] = codes.view(torch.uint8).view(-1, 1)
        if nested:
            tensors[Nf4Packer.scale_name] = self._unnested(tensors, state, weight)
        tensors[STATE] = tensors[STATE].new_tensor(list(self.packer(weight).state))
        tensors = {name: tensors[name] for name in specs}
        require_specs(self, tensors, specs, weight)
        if not torch.equal(tensors[LEVELS], tensors[LEVELS].new_tensor(NF4.levels)):
            raise InputError(f"{self}: {LEVELS} does not hold nf4's levels")
        return tensors

    def _unnested(self, tensors: Tensors, state: dict[str, Any], weight: Spec) -> torch.Tensor:
        """The fp32 scales of a file that quantized them to 8 bits."""
        size, offset = state.get("nested_blocksize"), state.get("nested_offset")
        if type(size) is not int or size not in _SIZES or not isinstance(offset, int | float):
            raise InputError(f"{self}: {STATE} needs a nested_blocksize and a nested_offset")
        blocks = cdiv(weight.numel, self.block_size)
        specs = {
            Nf4Packer.scale_name: Spec((blocks,), torch.uint8),
            NESTED[0]: Spec((cdiv(blocks, size),), torch.float32),
            NESTED[1]: Spec((256,), torch.float32),
        }
        require_specs(self, {name: tensors[name] for name in specs}, specs, weight)
        codes, largest, levels = (tensors[name] for name in specs)
        largest = largest.repeat_interleave(size)[:blocks]
        return levels[codes.int()] * largest + levels.new_tensor(offset)

    def encoder(self, weight: torch.Tensor) -> Job[Tensors]:
        from weightpress.kernels.codecs import nf4

        return nf4.encoder(weight, self.block_size, self.packer(Spec.of(weight)).state)

    def decoder(self, tensors: Tensors, out: torch.Tensor) -> Job[torch.Tensor]:
        from weightpress.kernels.codecs import nf4

        return nf4.decoder(tensors, self.block_size, out)

    def to_quantized(self, tensors: Tensors, weight: Spec, use_kernels: bool) -> QuantizedWeight:
        # A scale that is one of the weights is exact in their dtype, which the matmul prefers.
        scales = tensors[Nf4Packer.scale_name]
        if same_bits(scales.to(weight.dtype).float(), scales):
            tensors = tensors | {Nf4Packer.scale_name: scales.to(weight.dtype)}
        return super().to_quantized(tensors, weight, use_kernels)
