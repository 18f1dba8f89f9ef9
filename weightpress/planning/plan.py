"""The `Plan`: plain data that says what becomes of each tensor of a model.

`compress`, `pack_model`, `convert` and `save_pretrained` all act on one. It says nothing of files:
a dialect turns it into stored names and a config.
"""

import math
from dataclasses import KW_ONLY, dataclass, field

import torch

from weightpress.formats.base import Format
from weightpress.planning.roles import Role, fusion_key
from weightpress.specs import Spec

# Activations whose scale comes from calibration, each with the format of weights that it goes with.
STATIC_ACTIVATIONS = {"fp8-static": "fp8", "nvfp4": "nvfp4"}


@dataclass(frozen=True)
class ModelWeight:
    """One tensor of the dense model: what it is for, what it shares, and how it is stored."""

    name: str  # as the model's checkpoints have it
    spec: Spec
    format: Format | None = None  # None: dense
    transposed: bool = False  # the model holds [K, N], as Conv1D does, or [experts, K, N]
    _: KW_ONLY
    stacked: bool = False  # the first axis runs over experts
    role: Role = Role.LINEAR
    tied: tuple[str, ...] = ()  # the model's parameters that are this tensor, if there are several
    experts_module: str | None = None  # the module that fuses it with other experts' weights
    parameter: str = ""  # the model's parameter that holds it, if the model is known
    component: str = ""  # of a diffusers pipeline: the model that it belongs to
    live: bool = field(default=False, compare=False)  # listed from a model, not from files
    reason: str | None = None  # why it stays dense
    activations: str | None = None  # as `linear` takes them, or else what a file declares
    parts: dict[str, Spec] = field(default_factory=dict)  # the tensors of its format

    @property
    def format_group(self) -> tuple[str, ...]:
        """Equal for the weights that engines fuse, which therefore need one format."""
        return (self.experts_module,) if self.experts_module else fusion_key(self.name)

    @property
    def is_table(self) -> bool:
        return self.role in (Role.EMBEDDING, Role.HEAD)

    @property
    def matrix(self) -> Spec:
        """What the format sees: [N, K], with the rows of all experts in turn."""
        if not (self.transposed or self.stacked):
            return self.spec
        *experts, N, K = self.spec.shape
        N, K = (K, N) if self.transposed else (N, K)
        return Spec((math.prod(experts) * N, K), self.spec.dtype)

    @property
    def nbytes(self) -> int:
        """The size as stored."""
        return sum(spec.nbytes for spec in self.parts.values()) if self.format else self.spec.nbytes

    def orient(self, tensor: torch.Tensor) -> torch.Tensor:
        """Turn the model's tensor into the format's matrix, or the matrix back."""
        if not self.stacked:
            return tensor.T if self.transposed else tensor
        if tensor.ndim == 3:
            return (tensor.mT if self.transposed else tensor).reshape(self.matrix.shape)
        experts, a, b = self.spec.shape
        return tensor.view(experts, b, a).mT if self.transposed else tensor.view(experts, a, b)


@dataclass(frozen=True)
class Plan:
    weights: list[ModelWeight]
    prune: float | str | None = None  # applied to each packed weight before it is encoded
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    digests: dict[str, str] | None = None  # of the weights that calibration has changed
    cache_scales: list[str] = field(default_factory=list)  # `weights` that the source lacks
    cast: str | None = None  # the dtype that the source was cast to
    # Whether the model's library calls `forward` past the hook in which stock transformers decodes.
    skips_hooks: bool = False

    @property
    def packed(self) -> list[ModelWeight]:
        return [weight for weight in self.weights if weight.format]
