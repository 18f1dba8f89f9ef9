"""Encodes weights as a plan says: pruned first, and with any scale that fused layers share."""

from collections import defaultdict
from collections.abc import Callable, Iterable

import torch

from weightpress.backends import Backend, without_autocast
from weightpress.errors import NotSparseError, error_context
from weightpress.formats.base import Format
from weightpress.ops import decode, encode_as
from weightpress.packed import Packed
from weightpress.planning.error_guard import require_usual_error
from weightpress.planning.plan import ModelWeight
from weightpress.planning.pruning import Pruning
from weightpress.planning.roles import sibling_key
from weightpress.specs import Spec


@without_autocast
def measure(
    weight: ModelWeight, matrix: torch.Tensor, pruning: Pruning | None, backend: Backend
) -> dict[str, Spec] | None:
    """The tensors that encoding this matrix gives, or None if it is not sparse enough."""
    assert weight.format is not None
    try:
        with error_context(f"tensor {weight.name}"):
            pruned = pruning.apply(matrix, weight.format, backend) if pruning else matrix
            return weight.format.measure(pruned)
    except NotSparseError:
        return None


class PlanEncoder:
    """`load` gives a weight's matrix. It is called only for formats that share a scale."""

    def __init__(
        self,
        weights: Iterable[ModelWeight],
        load: Callable[[ModelWeight], torch.Tensor],
        pruning: Pruning | None,
        backend: Backend,
    ) -> None:
        self._load, self._pruning, self._backend = load, pruning, backend
        self._siblings: dict[tuple[str, ...], list[ModelWeight]] = defaultdict(list)
        self._formats: dict[tuple[object, ...], Format] = {}
        for weight in weights:
            if weight.format:
                self._siblings[sibling_key(weight.name)].append(weight)

    def _pruned(self, matrix: torch.Tensor, format: Format) -> torch.Tensor:
        return self._pruning.apply(matrix, format, self._backend) if self._pruning else matrix

    def encode(self, weight: ModelWeight, matrix: torch.Tensor) -> Packed:
        """Raises if the error is far beyond the format's usual one."""
        return self.round_trip(weight, matrix)[0]

    @without_autocast
    def round_trip(self, weight: ModelWeight, matrix: torch.Tensor) -> tuple[Packed, torch.Tensor]:
        """As `encode`, and also what the result decodes to."""
        format, siblings = weight.format, self._siblings[sibling_key(weight.name)]
        assert format is not None
        key = siblings[0].name, format
        if len(siblings) > 1 and key not in self._formats:
            matrices = (self._pruned(self._load(sibling), format) for sibling in siblings)
            self._formats[key] = format.with_shared_scale(matrices)
        matrix = self._pruned(matrix, format)
        packed = encode_as(self._formats.get(key, format), matrix, self._backend)
        decoded = decode(packed, backend=self._backend)
        require_usual_error(format.as_stored(), decoded, matrix)
        return packed, decoded
