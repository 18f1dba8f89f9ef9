"""`pack_model`: carries out the plan of `compress` on a live model, in place."""

import importlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch.nn.parameter import is_lazy

from weightpress.backends import Backend
from weightpress.calibration.block import BlockResult
from weightpress.calibration.settings import Calibration, require_calibration
from weightpress.checkpoint.dialects.manifest import signature
from weightpress.engines._calibration import calibrate_live
from weightpress.engines._expert_stacks import empty_stacks, stack_block
from weightpress.engines._experts import ModelExperts
from weightpress.engines._layers import ModelLinear, table_modules
from weightpress.engines._pipeline_inputs import record_inputs
from weightpress.errors import InputError, error_context
from weightpress.packed import Packed
from weightpress.placeholder import empty_packed
from weightpress.planning.components import hooks_of, is_diffusers_model, is_packable, is_pipeline
from weightpress.planning.encoding import PlanEncoder, measure
from weightpress.planning.experts import find_blocks, slice_expert
from weightpress.planning.inventory import inventory_of_model, is_transformers_model
from weightpress.planning.modules import is_linear, is_transposed
from weightpress.planning.names import key_of
from weightpress.planning.pipeline import plan_components
from weightpress.planning.plan import STATIC_ACTIVATIONS, ModelWeight, Plan
from weightpress.planning.planner import make_plan
from weightpress.planning.pruning import Pruning
from weightpress.planning.request import Request, make_request
from weightpress.planning.roles import Role
from weightpress.planning.token_table import token_table
from weightpress.planning.weight_reads import read_by_parents
from weightpress.specs import Spec
from weightpress.stacks import Stack

Model = TypeVar("Model")


def pack_model(
    model: Model,
    format: str,
    *,
    activations: str | None = None,
    ignore: str | Sequence[str] = (),
    layers: Mapping[str, str] | None = None,
    embeddings: str | None = None,
    prune: float | str | None = None,
    calibration: Calibration | None = None,
    backend: Backend = "auto",
    **options: Any,
) -> Model:
    """Replace the layers that `compress` would pack, in place. On an error none is replaced.

    `model` is a module or a diffusers pipeline. A layer on the meta device gets no data, and waits
    for `load_state_dict`.
    """
    if not (isinstance(model, torch.nn.Module) or is_pipeline(model)):
        raise InputError(
            f"pack_model needs a torch.nn.Module or a pipeline, got {type(model).__name__}"
        )
    if str(activations) in STATIC_ACTIVATIONS:
        raise InputError(f"{activations} activations are for other engines; use compress for them")
    request = make_request(
        format, options, activations, ignore, prune, layers, bool(calibration), embeddings
    )
    require_calibration(calibration)
    if is_pipeline(model):
        changes = _encode_pipeline(model, request, calibration, backend)
    else:
        changes = [_encode_model(model, plan_model(model, request, backend), calibration, backend)]
    for warning in dict.fromkeys(w for change in changes for w in change.plan.warnings):
        warnings.warn(warning, stacklevel=2)
    for change in changes:
        _apply(change, backend)
    return model


class _Change(NamedTuple):
    """All that packing a model needs, made while the model is still untouched."""

    model: Any
    plan: Plan
    layers: dict[str, torch.nn.Module]
    experts: list[tuple[ModelWeight, tuple[Stack, Stack]]]  # each block by one of its weights
    rescaled: dict[str, torch.Tensor]  # the dense parameters that calibration has changed


def _encode_pipeline(
    pipeline: Any, request: Request, calibration: Calibration | None, backend: Backend
) -> list[_Change]:
    models = {
        name: model
        for name, model in pipeline.components.items()
        if isinstance(model, torch.nn.Module) and is_packable(name, pipeline.config)
    }
    plans, skipped, remarks = plan_components(
        type(pipeline).__name__,
        [*models],
        request,
        lambda name, own: plan_model(models[name], own, backend, name),
    )
    remarks += [] if request.ignore else skipped
    chosen = {name: models[name] for name in plans}
    fitted = record_inputs(pipeline, chosen, calibration) if calibration else {}
    for name in plans.keys() - fitted.keys() if calibration else ():
        remarks.append(f"The pipeline never ran {name}, so it is only rounded to nearest.")
    return [
        _encode_model(
            models[name], replace(plan, warnings=remarks + plan.warnings), fitted.get(name), backend
        )
        for name, (_, plan) in plans.items()
    ]


