"""The host side of the fused matmul.

A small matmul runs for less time than Python takes to plan it, so the work is done in stages:

    GemmSpec        once for a layout, a dtype and a kind of activations: picks the tile decoder
    GemmPlan        once for a configuration and a bucket of M: holds the compiled kernels
    GemmPlan.bind   once for a shape and strides of x: computes the grid
    the Runner      on every call: allocates y and launches
"""

import operator
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch

from weightpress.autotune.space import Config
from weightpress.bits import cdiv
from weightpress.kernels.common import launch
from weightpress.kernels.common.launch import FastLauncher, index_type, next_power_of_2
from weightpress.kernels.gemm import configs, workspace
from weightpress.kernels.gemm.activations import copy_activations
from weightpress.kernels.gemm.gemv import fused_gemv
from weightpress.kernels.gemm.kernel import dequantize_weight, fused_matmul
from weightpress.kernels.gemm.layout import TENSOR_NAMES, ComputeLayout, Runner
from weightpress.kernels.gemm.tile_decoder import make_decoder


def decode(layout: ComputeLayout, tensors: list[torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
    """Dequantize a weight, which must not be empty, to a dense [N, K]."""
    out = tensors[0].new_empty((layout.N, layout.K), dtype=dtype)
    pointers = map(layout.named(tensors).get, TENSOR_NAMES)
    args = (out, *pointers, layout.N, layout.K, layout.stored, layout.k_tiles)
    programs, exact = cdiv(layout.N, 64) * layout.k_tiles, make_decoder(layout, torch.float32, None)
    with torch.cuda.device(out.device) if out.is_cuda else nullcontext():
        launch.launch(dequantize_weight, programs, args, DECODER=exact, ROWS=64, num_warps=4)
    return out


class GemmSpec:
    """A matmul apart from M and the configuration.

    For a stack of `experts`, `N` counts the rows of one expert. For a single weight, `experts` is 0
    and `N` is the layout's.
    """

    def __init__(
        self,
        layout: ComputeLayout,
        dtype: torch.dtype,
        activations: str | None,
        experts: int,
        N: int,
    ) -> None:
        self.layout, self.experts, self.N = layout, experts, N
        self.gpu = launch.device_properties()
        self.x_kind = activations and activations.removesuffix("-block")  # "int8", "fp8" or None
        self.x_block_scales = self.x_kind != activations
        supported = self.x_kind == "int8" or self.gpu.fp8
        self.decoder = make_decoder(layout, dtype, self.x_kind if supported else None)
        # Where the 8-bit tensor cores cannot serve, x is rounded to 8 bits and scaled back.
        self.mma_8bit = self.decoder.quad is not None
        byte = torch.int8 if self.x_kind == "int8" else torch.uint8
        self.x_dtype = byte if self.mma_8bit else dtype  # as the matmul reads x
        self.sources = [fused_matmul, fused_gemv, copy_activations, self.decoder]

    def problem(self, M: int) -> configs.GemmProblem:
        layout, decoder = self.layout, self.decoder
        bits, group_size = layout.element_type.bits, layout.group_size
        code_bytes = {"plain": 16 * layout.bits, "2:4": 8 * bits + 16, "bitmask": 32 * bits + 96}
        code_bytes["lossless"] = 12 * bits + 16
        if self.gpu.wgmma:  # there the gathered values are known to bypass shared memory
            code_bytes["bitmask"] = 32
        words = (layout.scale_type != "") + (layout.scale_type == "float32") + layout.has_zeros
        words += layout.has_offsets + (0 < layout.factor_bits and layout.block_size < 128)
        groups = 128 // group_size if group_size else 1
        problem = configs.GemmProblem(
            M=M,
            rows=layout.stored,
            k_tiles=layout.k_tiles,
            code_bits=bits,
            row_bytes=code_bytes[layout.storage] + 8 * words * groups,
            gathers=layout.storage == "bitmask",
            issue_bound=(layout.storage == "2:4" or layout.has_offsets) and bits == 4,
            register_heavy=layout.has_zeros or decoder.pair is None or layout.block_size > 0,
            two_level=layout.factor_bits > 0,
            x_bytes=self.x_dtype.itemsize,
            two_accumulators=self.mma_8bit and (self.x_kind == "fp8" or group_size > 0),
            may_decode=self.x_kind is None and not self.experts,
            may_scale_late=group_size == 128 and not self.mma_8bit and decoder.wide is None,
            may_gemv=self.x_kind is None and not self.experts and layout.storage == "plain",
            gpu=self.gpu,
        )
        if not self.experts:
            return problem
        active = min(self.experts, M)
        per_expert = next_power_of_2(cdiv(M, active))
        return problem._replace(M=per_expert, rows=self.N, active_experts=active)


class GemmPlan:
    """A `GemmSpec` under one configuration, for any M of a bucket. M, N and K must not be 0.

    `aligned` says that x starts on a 16-byte boundary, that its rows are contiguous and under 2**22
    elements apart, and that K and the row stride are multiples of 8. Any other x is copied first.
    """

    def __init__(self, spec: GemmSpec, config: Config, bucket: int, aligned: bool) -> None:
        self._spec, self._config, self._aligned = spec, config, aligned
        self._one_m_tile = bucket <= min(config.get("TOKENS", 8), 64)
        options: dict[str, Any] = {"LATE": 0, **config, **spec.gpu.overlap, "DECODER": spec.decoder}
        options["STAGES"] = config.get("num_stages")
        self._splits, self._gemv = options.pop("SPLITS", 1), options.pop("GEMV", 0)
        index = index_type(256 * 128 * spec.layout.k_tiles, ())
        if self._gemv:
            sizes = {"TOKENS": bucket, "WARPS": config["num_warps"]}
            self._matmul = FastLauncher(fused_gemv, INDEX=index, **sizes, **options)
        else:
            options["X_BLOCK_SCALES"] = spec.mma_8bit and spec.x_block_scales
            self._matmul = FastLauncher(fused_matmul, INDEX=index, EXPERTS=spec.experts, **options)
        self._copy_width = min(next_power_of_2(128 * spec.layout.k_tiles), 4096)
        self._copy = self._copy_launcher()

    def bind(self, like: torch.Tensor) -> Runner:
        """The function that multiplies any x with the shape, strides and alignment of `like`.

        `like` is [M, K], or else contiguous. The bias and the experts' ends must be contiguous.
        """
        spec, layout, matmul = self._spec, self._spec.layout, self._matmul
        if self._config == configs.DECODE_FIRST:
            linear = torch.nn.functional.linear
            return lambda x, bias, tensors, _: linear(x, decode(layout, tensors, x.dtype), bias)
        index, shape, M = like.get_device(), (*like.shape[:-1], spec.N), like.shape[:-1].numel()
        stride_m, stride_k = like.stride() if like.ndim == 2 else (layout.K, 1)
        k_vectors, copy = layout.K // 8 if layout.K % 128 else None, None
        if spec.x_kind is not None or layout.permuted or not self._aligned:
            copy = self._bind_copy(M, stride_m, stride_k)
            stride_m, k_vectors = 128 * layout.k_tiles, None
        x_stride = stride_m * spec.x_dtype.itemsize >> 4

        rows, tokens = self._config["ROWS"], self._config.get("TOKENS", 8)
        splits, gemv = self._splits, self._gemv
        m_tiles = None if self._one_m_tile else cdiv(M, tokens)
        if spec.experts:  # each expert, and the unrouted tokens, may leave a tile partly filled
            m_tiles = (M + min(spec.experts + 1, M) * (tokens - 1)) // tokens
        tiles = cdiv(spec.N, rows) * (m_tiles or 1)
        programs, sizes = tiles * splits, (spec.N, k_vectors, layout.stored, layout.k_tiles)
        grid = m_tiles, splits if splits > 1 else None
        # From the layout's tensors and a None after them, this picks an entry for each name.
        names = layout.names
        pick = operator.itemgetter(*(names.index(n) if n in names else -1 for n in TENSOR_NAMES))

        def run(x: torch.Tensor, bias: Any, tensors: list[torch.Tensor], ends: Any) -> torch.Tensor:
            if index >= 0 and index != torch._C._cuda_getDevice():
                with torch.cuda.device(index):
                    return run(x, bias, tensors, ends)
            y, stream = x.new_empty(shape), workspace.stream_of(index)
            weight, scales, counters, partials = pick((*tensors, None)), None, None, None
            if copy is not None:
                x, scales = copy(x, weight[-1], stream)  # `perm` is last, and only the copy uses it
            if splits > 1:
                floats = programs * rows * tokens
                counters, partials = workspace.borrow(index, stream, tiles, floats)
            if gemv:
                args: tuple[Any, ...] = (x, bias, y, M, x_stride)
            else:
                args = (x, scales, bias, y, partials, counters, M, x_stride, ends, *grid)
            matmul(programs, stream, args + weight[:-1] + sizes)
            return y

        return run

    def _copy_launcher(self) -> FastLauncher:
        return FastLauncher(
            copy_activations,
            UNIT=8 if self._aligned else 1,
            KIND=self._spec.x_kind,
            BLOCK_SCALES=self._spec.x_block_scales,
            X_ORDER=self._spec.decoder.X_ORDER,
            WIDTH=self._copy_width,
            num_warps=max(self._copy_width // 512, 1),
            **self._spec.gpu.overlap,
        )

    def _bind_copy(self, M: int, stride_m: int, stride_k: int) -> Callable[..., Any]:
        """The function that gives x as the matmul reads it, and its scales if it is 8-bit."""
        spec, K, k_tiles = self._spec, self._spec.layout.K, self._spec.layout.k_tiles
        scale_count = k_tiles * M if spec.x_block_scales else M
        per_token = min(cdiv(128 * k_tiles, self._copy_width), cdiv(spec.gpu.processors, M))
        # Triton specializes on the strides and alignment of an unaligned x, so none is shared.
        launcher = self._copy if self._aligned else self._copy_launcher()
        stride_m >>= 3 if self._aligned else 0

        def copy(x: torch.Tensor, perm: Any, stream: int) -> tuple[torch.Tensor, Any]:
            out = x.new_empty(M * 128 * k_tiles, dtype=spec.x_dtype)
            scales = x.new_empty(scale_count, dtype=torch.float32) if spec.mma_8bit else None
            args = (x, out, scales, M, stride_m, stride_k, perm, K, k_tiles, per_token)
            launcher(M * per_token, stream, args)
            return out, scales

        return copy
