"""What the formats in `paddle` share: their options, their rounding and the reference."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import torch

from weightpress.autotune.space import Job
from weightpress.bits import cdiv, round_into
from weightpress.errors import InputError
from weightpress.formats.base import Format, Shape, Spec, Tensors
from weightpress.formats.common.paddle_layouts import ROWS, PaddleLayout, tiles
from weightpress.formats.common.quantized import Quantized
from weightpress.formats.int_packed import WIDTHS
from weightpress.quant.weight import QData, QuantizedWeight, regular_groups

if TYPE_CHECKING:
    from weightpress.kernels.codecs.paddle.layout import PaddleParams
    from weightpress.kernels.gemm.repack import StoredCodes

HALVES = (torch.bfloat16, torch.float16)


@dataclass(frozen=True, kw_only=True)
class PaddleFormat(Quantized):
    """Symmetric codes, each stored as `(code + bias) mod 2**bits` where `layout` puts it."""

    arch: int = 80
    group_size: int | None = None
    rounding: str = "cpu"

    scale_name = "scale"
    bits: ClassVar[int]
    bias: ClassVar[int]
    _arches: ClassVar[tuple[int, ...]] = (70, 75, 80, 86, 89, 90, 100)

    def __post_init__(self) -> None:
        self._require_choice("arch", self._arches)
        self._require_choice("group_size", (None, 64, 128))
        self._require_choice("rounding", ("cpu", "cuda"))

    @property
    def layout(self) -> str:
        """The order of the codes, as `kernels.paddle.position` names it."""
        return "sm70" if self.arch == 70 else "sm75"

    @property
    def storage(self) -> PaddleLayout:
        return PaddleLayout(self.layout, self.bits, self.bias)

    def codes(self, tensors: Tensors, rows: slice, cols: slice) -> torch.Tensor:
        """The signed codes of `weight[rows, cols]`, as int8. The slices have no step."""
        weight, N = tensors["weight"], tensors["scale"].shape[-1]
        K = weight.numel() * 8 // self.bits // max(N, 1)
        down, across = range(N)[rows], range(K)[cols]
        if not (len(down) and len(across)):
            return weight.new_empty(len(down), len(across))
        rows, cols = slice(down.start, down.stop), slice(across.start, across.stop)
        return self.storage.read(weight, K, rows, cols)

    def _label(self, N: int, K: int) -> Shape:
        """The shape that Paddle gives the buffer of codes."""
        return N * self.bits // 8, K

    def _scale_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype

    def check(self, weight: Spec) -> None:
        if len(weight.shape) != 2 or weight.dtype not in HALVES:
            raise InputError(
                f"{self.name} needs a 2-D weight [N, K] in bfloat16 or float16, got {weight}"
            )
        for axis, size, step in zip("NK", weight.shape, (ROWS, self.storage.block), strict=True):
            if size % step:
                raise InputError(
                    f"{self.name} with arch {self.arch} needs {axis} to be a multiple of {step}, "
                    f"got {axis} = {size}"
                )

    def fit(self, weight: Spec) -> Spec:
        (N, K), block = weight.shape, self.storage.block
        dtype = weight.dtype if weight.dtype in HALVES else torch.float16
        return Spec((cdiv(N, ROWS) * ROWS, cdiv(K, block) * block), dtype)

    def specs(self, weight: Spec) -> dict[str, Spec]:
        N, K = weight.shape
        scales = (cdiv(K, self.group_size), N) if self.group_size else (N,)
        return {
            "weight": Spec(self._label(N, K), torch.int8),
            "scale": Spec(scales, self._scale_dtype(weight.dtype)),
        }

    def validate(self, tensors: Tensors, weight: Spec) -> Tensors:
        scale = tensors.get("scale")
        if scale is not None and scale.dtype in HALVES:
            weight = weight._replace(dtype=scale.dtype)
        self._require_specs(tensors, self.specs(weight), weight)
        return tensors

    def encode(self, weight: torch.Tensor) -> Tensors:
        N, K = weight.shape
        specs = self.specs(Spec.of(weight))
        largest = self._largest(weight)
        most = weight.new_full((1,), (1 << (self.bits - 1)) - 1, dtype=torch.float32)
        scale = (largest.float() / most).to(specs["scale"].dtype)
        if K and self.rounding == "cpu" and not self.group_size:
            # Paddle starts its search for the largest from the first weight, sign of zero included.
            scale = torch.where(largest == 0, weight[:, 0], scale)

        codes = weight.new_empty(specs["weight"].shape, dtype=torch.int8)
        for rows, cols in tiles(N, K, weight.device):
            a, s = self._spread(largest, rows, cols), self._spread(scale, rows, cols)
            self.storage.write(codes, K, rows, cols, self._quantize(weight[rows, cols], a, s))
        return {"weight": codes, "scale": scale.view(specs["scale"].shape)}

    def _largest(self, weight: torch.Tensor) -> torch.Tensor:
        """[groups, N]: the largest magnitude under each scale."""
        N, K = weight.shape
        largest = weight.new_zeros(cdiv(K, self.group_size) if self.group_size else 1, N)
        for rows, cols in tiles(N, K, weight.device):
            sizes, span = weight[rows, cols].abs(), self.group_size or cols.stop - cols.start
            sizes = torch.nn.functional.pad(sizes, (0, -sizes.shape[1] % span))
            known = largest[self._groups(cols), rows]
            known.copy_(torch.maximum(known, sizes.reshape(len(sizes), -1, span).amax(2).T))
        return largest

    def _quantize(self, w: torch.Tensor, a: torch.Tensor, s: torch.Tensor) -> torch.Tensor:
        """The codes of weights `w` under largest magnitudes `a` and scales `s`."""
        most = (1 << (self.bits - 1)) - 1
        if self.rounding == "cpu":
            ratio = w.float() / s
            if self.bits == 4:
                ratio = ratio.nan_to_num(-most, -most, -most)
        elif self.bits == 4 and self.arch == 70:
            ratio = w.float() * (torch.ones_like(s) / s)
        else:
            ratio = w.float() / a * most
        ratio = ratio.nan_to_num(most if self.bits == 8 else 0).clamp(-most, most)
        whole = ratio.trunc()
        return (whole + (2 * (ratio - whole)).trunc()).to(torch.int8)  # ties away from zero

    def decode(self, tensors: Tensors, out: torch.Tensor) -> None:
        scale = tensors["scale"].view(-1, len(out))
        for rows, cols in tiles(out.shape[0], out.shape[1], out.device):
            values = self.codes(tensors, rows, cols).float() * self._spread(scale, rows, cols)
            round_into(out[rows, cols], values)

    def _groups(self, cols: slice) -> slice:
        size = self.group_size
        return slice(cols.start // size, cdiv(cols.stop, size)) if size else slice(0, 1)

    def _spread(self, table: torch.Tensor, rows: slice, cols: slice) -> torch.Tensor:
        """Each weight's entry of a table [groups, N], in fp32 and broadcastable to its tile."""
        entries = table[self._groups(cols), rows].T.float()
        if not self.group_size:
            return entries
        return entries.repeat_interleave(self.group_size, 1)[:, : cols.stop - cols.start]

    def to_quantized(self, tensors: Tensors, weight: Spec, kernels: bool) -> QuantizedWeight:
        (N, K), scale = weight.shape, tensors["scale"]

        def read(rows: slice) -> torch.Tensor:
            return self.codes(tensors, rows, slice(0, K)).view(torch.uint8) & ((1 << self.bits) - 1)

        def source() -> "StoredCodes":
            from weightpress.kernels.codecs.paddle.layout import position
            from weightpress.kernels.gemm.repack import StoredCodes

            data = tensors["weight"].view(torch.uint8)
            return StoredCodes(data, self.bits, -self.bias, K, position, self.layout)

        scales = scale.view(-1, N).T if scale.numel() else scale.new_ones(N, 1)
        element, qdata = f"int{self.bits}", (QData(read, source),)
        groups = regular_groups(K, self.group_size)
        return QuantizedWeight("plain", element, N, K, scale.device, qdata, scales, groups=groups)

    def from_quantized(self, contents: QuantizedWeight) -> tuple[Format, Tensors]:
        assert contents.scales is not None
        weight = Spec((contents.N, contents.K), contents.scales.dtype)
        scales = contents.regular(contents.scales, self.group_size)
        if scales is None or self.fit(weight) != weight:
            return WIDTHS[self.bits](group_size=self.group_size).from_quantized(contents)
        specs = self.specs(weight)
        codes = scales.new_empty(specs["weight"].shape, dtype=torch.int8)
        for rows in contents.slabs():
            self.storage.write(codes, contents.K, rows, slice(0, contents.K), contents.codes(rows))
        return self, {"weight": codes, "scale": scales.T.reshape(specs["scale"].shape).contiguous()}

    def scheme(self) -> "PaddleParams":
        """The format as its kernels see it."""
        from weightpress.kernels.codecs.paddle.layout import PaddleParams

        return PaddleParams(self.name, self.layout, self.bits, self.bias, self.group_size)

    def encoder(self, weight: torch.Tensor) -> Job[Tensors]:
        from weightpress.kernels.codecs.paddle.encode import encoder

        def allocate() -> Tensors:
            return self._allocate(Spec.of(weight), weight.device)

        return encoder(self.scheme(), self.rounding, weight, allocate)

    def decoder(self, tensors: Tensors, out: torch.Tensor) -> Job[torch.Tensor]:
        from weightpress.kernels.codecs.paddle.decode import decoder

        return decoder(self.scheme(), tensors, out)