def _encode_model(
    model: Any, plan: Plan, calibration: Calibration | None, backend: Backend
) -> _Change:
    matrix, pruning = _matrix_reader(model), Pruning(plan.prune) if plan.prune else None
    encoder = PlanEncoder(plan.weights, matrix, pruning, backend)
    on_meta = {w.name for w in plan.packed if model.get_parameter(w.parameter).is_meta}
    if on_meta and (calibration or _is_offloaded(model)):
        raise InputError(f"tensor {min(on_meta)} is on the meta device, and its values are needed")
    fitted = calibrate_live(model, plan, calibration, backend) if calibration else BlockResult()

    def encode(weight: ModelWeight) -> Packed:
        assert weight.format is not None
        if weight.name in fitted.solved:
            return fitted.solved.pop(weight.name).packed
        if weight.name in on_meta:
            return empty_packed(weight.format, weight.matrix)
        with error_context(f"tensor {weight.name}"):
            return encoder.encode(weight, matrix(weight))

    layers: dict[str, torch.nn.Module] = {}
    for weight in (weight for weight in plan.packed if not weight.experts_module):
        old, packed = model.get_submodule(name := _owner(weight)), encode(weight)
        if is_linear(old) and not weight.tied:
            layers[name] = ModelLinear(packed, old, weight.transposed, weight.activations, backend)
        elif table := token_table(model):
            layers |= table_modules(model, table, packed, backend)
    experts = []
    for block in find_blocks(w for w in plan.weights if w.experts_module).values():
        empty = block.weights[0].name in on_meta
        stacks = empty_stacks(block) if empty else stack_block(block, encode, backend)
        experts.append((block.weights[0], stacks))
    plan = replace(plan, digests={} if calibration else None)  # for `verify` after a save
    return _Change(model, plan, layers, experts, fitted.rescaled)


def _is_offloaded(model: torch.nn.Module) -> bool:
    """Whether accelerate keeps weights elsewhere, so that those on meta are not just absent."""
    return any(hasattr(module, "_hf_hook") for module in model.modules())


def _apply(change: _Change, backend: Backend) -> None:
    model, plan, new = change.model, change.plan, dict(change.layers)
    for name, tensor in change.rescaled.items():
        model.get_parameter(name).data.copy_(tensor)
    for weight, (first, down) in change.experts:
        old = model.get_submodule(name := _owner(weight))
        new[name] = ModelExperts(old, first, down, weight.activations, backend)
    for name, module in new.items():
        _hand_over_hooks(model.get_submodule(name), module)
        model.set_submodule(name, module.train(model.training))
    signed = {"producer": signature(plan)} if plan.prune or plan.digests is not None else None
    if new and is_transformers_model(model):
        importlib.import_module("weightpress.engines.transformers").mark_packed(model, signed)
    elif new:  # a model of theirs may be a part of this one, and be saved by itself
        if any(map(is_transformers_model, model.modules())):
            importlib.import_module("weightpress.engines.transformers")
        if any(map(is_diffusers_model, model.modules())):
            plugin = importlib.import_module("weightpress.engines.diffusers")
            if is_diffusers_model(model):
                plugin._mark_packed(model, signed)


def plan_model(model: Any, request: Request, backend: Backend, component: str = "") -> Plan:
    """As for the model's files, except that a layer that no module of ours can replace is dense."""
    _require_plain_weights(model)
    specs = {name: Spec.of(p) for name, p in model.named_parameters() if not is_lazy(p)}
    inventory = inventory_of_model(model, specs).of_component(component)
    table, matrix, read = token_table(model), _matrix_reader(model), read_by_parents(model)

    def obstacle(weight: ModelWeight) -> str | None:
        module = model.get_submodule(path := _owner(weight))
        is_table = table and key_of(table.name, "weight") in (weight.parameter, *weight.tied)
        fits = is_table or (not weight.tied and (weight.experts_module or is_linear(module)))
        own_forward = "forward" in vars(module) and not hasattr(module, "_hf_hook")
        if path and fits and not own_forward and ".lora_" not in f".{path}":
            return Role.READ_BY_PARENT.value if module in read else None
        return Role.CUSTOM.value

    def sizes(weights: list[ModelWeight]) -> dict[str, dict[str, Spec] | None]:
        return {w.name: measure(w, matrix(w), request.pruning, backend) for w in weights}

    weights = [replace(weight, reason=obstacle(weight)) for weight in inventory.weights]
    has_data = not all(parameter.is_meta for parameter in model.parameters())
    return make_plan(inventory._replace(weights=weights), request, sizes if has_data else None)


def _require_plain_weights(model: torch.nn.Module) -> None:
    """These features of diffusers move, cast or copy the weights behind their layers' backs."""
    features = [name for name in hooks_of(model) if "offload" in name or "casting" in name]
    if any(vars(module).get("fused_projections") for module in model.modules()):
        raise InputError("the model's projections are fused; call unfuse_qkv_projections first")
    if features:
        raise InputError(f"the model has diffusers' {features[0]} enabled; pack it before that")


def _owner(weight: ModelWeight) -> str:
    return weight.parameter.rpartition(".")[0]


def _matrix_reader(model: Any) -> Callable[[ModelWeight], torch.Tensor]:
    def matrix(weight: ModelWeight) -> torch.Tensor:
        tensor = model.get_parameter(weight.parameter).detach()
        if tensor.ndim > len(weight.spec.shape):  # one expert of a stack
            turned = is_transposed(model.get_submodule(_owner(weight)))
            return slice_expert(weight, tensor.mT if turned else tensor)
        return weight.orient(tensor)

    return matrix


def _hand_over_hooks(old: torch.nn.Module, new: torch.nn.Module) -> None:
    """Give `new` the hooks of `old`, in the same tables, so that their handles still work."""
    for name, value in vars(old).items():
        if name.startswith(("_forward_", "_backward_", "_is_full_backward")):
            vars(new)[name] = value
    if hasattr(old, "_hf_hook"):  # it moves the inputs of a model that is spread over devices
        importlib.import_module("accelerate.hooks").add_hook_to_module(new, old._hf_hook)
