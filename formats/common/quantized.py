"""A quantized format is a scheme, which rounds, and a packer, which arranges the bytes."""

from abc import abstractmethod
from typing import ClassVar

import torch

from weightpress.bits import round_into
from weightpress.errors import InputError
from weightpress.formats.base import Format
from weightpress.formats.common.packer import Packer
from weightpress.formats.common.validation import require_finite, require_matrix, require_specs
from weightpress.quant.scheme import QParams, Scheme
from weightpress.quant.weight import QData, QuantizedWeight
from weightpress.specs import FLOATS, Spec, Tensors, dtype_name, require_range


class QuantizedFormat(Format):
    """Subclasses give options, a scheme, a packer and the fused kernels."""

    _remedy: ClassVar[str] = "Use symmetric=True or a wider dtype"  # for a scale that overflows

    @property
    @abstractmethod
    def scheme(self) -> Scheme: ...

    @abstractmethod
    def packer(self, weight: Spec) -> Packer: ...

    def specs(self, weight: Spec) -> dict[str, Spec]:
        return self.packer(weight).specs()

    def encode(self, weight: torch.Tensor) -> Tensors:
        scheme, packer = self.scheme, self.packer(Spec.of(weight))
        qparams = scheme.choose_qparams(weight)
        pieces = (
            (rows, cols, scheme.quantize(weight[rows, cols], qparams, rows.start, cols.start))
            for rows, cols in packer.tiles(weight)
        )
        return packer.pack(qparams, pieces)

    def decode(self, tensors: Tensors, out: torch.Tensor) -> None:
        scheme, packer = self.scheme, self.packer(Spec.of(out))
        qparams = packer.read_qparams(tensors)
        for rows, cols in packer.tiles(out):
            codes = packer.read_codes(tensors, rows, cols)
            round_into(out[rows, cols], scheme.dequantize(codes, qparams, rows.start, cols.start))

    def to_quantized(self, tensors: Tensors, weight: Spec, use_kernels: bool) -> QuantizedWeight:
        (N, K), scheme, packer = weight.shape, self.scheme, self.packer(weight)
        element, qparams = scheme.element.container, packer.read_qparams(tensors)
        qdata = QData(
            lambda rows: element.to_fields(packer.read_codes(tensors, rows, slice(0, K))),
            lambda: packer.stored_codes(tensors),
        )
        codes = QuantizedWeight("plain", element.name, N, K, qparams.scales.device, (qdata,))
        return codes.with_qparams(scheme, qparams)

    def from_quantized(self, weight: QuantizedWeight) -> tuple[Format, Tensors]:
        self.check_quantized(weight)
        for format in self.fallback_formats():
            if qparams := format._qparams(weight):
                return format, format.packer(weight.spec).pack(qparams, weight.pieces())
        return self._fall_back(weight)

    def _qparams(self, weight: QuantizedWeight) -> QParams | None:
        """The weight's parameters as this format stores them, or None if it cannot."""
        return weight.to_qparams(self.scheme.granularity)

    def _fall_back(self, weight: QuantizedWeight) -> tuple[Format, Tensors]:
        """`from_quantized` for a weight whose scales fit none of `fallback_formats`."""
        raise unstorable(self)

    def check_quantized(self, weight: QuantizedWeight) -> None:
        """Raise unless the weight's codes, scales and zero points are of this format's kind."""
        scheme, element = self.scheme, self.scheme.element
        kind = f"{weight.element} codes with {weight.byte_scales or 'float'} scales"
        needed = f"{element.container.name} codes with {scheme.byte_scales or 'float'} scales"
        if weight.scales is None or kind != needed:
            got = f"{weight.element} without scales" if weight.scales is None else kind
            raise InputError(f"{self.name} needs {needed}, got {got}")
        if weight.offsets is not None or weight.scale_factors is not None:
            raise InputError(f"{self.name} has neither float offsets nor scales in two levels")
        if weight.zeros is not None and not self.packer(weight.spec).stores_zeros:
            raise InputError(f"{self} has no zero points, got a weight with them")
        if (weight.global_scale is None) == (scheme.byte_scales == "e4m3"):
            raise InputError(f"{self.name}: a global scale goes with e4m3 scales, and only those")
        if element != element.container and (valid := element.code_range):
            for rows, _, codes in weight.pieces():
                require_range(f"{self.name}: codes", codes, valid)
                if weight.zeros is not None:
                    require_range(f"{self.name}: zero points", weight.zeros[rows], valid)

    def check(self, weight: Spec) -> None:
        require_matrix(self, weight, FLOATS)

    def check_finite(self, weight: torch.Tensor, tensors: Tensors) -> None:
        # A NaN or an infinity always reaches its scale, so only then is the weight read again.
        scales = tensors[self.packer(Spec.of(weight)).scale_name]
        if not scales.numel() or scales.max().item() < float("inf"):
            return
        require_finite(self.name, weight)
        raise InputError(
            f"{self}: the weights of one group span more than {dtype_name(scales.dtype)} can hold, "
            f"so its scale would not be finite. {self._remedy}"
        )

    def validate(self, tensors: Tensors, weight: Spec) -> Tensors:
        packer = self.packer(weight)
        require_specs(self, tensors, packer.specs_with(tensors.get(packer.scale_name)), weight)
        return tensors


def unstorable(format: Format) -> InputError:
    return InputError(f"{format.name} cannot store the scales of a weight cut or joined this way")
