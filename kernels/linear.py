"""The host side of the fused matmul. All that can be is settled once, in a `Plan`."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from weightpress.autotune.space import Config
from weightpress.kernels import counters, schedules
from weightpress.kernels.launch import (
    Launcher,
    cdiv,
    current_machine,
    index_type,
    launch,
    power_of_two,
)
from weightpress.kernels.matmul import expand, multiply
from weightpress.kernels.stage import stage
from weightpress.kernels.weight_tile import BYTES, Decoder, decoder

Parts = Sequence[Any]  # `layouts.layout.PARTS`, with None for those that a layout lacks

_BYTE_DTYPES = {"int8": torch.int8, "fp8": torch.uint8}


class Weight(NamedTuple):
    """A compute layout as the kernels see it. `layouts.layout.Layout` explains the fields."""

    storage: str
    element: str
    group: int
    scale: str
    zeros: bool
    ordered: bool
    N: int
    K: int
    stored: int
    steps: int
    usual: bool

    def decoder(self, dtype: torch.dtype, activations: str | None = None) -> Decoder:
        kind = (self.storage, self.element, self.group, self.scale, self.zeros, self.usual)
        return decoder(*kind, str(dtype).removeprefix("torch."), activations)


def decode(weight: Weight, parts: Parts, dtype: torch.dtype) -> torch.Tensor:
    """The dense [N, K]. The weight must not be empty."""
    out: torch.Tensor = parts[0].new_empty((weight.N, weight.K), dtype=dtype)
    args = (out, *parts, weight.N, weight.K, weight.stored, weight.steps)
    programs = cdiv(weight.N, 64) * weight.steps
    launch(expand, programs, args, DECODER=weight.decoder(torch.float32), ROWS=64, num_warps=4)
    return out


class Experts(NamedTuple):
    """A weight's rows as those of several, each padded to a multiple of 16."""

    number: int
    N: int


