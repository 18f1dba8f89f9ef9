"""Element types: what one stored code is, and what it is worth."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from weightpress.bits import INTEGERS
from weightpress.quant.nf4_levels import LEVELS


@dataclass(frozen=True)
class ElementType:
    """A float that torch has a dtype for. The subclasses cover integers and look-up tables.

    A *code* is one element in `dtype`. A *field* is a uint8 that holds a code's bits, or one byte
    of a wider code; `QuantizedWeight` and the compute layouts move fields.
    """

    name: str
    bits: int
    dtype: torch.dtype
    min: float  # the least value that a code stands for
    max: float

    def to_values(self, codes: torch.Tensor) -> torch.Tensor:
        """What the codes stand for, in fp32."""
        return codes.float()

    def to_codes(self, scaled: torch.Tensor) -> torch.Tensor:
        """The nearest codes, ties to even, saturating. May overwrite `scaled`."""
        # compressed-tensors adds a zero point of +0, which turns a quotient of -0.0 into +0.0.
        return scaled.masked_fill_(scaled == 0, 0).clamp_(self.min, self.max).to(self.dtype)

    def nearest(self, scaled: torch.Tensor) -> torch.Tensor:
        """What the nearest codes stand for. `scaled` is in fp32, and is left as it is."""
        return self.to_values(self.to_codes(scaled.clone()))

    def from_fields(self, fields: torch.Tensor) -> torch.Tensor:
        """Rows of fields as rows of codes, in new memory."""
        codes = fields.reshape(-1).clone().view(INTEGERS[self.dtype.itemsize])
        return codes.view(len(fields), -1).view(self.dtype)

    def to_fields(self, codes: torch.Tensor) -> torch.Tensor:
        return codes.contiguous().view(torch.uint8)

    @property
    def container(self) -> "ElementType":
        """The entry of `ELEMENTS` that holds these codes unchanged."""
        return self

    @property
    def code_range(self) -> range | None:
        """The valid codes, if they are integers."""
        return None


class IntegerType(ElementType):
    """Signed integers. Fields are in two's complement: a nibble up to 4 bits, else a byte."""

    def to_codes(self, scaled: torch.Tensor) -> torch.Tensor:
        return scaled.clamp_(self.min, self.max).round_().to(torch.int8)

    def nearest(self, scaled: torch.Tensor) -> torch.Tensor:
        return scaled.clamp(self.min, self.max).round_()

    def from_fields(self, fields: torch.Tensor) -> torch.Tensor:
        return super().from_fields(fields) if self.bits > 4 else (fields << 4).view(torch.int8) >> 4

    def to_fields(self, codes: torch.Tensor) -> torch.Tensor:
        return super().to_fields(codes) if self.bits > 4 else super().to_fields(codes) & 15

    @property
    def container(self) -> ElementType:
        return INT[4 if self.bits <= 4 else 8]

    @property
    def code_range(self) -> range:
        return range(int(self.min), int(self.max) + 1)


@dataclass(frozen=True)
class TableType(ElementType):
    """Codes are indices into `levels`."""

    levels: tuple[float, ...]

    @property
    def code_range(self) -> range:
        return range(len(self.levels))

    def _table(self, device: torch.device) -> torch.Tensor:
        return torch.tensor(self.levels, dtype=torch.float32, device=device)

    def to_values(self, codes: torch.Tensor) -> torch.Tensor:
        return self._table(codes.device)[codes.int()]

    def to_codes(self, scaled: torch.Tensor) -> torch.Tensor:
        """The nearest of ascending levels. Ties go to the lower level."""
        levels = self._table(scaled.device)
        midpoints = (levels[:-1] + levels[1:]) / 2
        return torch.bucketize(scaled.contiguous(), midpoints, out_int32=True).to(torch.uint8)


class IntegerTableType(TableType):
    """Levels that are integers, and so are found faster than by a search."""

    def to_codes(self, scaled: torch.Tensor) -> torch.Tensor:
        return self._by_halves(scaled, super().to_codes)

    def nearest(self, scaled: torch.Tensor) -> torch.Tensor:
        return self._by_halves(scaled, lambda x: self.to_values(TableType.to_codes(self, x)))

    def _by_halves(
        self, scaled: torch.Tensor, slow: Callable[[torch.Tensor], torch.Tensor]
    ) -> torch.Tensor:
        """All that lies above one multiple of 1/2, up to the next, has the same result."""
        halves = torch.arange(
            2 * self.min, 2 * self.max + 1, dtype=torch.float32, device=scaled.device
        )
        doubled = (scaled * 2).nan_to_num_().clamp_(2 * self.min, 2 * self.max).ceil_()
        index = doubled.sub_(2 * self.min).int().flatten()
        return slow(halves / 2).index_select(0, index).view(scaled.shape)


class E2M1Type(TableType):
    """A sign in bit 3, above the index of a magnitude."""

    def to_codes(self, scaled: torch.Tensor) -> torch.Tensor:
        """Ties go to the even code. Only values below zero get the sign, so -0.0 does not."""
        magnitude, codes = scaled.abs(), (scaled < 0).view(torch.uint8) << 3
        for i in range(7):
            tie = (self.levels[i] + self.levels[i + 1]) / 2
            codes += magnitude >= tie if i % 2 else magnitude > tie
        return codes

    def nearest(self, scaled: torch.Tensor) -> torch.Tensor:
        scaled = scaled.clamp(self.min, self.max)
        spacing = scaled.abs().div_(2).floor_().clamp_(0.5, 2)  # 0.5 below 2, 1 below 4, then 2
        return scaled.div_(spacing).round_().mul_(spacing)


def _integer(bits: int) -> IntegerType:
    return IntegerType(f"int{bits}", bits, torch.int8, -(1 << (bits - 1)), (1 << (bits - 1)) - 1)


def _float(name: str, dtype: torch.dtype) -> ElementType:
    info = torch.finfo(dtype)
    return ElementType(name, info.bits, dtype, info.min, info.max)


_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)

INT = {bits: _integer(bits) for bits in range(2, 9)}
E2M1 = E2M1Type("e2m1", 4, torch.uint8, -6.0, 6.0, (*_E2M1, *(-level for level in _E2M1)))
NF4 = TableType("nf4", 4, torch.uint8, -1.0, 1.0, LEVELS)
_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)  # llama.cpp's
IQ4 = IntegerTableType("iq4", 4, torch.uint8, -127.0, 113.0, tuple(map(float, _IQ4)))
FP8 = _float("fp8", torch.float8_e4m3fn)
_UNQUANTIZED = [_float(name, getattr(torch, name)) for name in ("bfloat16", "float16", "float32")]

# The types that a `QuantizedWeight` can hold. Other integers travel in their `container`.
ELEMENTS = {
    element.name: element for element in (INT[4], E2M1, NF4, IQ4, INT[8], FP8, *_UNQUANTIZED)
}


def scale_values(scales: torch.Tensor, kind: str) -> torch.Tensor:
    """Stored scales in fp32. `kind` is "e8m0" or "e4m3" for bytes, and empty for floats."""
    if kind == "e8m0":  # byte 0 is the subnormal 2**-127, and 255 is infinity
        return (scales.int() << 23).clamp(min=1 << 22).view(torch.float32)
    return (scales.view(torch.float8_e4m3fn) if kind else scales).float()
