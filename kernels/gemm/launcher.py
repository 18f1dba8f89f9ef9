"""The host side of the fused matmul. All that can be is settled once, in a `GemmPlan`."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch

from weightpress.autotune.space import Config
from weightpress.kernels.common.launch import (
    Launcher,
    cdiv,
    current_machine,
    index_type,
    launch,
    power_of_two,
)
from weightpress.kernels.gemm import configs, workspace
from weightpress.kernels.gemm.activations import stage
from weightpress.kernels.gemm.kernel import expand, multiply
from weightpress.kernels.gemm.tile_decoder import BYTES, Decoder, decoder

Parts = tuple[Any, ...]  # `layouts.layout.PARTS`, with None for those that a layout lacks
Run = Callable[[torch.Tensor, torch.Tensor | None, list[torch.Tensor], Any], torch.Tensor]

_BYTE_DTYPES = {"int8": torch.int8, "fp8": torch.uint8}


class LayoutParams(NamedTuple):
    """A compute layout as the kernels see it. `ComputeLayout` explains the fields."""

    storage: str
    element: str
    group: int
    scale: str
    zeros: bool
    permuted: bool
    N: int
    K: int
    stored: int
    steps: int
    fast_scales: bool

    def decoder(self, dtype: torch.dtype, activations: str | None) -> Decoder:
        kind = (self.storage, self.element, self.group, self.scale, self.zeros, self.fast_scales)
        return decoder(*kind, str(dtype).removeprefix("torch."), activations)


def decode(weight: LayoutParams, parts: Parts, dtype: torch.dtype) -> torch.Tensor:
    """The dense [N, K]. The weight must not be empty."""
    out: torch.Tensor = parts[0].new_empty((weight.N, weight.K), dtype=dtype)
    args = (out, *parts, weight.N, weight.K, weight.stored, weight.steps)
    programs = cdiv(weight.N, 64) * weight.steps
    with torch.cuda.device(out.device) if out.is_cuda else nullcontext():
        exact = weight.decoder(torch.float32, None)
        launch(expand, programs, args, DECODER=exact, ROWS=64, num_warps=4)
    return out


class Experts(NamedTuple):
    """A weight's rows as those of several, each padded to a multiple of 16."""

    number: int
    N: int


class Product:
    """One weight's layout, with activations of one dtype and quantization."""

    def __init__(
        self,
        weight: LayoutParams,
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
            and (weight.element, self.kind, weight.zeros) in BYTES
        )
        self.decoder = weight.decoder(dtype, self.kind if self.bytes else None)
        self.x_bytes = 1 if self.bytes else dtype.itemsize
        self.sources = [multiply, stage, self.decoder]

    def task(self, M: int) -> configs.Task:
        weight = self.weight
        bits = 4 * self.decoder.WORDS
        codes = {"plain": 16 * bits, "2:4": 8 * bits + 16, "bitmask": 32 * bits + 96}
        codes["lossless"] = 12 * bits + 16
        entries = (weight.scale != "") + (weight.scale == "float32") + weight.zeros
        slots = 128 // weight.group if weight.group else 1
        task = configs.Task(
            M=M,
            rows=weight.stored,
            steps=weight.steps,
            code_bits=bits,
            row_bytes=codes[weight.storage] + 8 * entries * slots,
            gathers=weight.storage == "bitmask",
            crowded=weight.zeros or self.decoder.pair is None,
            x_bytes=self.x_bytes,
            two_sums=self.bytes and (self.kind == "fp8" or weight.group > 0),
            may_decode=self.kind is None,
            may_scale_late=weight.group == 128 and not self.bytes and self.decoder.wide is None,
            machine=self.machine,
        )
        if self.experts is None:
            return task
        busy = min(self.experts.number, M)
        each = max(power_of_two(cdiv(M, busy)), 16)
        return task._replace(M=each, rows=self.experts.N, may_decode=False, busy=busy)


