"""Lists the tensors of a checkpoint or of a live model, each with its role, ties and fusions.

Both lists use the checkpoint's names, with experts one by one where the files hold them so. That
is why a model gets the same plan, and the same bytes, whether it is packed on disk or in memory.
"""

import sys
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from weightpress.nn.holder import Holder
from weightpress.planning import roles
from weightpress.planning.architectures import build_on_meta
from weightpress.planning.components import is_diffusers_model, kept_in_fp32
from weightpress.planning.experts import is_one_expert
from weightpress.planning.modules import (
    expert_projections,
    is_conv1d,
    is_experts,
    is_linear,
    is_transposed,
    tied_parameters,
)
from weightpress.planning.plan import ModelWeight
from weightpress.planning.renaming import Destination, Renamer, as_checkpoint
from weightpress.planning.roles import Role
from weightpress.planning.token_table import token_table
from weightpress.planning.weight_reads import read_by_parents
from weightpress.specs import Spec


class Inventory(NamedTuple):
    name: str  # of the model, for messages
    weights: list[ModelWeight]
    vocabulary: object = None  # its size, as the config has it
    decodes_tables: bool = False  # whether no packed module can take the token embedding's place

    def of_component(self, component: str) -> "Inventory":
        """As a model of a pipeline, whose name a pattern may put before a tensor's."""
        return self._replace(weights=[replace(w, component=component) for w in self.weights])


def inventory_of_files(
    name: str, specs: Mapping[str, Spec], config: Mapping[str, Any]
) -> Inventory:
    """From a dense checkpoint's headers and config.json."""
    weights = _by_names(specs, config)
    model = build_on_meta(config, len(specs))
    if model is not None and is_diffusers_model(model):  # which loads tensors under their own names
        facts, held = _ModelFacts(model), model.state_dict()
        weights = [
            facts.correct(w, Destination(w.name, w.spec.shape)) if w.name in held else w
            for w in weights
        ]
    elif model is not None:
        facts, renamer = _ModelFacts(model), Renamer(model)
        weights = [facts.of_stored(weight, renamer) for weight in weights]
    decodes = model is not None and token_table(model) is None
    return Inventory(name, weights, _vocabulary(config), decodes)


def inventory_of_model(model: Any, specs: Mapping[str, Spec], rename: bool = True) -> Inventory:
    """From a live model and the specs of its parameters. Without `rename` they keep their names."""
    config, saved = {}, {name: (name, spec) for name, spec in specs.items()}
    if is_transformers_model(model):
        config, saved = model.config.to_dict(), _as_saved(model, specs) if rename else saved
    elif is_diffusers_model(model):
        config = {**model.config, "_class_name": type(model).__name__}
    facts, weights = _ModelFacts(model), []
    for weight in _by_names({name: spec for name, (_, spec) in saved.items()}, config):
        parameter = saved[weight.name][0]
        destination = Destination(parameter, specs[parameter].shape)
        weights.append(facts.correct(replace(weight, live=True), destination))
    return Inventory(type(model).__name__, weights, _vocabulary(config))


def _vocabulary(config: Mapping[str, Any]) -> object:
    text = config.get("text_config")
    return (text if isinstance(text, Mapping) else config).get("vocab_size")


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
    empty = {n: torch.empty(s.shape, dtype=s.dtype, device="meta") for n, s in specs.items()}
    reverted = as_checkpoint(model, empty)
    renamed = {id(tensor): name for name, tensor in reverted.items()}
    renamer = Renamer(model, {name: spec.shape for name, spec in specs.items()})
    pieces: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
    for key, piece in reverted.items():
        to = renamer.find(key) if is_one_expert(key) else None
        if not (to and to.converter and is_experts(module := model.get_submodule(to.module))):
            continue
        if to.transposes(tuple(piece.shape)) == is_transposed(module):
            pieces[to.parameter][key] = piece
    return {
        key: (name, Spec.of(piece))
        for name, tensor in empty.items()
        for key, piece in (pieces.get(name) or {renamed.get(id(tensor), name): tensor}).items()
    }


class _ModelFacts:
    """What a model's modules tell about its tensors, where names can only guess."""

    def __init__(self, model: Any) -> None:
        self._model, self._tied, self._read = model, tied_parameters(model), read_by_parents(model)
        self._in_fp32 = kept_in_fp32(model) if is_diffusers_model(model) else set()
        self._head = model.get_output_embeddings() if is_transformers_model(model) else None

    def of_stored(self, weight: ModelWeight, renamer: Renamer) -> ModelWeight:
        """A file's tensor stays dense if transformers could not load it packed."""
        if (to := renamer.find(weight.name)) is None:
            return weight
        weight = self.correct(weight, to)
        if weight.role not in (Role.LINEAR, Role.TOWER) or _is_of_experts(weight):
            return weight
        intact = not to.converter and renamer.moves_scales_along(weight.name)
        return weight if intact else replace(weight, role=Role.REARRANGED)

    def correct(self, weight: ModelWeight, to: Destination) -> ModelWeight:
        module, tied = self._model.get_submodule(to.module), self._tied.get(to.parameter, ())
        weight = replace(weight, parameter=to.parameter, tied=tied)
        if is_experts(module) and to.parameter.endswith(expert_projections(module)):
            weight = replace(weight, experts_module=to.module)
            if len(weight.spec.shape) != 3:
                return weight
            turns = to.transposes(weight.spec.shape)
            transposed = weight.transposed if turns is None else turns != is_transposed(module)
            role = roles.role_of_stack(weight.name)
            return replace(weight, stacked=True, transposed=transposed, role=role)
        if weight.role == Role.OTHER or (_is_of_experts(weight) and not is_linear(module)):
            return weight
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
        if by_name not in (Role.LINEAR, Role.TOWER):  # a plain Linear may still be a router
            return by_name
        if module in self._read:
            return Role.READ_BY_PARENT
        if module in self._in_fp32:
            return Role.KEPT_IN_FP32
        if not is_linear(module) and not isinstance(module, Holder):
            return Role.CUSTOM
        return Role.SHARED if is_tied else by_name


def _is_of_experts(weight: ModelWeight) -> bool:
    return weight.stacked or weight.experts_module is not None or roles.is_expert(weight.name)
