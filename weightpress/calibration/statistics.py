"""What a linear layer's solver needs to know of its inputs, summed over the batches.

X is the layer's input in the model as compressed so far, and X₀ that in the original. The *drift*
is how far the earlier layers' errors have moved the layer's output: (X₀ - X) Wᵀ, and if that output
is added to a residual stream R, also R₀ - R. The layer can undo the part of it that X predicts.
"""

import re
from collections.abc import Sequence
from typing import Any

import torch

from weightpress.calibration.probe import Pair, Probe, first_argument
from weightpress.calibration.ranks import Ranks
from weightpress.calibration.settings import Call
from weightpress.calibration.solver.hessian import strip_width
from weightpress.calibration.streams import Overrides
from weightpress.errors import InputError

_LOUDEST = 4


def is_routed(name: str) -> bool:
    """Whether it is part of one expert, whose tokens differ between runs."""
    return re.search(r"experts?\.\D*\d", name) is not None


def token_weights(x: torch.Tensor) -> torch.Tensor:
    """Factors [tokens, 1] that bring the loudest rows of `x` down to a few times the median one.

    An attention sink can be a thousand times the other tokens. Unweighted, a layer would be fitted
    to it alone, though the next norm makes only its relative error count.
    """
    norms: torch.Tensor = x.norm(dim=1, keepdim=True)
    typical = norms.masked_fill(norms == 0, torch.nan).nanmedian()
    return (_LOUDEST * typical / norms).nan_to_num(1).clamp(max=1)


def _add_upper_in_bf16(upper: torch.Tensor, x: torch.Tensor, y: torch.Tensor) -> None:
    """Add xᵀ y from the diagonal up. A second product finds what rounding took from the first."""
    for top in range(0, len(upper), height := 2 * strip_width(len(upper))):
        left, right = x[:, top : top + height].T, y[:, top:]
        strip, product = upper[top : top + height, top:], left @ right
        strip += product
        strip += product.addmm_(left, right, beta=-1)


class Statistics:
    """`residual` names the module whose input is R. `matrix` is the layer's weight, in fp32.

    `divisors` are those that smoothing has given the channels of X. `dtype` is the model's.
    """

    def __init__(
        self,
        layer: str,
        matrix: torch.Tensor,
        residual: str | None = None,
        divisors: torch.Tensor | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self._watched, K = [layer, *filter(None, [residual])], matrix.shape[1]
        self._routed = is_routed(layer)
        self._matrix, self._divisors = matrix if residual else None, divisors
        self._upper = matrix.new_zeros(K, K)  # the part of H on and above the diagonal
        # With a residual, (X₀ Wᵀ + R₀ - R)ᵀ X. Else (X₀ - X)ᵀ X, which serves any weight.
        self._drift = matrix.new_zeros(len(matrix) if residual else K, K)
        # A model in bf16 has the drift multiplied in bf16 too, which is three times as fast. That
        # is too coarse to take W H off the sum afterwards, so X Wᵀ comes off each batch.
        self._short = matrix.bfloat16() if dtype == torch.bfloat16 else None
        self.tokens = torch.zeros(1, dtype=torch.int64, device=matrix.device)
        self.largest = matrix.new_zeros(())  # magnitude in X

    def add(
        self, probe: Probe, pair: Pair, compressed: Overrides, unsolved: Sequence[torch.Tensor] = ()
    ) -> None:
        """Run the block on a batch: as it was, and with the parameters of the compressed model."""

        def inputs(calls: dict[str, Call]) -> list[torch.Tensor]:
            reached = self._watched if len(calls) == len(self._watched) else []
            return [pair.real(first_argument(calls[name])).float() for name in reached]

        with pair.compressed_tape.rewind(unsolved):
            calls = probe.calls(self._watched, pair.compressed, compressed)
        if not (now := inputs(calls)) or not len(now[0]):
            return
        x, weighted = now[0], self.add_inputs(now)
        layer: Any = probe.model.get_submodule(self._watched[0])
        with pair.original_tape.rewind(()):
            calls = {} if self._routed else probe.calls(self._watched, pair.original, {})
            # The run ended just before this product, so the tape saves the block from repeating it.
            output = (
                layer.forward(first_argument(calls[self._watched[0]])) if len(calls) == 2 else None
            )
        alike = (then := inputs(calls)) and then[0].shape == x.shape
        if self._matrix is None:
            if alike:
                before = then[0] if self._divisors is None else then[0] / self._divisors
                self._add_drift(before - x, weighted)
        elif alike and output is not None:
            wanted = (then[1] - now[1]).add_(pair.real(output))
            if self._short is not None:
                wanted -= x.bfloat16() @ self._short.T
            self._add_drift(wanted if layer.bias is None else wanted - layer.bias, weighted)
        elif self._short is None:
            self._drift.addmm_(self._matrix @ x.T, weighted)  # which is no drift

    def _add_drift(self, rows: torch.Tensor, x: torch.Tensor) -> None:
        if self._short is None:
            self._drift.addmm_(rows.T, x)
        else:
            self._drift += rows.bfloat16().T @ x.bfloat16()

    def add_inputs(self, inputs: list[torch.Tensor]) -> torch.Tensor:
        """Add X, which comes first, to H. Returns X with the loud tokens of any input damped."""
        x, K = inputs[0], len(self._upper)
        if x.shape[1] != K:
            raise InputError(
                f"{self._watched[0]} takes {K} channels, but a batch gives it {x.shape[1]}"
            )
        weighted = x * torch.stack([*map(token_weights, inputs)]).amin(0).square()
        if self._short is not None and x.is_cpu:
            weighted = weighted.bfloat16()  # which changes only the loud tokens
            _add_upper_in_bf16(self._upper, x.bfloat16(), weighted)
        else:
            for top in range(0, K, height := strip_width(K)):
                rows = slice(top, top + height)
                self._upper[rows, top:].addmm_(x[:, rows].T, weighted[:, top:])
        self.tokens += len(x)
        self.largest = (
            torch.stack([self.largest, *x.aminmax()]).abs().max() if len(x) else self.largest
        )
        return weighted

    def add_up(self, ranks: Ranks) -> None:
        ranks.add_up(self._upper, self._drift, self.tokens)

    @property
    def hessian(self) -> torch.Tensor:
        return self._upper.triu().add_(self._upper.triu(1).T)

    def drift_of(self, matrix: torch.Tensor) -> torch.Tensor:
        """The transposed drift times X, [N, K], for any layer with this input."""
        if self._matrix is None:
            return matrix @ self._drift
        if self._short is not None:
            return self._drift
        return self._drift.addmm(matrix, self.hessian, alpha=-1)