class Product:
    """One weight's layout, with activations of one dtype and quantization."""

    def __init__(
        self,
        weight: Weight,
        dtype: torch.dtype,
        activations: str | None,
        experts: Experts | None = None,
    ) -> None:
        self.experts = experts
        self.weight, self.dtype, self.machine = weight, dtype, current_machine()
        self.kind = activations and activations.removesuffix("-block")
        self.blocks = self.kind != activations
        # Where the 8-bit tensor cores cannot serve, the rounded activations travel as floats.
        self.bytes = (
            self.kind is not None
            and weight.group not in (8, 16)
            and weight.scale != "e8m0"
            and (self.kind == "int8" or self.machine.fp8)
            and (not weight.zeros or (weight.element, self.kind) == ("int4", "int8"))
        )
        self.decoder = weight.decoder(dtype, self.kind if self.bytes else None)
        self.x_bytes = 1 if self.bytes else dtype.itemsize
        self.sources = [multiply, stage, self.decoder]

    def task(self, M: int) -> schedules.Task:
        weight = self.weight
        bits = 4 * self.decoder.WORDS
        codes = {"plain": 16 * bits, "2:4": 8 * bits + 16, "bitmask": 32 * bits + 96}
        codes["lossless"] = 12 * bits + 16
        entries = (weight.scale != "") + (weight.scale == "float32") + weight.zeros
        task = schedules.Task(
            M,
            weight.stored,
            weight.steps,
            bits,
            codes[weight.storage] + 8 * entries * (128 // weight.group if weight.group else 1),
            weight.storage == "bitmask",
            weight.zeros,
            self.x_bytes,
            self.bytes and (self.kind == "fp8" or weight.group > 0),
            self.kind is None,
            weight.group == 128 and not self.bytes and self.decoder.wide is None,
            self.machine,
        )
        if self.experts is None:
            return task
        busy = min(self.experts.number, M)
        each = max(power_of_two(cdiv(M, busy)), 16)
        return task._replace(M=each, rows=self.experts.N, may_decode=False, busy=busy)


class Plan:
    """Runs a product under one schedule, for any M of a bucket. Nothing in it may be empty.

    `regular` says that x is aligned to 16 bytes and has contiguous rows of whole octets, under
    2**22 elements apart.
    """

    def __init__(self, product: Product, config: Config, bucket: int, regular: bool) -> None:
        weight = self._weight = product.weight
        self._product, self._regular, self._x_bytes = product, regular, product.x_bytes
        self._tile = [config.get(name, 0) for name in ("ROWS", "TOKENS", "SPLITS")]
        self._few = bucket <= min(self._tile[1], 64)
        self._decodes = config == schedules.DECODE_FIRST
        self._staged = product.kind is not None or weight.ordered or not regular
        octets = None if self._staged or weight.K % 128 == 0 else weight.K // 8
        self._experts, N = product.experts or (0, weight.N)
        self._sizes = (N, octets, weight.stored, weight.steps)
        self._multiply = Launcher(
            multiply,
            DECODER=product.decoder,
            EXPERTS=self._experts,
            LISTED=power_of_two(self._experts + 1),
            STAGES=config.get("num_stages"),
            INDEX=index_type(256 * 128 * weight.steps, ()),
            X_BLOCKS=product.bytes and product.blocks,
            **{"LATE": 0, **config},
        )
        self._width = min(power_of_two(128 * weight.steps), 4096)
        self._stage = self._stager()

    def __call__(
        self,
        x: torch.Tensor,
        bias: torch.Tensor | None,
        parts: Parts,
        ends: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """`x` is [M, K], or else contiguous. `bias` and `ends` are contiguous."""
        if self._decodes:
            dense = decode(self._weight, parts, x.dtype)
            return torch.nn.functional.linear(x, dense, None if bias is None else bias.to(x.dtype))
        (*leading, K), N, index = x.shape, self._sizes[0], x.get_device()
        M, stream = math.prod(leading), counters.stream_of(index)
        pitch, stride = x.stride() if len(leading) == 1 else (K, 1)
        y = x.new_empty((*leading, N))
        scales = partials = tallies = None
        if self._staged:
            x, scales = self._stage_input(x, M, pitch, stride, parts[-1], stream)
            pitch = x.shape[1]
        rows, tokens, splits = self._tile
        columns = None if self._few else -(-M // tokens)
        if ends is not None:  # each expert, and the tokens of none, may leave a tile partly filled
            columns = (M + min(self._experts + 1, M) * (tokens - 1)) // tokens
        tiles = -(-N // rows) * (columns or 1)
        if splits > 1:
            partials = y.new_empty(tiles * splits * rows * tokens, dtype=torch.float32)
            tallies = counters.borrow(index, stream, tiles)
        args = (x, scales, bias, y, partials, tallies, M, pitch * self._x_bytes >> 4, ends, columns)
        self._multiply(tiles * splits, stream, *args, *parts[:-1], *self._sizes)
        return y

    def _stager(self) -> Launcher:
        product = self._product
        return Launcher(
            stage,
            UNIT=8 if self._regular else 1,
            KIND=product.kind,
            BLOCKS=product.blocks,
            SHUFFLE=BYTES[self._weight.element, str(product.kind)].order if product.bytes else None,
            WIDTH=self._width,
            num_warps=max(self._width // 512, 1),
        )

    def _stage_input(
        self, x: torch.Tensor, M: int, pitch: int, stride: int, order: Any, stream: int
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        product, K, steps = self._product, self._weight.K, self._weight.steps
        dtype, scales = x.dtype, None
        if product.bytes:
            dtype = _BYTE_DTYPES[str(product.kind)]
            scales = x.new_empty((steps, M) if product.blocks else M, dtype=torch.float32)
        staged = x.new_empty((M, 128 * steps), dtype=dtype)
        shares = min(cdiv(128 * steps, self._width), cdiv(product.machine.processors, M))
        # Triton specializes on the strides and alignment of an irregular x, which may change.
        run, pitch = (self._stage, pitch >> 3) if self._regular else (self._stager(), pitch)
        run(M * shares, stream, x, staged, scales, M, pitch, stride, order, K, steps, shares)
        return staged, scales
