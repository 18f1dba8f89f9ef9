"""`pack_model`: carries out the plan of `compress` on a live model, in place."""

import importlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch.nn.parameter import is_lazy

from weightpress.backends import Backend
from weightpress.calibration.block import BlockResult
from weightpress.calibration.settings import Calibration, require_calibration
from weightpress.checkpoint.dialects.manifest import signature
from weightpress.engines._calibration import calibrate_live
from weightpress.engines._expert_stacks import stack_block
from weightpress.engines._experts import ModelExperts
from weightpress.engines._layers import ModelLinear, table_modules
from weightpress.errors import InputError, error_context
from weightpress.packed import Packed
from weightpress.planning.encoding import PlanEncoder, measure
from weightpress.planning.experts import find_blocks, slice_expert
from weightpress.planning.inventory import inventory_of_model, is_transformers_model
from weightpress.planning.modules import is_linear, is_transposed
from weightpress.planning.names import key_of
from weightpress.planning.plan import STATIC_ACTIVATIONS, ModelWeight, Plan
from weightpress.planning.planner import make_plan
from weightpress.planning.request import Request, make_request
from weightpress.planning.roles import Role
from weightpress.planning.token_table import token_table
from weightpress.planning.weight_reads import read_by_parents
from weightpress.specs import Spec

Model = TypeVar("Model", bound=torch.nn.Module)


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
    """Replace the layers that `compress` would pack, in place. On an error none is replaced."""
    if not isinstance(model, torch.nn.Module):
        raise InputError(f"pack_model needs a torch.nn.Module, got {type(model).__name__}")
    if str(activations) in STATIC_ACTIVATIONS:
        raise InputError(f"{activations} activations are for other engines; use compress for them")
    request = make_request(
        format, options, activations, ignore, prune, layers, bool(calibration), embeddings
    )
    require_calibration(calibration)
    plan, matrix = plan_model(model, request, backend), _matrix_reader(model)
    encoder = PlanEncoder(plan.weights, matrix, request.pruning, backend)

    fitted = calibrate_live(model, plan, calibration, backend) if calibration else BlockResult()

    def encode(weight: ModelWeight) -> Packed:
        if weight.name in fitted.solved:
            return fitted.solved.pop(weight.name).packed
        with error_context(f"tensor {weight.name}"):
            return encoder.encode(weight, matrix(weight))

    new: dict[str, torch.nn.Module] = {}
    for weight in (weight for weight in plan.packed if not weight.experts_module):
        old, packed = model.get_submodule(name := _owner(weight)), encode(weight)
        if is_linear(old) and not weight.tied:
            new[name] = ModelLinear(packed, old, weight.transposed, weight.activations, backend)
        elif table := token_table(model):
            new |= table_modules(model, table, packed, backend)
    blocks = find_blocks(w for w in plan.weights if w.experts_module).values()
    stacks = [(block.weights[0], stack_block(block, encode, backend)) for block in blocks]
    for warning in plan.warnings:
        warnings.warn(warning, stacklevel=2)

    for name, tensor in fitted.rescaled.items():  # from here on the model changes
        model.get_parameter(name).data.copy_(tensor)
    for weight, (first, down) in stacks:
        name = _owner(weight)
        old = model.get_submodule(name)
        new[name] = ModelExperts(old, first, down, weight.activations, backend)
    for name, module in new.items():
        _hand_over_hooks(model.get_submodule(name), module)
        model.set_submodule(name, module.train(model.training))
    if new and is_transformers_model(model):
        plan = replace(plan, digests={} if calibration else None)  # for `verify` after a save
        signed = {"producer": signature(plan)} if plan.prune or calibration else None
        importlib.import_module("weightpress.engines.transformers").mark_packed(model, signed)
    return model


def plan_model(model: torch.nn.Module, request: Request, backend: Backend) -> Plan:
    """As for the model's files, except that a layer that no module of ours can replace is dense."""
    specs = {name: Spec.of(p) for name, p in model.named_parameters() if not is_lazy(p)}
    inventory = inventory_of_model(model, specs)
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
    return make_plan(inventory._replace(weights=weights), request, sizes)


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