class GemmPlan:
    """A product under one schedule, for any M of a bucket. Nothing in it may be empty.

    `regular` says that x is aligned to 16 bytes and has contiguous rows of whole octets, under
    2**22 elements apart.
    """

    def __init__(self, product: Product, config: Config, bucket: int, regular: bool) -> None:
        self._product, self._config, self._regular = product, config, regular
        self._few = bucket <= min(config.get("TOKENS", 0), 64)
        self._experts, self._N = product.experts or (0, product.weight.N)
        self._multiply = Launcher(
            multiply,
            DECODER=product.decoder,
            EXPERTS=self._experts,
            LISTED=power_of_two(self._experts + 1),
            STAGES=config.get("num_stages"),
            INDEX=index_type(256 * 128 * product.weight.steps, ()),
            X_BLOCKS=product.bytes and product.blocks,
            **{"LATE": 0, **config},
        )
        self._width = min(power_of_two(128 * product.weight.steps), 4096)
        self._stage = self._stager()

    def bind(self, like: torch.Tensor, spread: Callable[[Any], Parts]) -> Run:
        """The function of x, the bias, the weight and the experts' ends, for an x like this one.

        That is [M, K], or else contiguous. The bias and the ends are contiguous. `spread` makes
        `Parts` of the weight's tensors and a None after them.
        """
        if self._config == configs.DECODE_FIRST:
            return lambda x, bias, tensors, _: self._decode_first(x, bias, spread((*tensors, None)))
        product, weight, multiply = self._product, self._product.weight, self._multiply
        index, shape, M = like.get_device(), (*like.shape[:-1], self._N), like.shape[:-1].numel()
        pitch, stride = like.stride() if like.ndim == 2 else (weight.K, 1)
        octets, copy = weight.K // 8 if weight.K % 128 else None, None
        if product.kind is not None or weight.permuted or not self._regular:
            copy = self._bind_stage(M, pitch, stride, like.dtype)
            pitch, octets = 128 * weight.steps, None
        pitch = pitch * product.x_bytes >> 4

        rows, tokens, splits = (self._config[name] for name in ("ROWS", "TOKENS", "SPLITS"))
        columns = None if self._few else cdiv(M, tokens)
        if self._experts:  # each, and the tokens of none, may leave a tile partly filled
            columns = (M + min(self._experts + 1, M) * (tokens - 1)) // tokens
        tiles = cdiv(self._N, rows) * (columns or 1)
        programs, sizes = tiles * splits, (self._N, octets, weight.stored, weight.steps)

        def run(x: torch.Tensor, bias: Any, tensors: list[torch.Tensor], ends: Any) -> torch.Tensor:
            if index >= 0 and index != torch._C._cuda_getDevice():
                with torch.cuda.device(index):
                    return run(x, bias, tensors, ends)
            y, stream = x.new_empty(shape), workspace.stream_of(index)
            parts, scales, counters, sums = spread((*tensors, None)), None, None, None
            if copy is not None:
                x, scales = copy(x, parts[-1], stream)
            if splits > 1:
                counters, sums = workspace.borrow(index, stream, tiles, programs * rows * tokens)
            args = (x, scales, bias, y, sums, counters, M, pitch, ends, columns)
            multiply(programs, stream, args + parts[:-1] + sizes)
            return y

        return run

    def _decode_first(self, x: torch.Tensor, bias: Any, parts: Parts) -> torch.Tensor:
        dense = decode(self._product.weight, parts, x.dtype)
        return torch.nn.functional.linear(x, dense, bias)

    def _stager(self) -> Launcher:
        product = self._product
        kind = (product.weight.element, str(product.kind), product.weight.zeros)
        return Launcher(
            stage,
            UNIT=8 if self._regular else 1,
            KIND=product.kind,
            BLOCKS=product.blocks,
            SHUFFLE=BYTES[kind].order if product.bytes else None,
            WIDTH=self._width,
            num_warps=max(self._width // 512, 1),
        )

    def _bind_stage(
        self, M: int, pitch: int, stride: int, dtype: torch.dtype
    ) -> Callable[[torch.Tensor, Any, int], tuple[torch.Tensor, torch.Tensor | None]]:
        product, K, steps = self._product, self._product.weight.K, self._product.weight.steps
        dtype = _BYTE_DTYPES[str(product.kind)] if product.bytes else dtype
        count = steps * M if product.blocks else M
        shares = min(cdiv(128 * steps, self._width), cdiv(product.machine.processors, M))
        # Triton specializes on the strides and alignment of an irregular x.
        launcher, pitch = (self._stage, pitch >> 3) if self._regular else (self._stager(), pitch)

        def copy(x: torch.Tensor, order: Any, stream: int) -> tuple[torch.Tensor, Any]:
            staged = x.new_empty(M * 128 * steps, dtype=dtype)
            scales = x.new_empty(count, dtype=torch.float32) if product.bytes else None
            args = (x, staged, scales, M, pitch, stride, order, K, steps, shares)
            launcher(M * shares, stream, args)
            return staged, scales

        return copy
