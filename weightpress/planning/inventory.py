"""Lists the tensors of a checkpoint or of a live model, each with its role, ties and fusions.

Both lists use the checkpoint's names, with experts one by one where the files hold them so. That
is why a model gets the same plan, and the same bytes, whether it is packed on disk or in memory.
"""

import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from weightpress.planning import roles
from weightpress.planning.architectures import build_on_meta, parameter_finder
from weightpress.planning.modules import (
    is_conv1d,
    is_experts,
    is_linear,
    read_by_parents,
    tied_parameters,
)
from weightpress.planning.plan import ModelWeight
from weightpress.planning.roles import Role
from weightpress.specs import Spec


class Inventory(NamedTuple):
    name: str  # of the model, for messages
    weights: list[ModelWeight]


def inventory_of_files(
    name: str, specs: Mapping[str, Spec], config: Mapping[str, Any]
) -> Inventory:
    """From a dense checkpoint's headers and config.json."""
    weights = _by_names(specs, config)
    if (model := build_on_meta(config, len(specs))) is not None:
        facts = _ModelFacts(model)
        find = parameter_finder(model, model.state_dict())
        weights = [facts.correct(w, *found) if (found := find(w.name)) else w for w in weights]
    return Inventory(name, weights)


def inventory_of_model(model: Any, specs: Mapping[str, Spec], rename: bool = True) -> Inventory:
    """From a live model and the specs of its parameters. Without `rename` they keep their names."""
    config, saved = {}, {name: (name, spec) for name, spec in specs.items()}
    if is_transformers_model(model):
        config, saved = model.config.to_dict(), _as_saved(model, specs) if rename else saved
    facts, weights = _ModelFacts(model), []
    for weight in _by_names({name: spec for name, (_, spec) in saved.items()}, config):
        weights.append(facts.correct(replace(weight, live=True), saved[weight.name][0], False))
    return Inventory(type(model).__name__, weights)


def is_transformers_model(model: torch.nn.Module) -> bool:
    """Answers without importing transformers."""
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(model, modeling.PreTrainedModel)


def _by_names(specs: Mapping[str, Spec], config: Mapping[str, Any]) -> list[ModelWeight]:
    transposed = roles.conv1d_weights(specs, config) | roles.transposed_stacks(specs, config)
    return [
        ModelWeight(
            name,
            spec,
            transposed=name in transposed,
            stacked=roles.is_stack(name, spec),
            role=roles.role_of(name, spec, config),
        )
        for name, spec in specs.items()
    ]


def _as_saved(model: Any, specs: Mapping[str, Spec]) -> dict[str, tuple[str, Spec]]:
    """For each tensor that transformers would save: the parameter that holds it, and its spec.

    Of its conversions, only renaming and splitting up experts can be done to a packed weight. Any
    other tensor keeps the model's name and shape, which transformers loads too.
    """
    from transformers.core_model_loading import revert_weight_conversion

    empty = {n: torch.empty(s.shape, dtype=s.dtype, device="meta") for n, s in specs.items()}
    renamed = {id(t): name for name, t in revert_weight_conversion(model, dict(empty)).items()}
    saved: dict[str, tuple[str, Spec]] = {}
    for name, tensor in empty.items():
        pieces = {renamed.get(id(tensor), name): tensor}
        if tensor.ndim == 3 and is_experts(model.get_submodule(name.rpartition(".")[0])):
            split = revert_weight_conversion(model, {name: tensor})
            pieces = split if all(piece.ndim == 2 for piece in split.values()) else pieces
        saved |= {key: (name, Spec.of(piece)) for key, piece in pieces.items()}
    return saved


class _ModelFacts:
    """What a model's modules tell about its tensors, where names can only guess."""

    def __init__(self, model: Any) -> None:
        self._model, self._tied, self._read = model, tied_parameters(model), read_by_parents(model)
        self._head = model.get_output_embeddings() if is_transformers_model(model) else None

    def correct(self, weight: ModelWeight, parameter: str, converted: bool) -> ModelWeight:
        path = parameter.rpartition(".")[0]
        module, tied = self._model.get_submodule(path), self._tied.get(parameter, ())
        weight = replace(weight, parameter=parameter, tied=tied)
        if weight.role == Role.OTHER:
            return weight
        if is_experts(module):
            # A converted stack may be transposed on its way into the module.
            known = weight.stacked and not converted and hasattr(module, "is_transposed")
            transposed = module.is_transposed if known else weight.transposed
            return replace(weight, experts_module=path, transposed=transposed)
        if is_linear(module):
            weight = replace(weight, transposed=is_conv1d(module))
        return replace(weight, role=self._role(module, bool(tied), weight.role))

    def _role(self, module: torch.nn.Module, is_tied: bool, by_name: Role) -> Role:
        if isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag):
            return Role.EMBEDDING
        if module is self._head:
            return Role.HEAD
        if type(module).__name__.endswith(("Router", "Gating")):
            return Role.ROUTER
        if by_name != Role.LINEAR:  # a plain Linear may still be a router, or lie in a tower
            return by_name
        if module in self._read:
            return Role.READ_BY_PARENT
        return Role.SHARED if is_tied else Role.LINEAR
