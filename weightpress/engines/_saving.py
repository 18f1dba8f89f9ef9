"""`save_pretrained` for a model with packed layers: the checkpoint that `compress` would write."""

import tempfile
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from weightpress.checkpoint.dialects.manifest import our_signature
from weightpress.checkpoint.digests import digest_of
from weightpress.checkpoint.io.safetensors_file import TensorLocation
from weightpress.checkpoint.io.source import Json, Location, Source
from weightpress.checkpoint.model_card import card_without_facts
from weightpress.checkpoint.read_back import readable_manifest
from weightpress.checkpoint.runner.io_workers import IOWorker
from weightpress.checkpoint.runner.output import open_output
from weightpress.checkpoint.stored_weight import StoredWeight
from weightpress.engines._expert_stacks import unstack
from weightpress.engines._experts import ModelExperts
from weightpress.engines._layers import ModelEmbedding, ModelLinear, PackedModule
from weightpress.errors import InputError
from weightpress.nn.holder import Holder
from weightpress.packed import Packed
from weightpress.planning.experts import find_blocks
from weightpress.planning.inventory import inventory_of_model
from weightpress.planning.names import key_of
from weightpress.planning.plan import ModelWeight, Plan
from weightpress.planning.renaming import as_checkpoint
from weightpress.specs import Spec

# Set while a diffusers pipeline is saved. All its models are then written in our own layout.
in_pipeline = ContextVar("in_pipeline", default=False)


def save_packed(
    model: Any,
    folder: Location,
    max_shard_size: int | str,
    dense: dict[str, torch.Tensor],
    write_configs: Callable[[Path], Source],
    rename: bool = False,
) -> Json:
    """Write the packed modules and the tensors `dense`, and return the `quantization_config`.

    `write_configs` puts config.json and the files beside it into a scratch folder. `rename`
    restores the names that the checkpoints of a transformers model have.
    """
    modules = {name: m for name, m in model.named_modules() if isinstance(m, PackedModule)}
    refuse_adapters(model)
    weights, packed = _packed_weights(model, modules, rename)
    known = inventory_of_model(model, {name: Spec.of(t) for name, t in dense.items()}, rename)
    listed = {weight.name: weight for weight in known.weights}
    dense = as_checkpoint(model, dense) if rename else dense
    for name, spec in ((name, Spec.of(tensor)) for name, tensor in dense.items()):
        weights.append(replace(listed.get(name, ModelWeight(name, spec)), spec=spec))
    weights.sort(key=lambda w: (-w.spec.dtype.itemsize, w.name))  # the order of safetensors
    stored = model.config.quantization_config
    stored = stored if isinstance(stored, dict) else vars(stored)
    signature = our_signature({}, stored) or {}
    digests = None
    if "digests" in signature:  # calibration changes packed weights, and smoothing vectors
        digests = {
            w.name: digest_of(packed[w.name].tensors if w.format else dense[w.name])
            for w in weights
            if w.format or len(w.spec.shape) == 1
        }
    plan = Plan(weights, signature.get("prune"), digests=digests, cast=signature.get("cast"))
    plan = replace(plan, skips_hooks=stored.get("dequantize") is True)
    ours = any(map(_has_irregular_groups, packed.values())) or any(map(_is_dense_expert, weights))

    def write(weight: StoredWeight, _: IOWorker, locations: Mapping[str, TensorLocation]) -> float:
        if weight.format is None:
            locations[weight.name].write(dense[weight.name])
        for part, key in weight.keys.items():
            locations[key].write(packed[weight.name].tensors[part])
        return 0.0

    with (
        tempfile.TemporaryDirectory() as scratch,
        open_output(folder, max_shard_size=max_shard_size, overwrite=True) as output,
    ):
        source = write_configs(Path(scratch))
        manifest = readable_manifest(plan, source.config, native_only=ours or in_pipeline.get())
        output.begin(source, {"command": "save_pretrained"})
        output.warn([] if in_pipeline.get() else manifest.warnings)
        output.card = card_without_facts(output.journal.out)
        output.write(manifest.weights, manifest.config, write)
    return dict(manifest.config["quantization_config"])


def refuse_adapters(model: torch.nn.Module) -> None:
    if any(name.endswith(".base_layer") for name, _ in model.named_modules()):
        raise InputError(
            "this model has PEFT's adapters in it; save the PeftModel or the pipeline's LoRA "
            "weights, or merge or unload them"
        )


def _packed_weights(
    model: Any, modules: Mapping[str, PackedModule], rename: bool
) -> tuple[list[ModelWeight], dict[str, Packed]]:
    """The plan's entry of each packed weight, and its tensors on the CPU."""
    layers: dict[str, Any] = {}  # by the name of the parameter that each stands for
    for name, module in modules.items():
        held = module.projections() if isinstance(module, ModelExperts) else {"weight": module}
        layers |= {key_of(name, parameter): layer for parameter, layer in held.items()}
    transposed = {n: modules[n.rpartition(".")[0]].transposed for n in layers}
    specs = {name: _dense_spec(layer, transposed[name]) for name, layer in layers.items()}

    weights, packed = [], {}
    for weight in inventory_of_model(model, specs, rename).weights:
        layer, whole = layers[weight.parameter], weight.spec == specs[weight.parameter]
        weight = replace(weight, format=layer._prepared._format, activations=layer.activations)
        weights.append(replace(weight, transposed=whole and transposed[weight.parameter]))
        if isinstance(layer, ModelLinear | ModelEmbedding):
            holder = layer if isinstance(layer, Holder) else layer.packed
            packed[weight.name] = holder.prepared.to_packed().to("cpu")
    for block in find_blocks(w for w in weights if w.name not in packed).values():
        for projection in (block.first, block.down):
            packed |= unstack(projection, layers[projection[0][0].parameter])

    def as_stored(weight: ModelWeight) -> ModelWeight:
        stored = packed[weight.name]
        parts = {part: Spec.of(tensor) for part, tensor in stored.tensors.items()}
        return replace(weight, format=stored._format, parts=parts)

    return [*map(as_stored, weights)], packed


def _dense_spec(layer: Any, transposed: bool) -> Spec:
    if hasattr(layer, "experts"):
        *experts, N, K = layer.experts, layer.out_features, layer.in_features
    else:
        *experts, N, K = layer._prepared.shape
    return Spec((*experts, K, N) if transposed else (*experts, N, K), layer._prepared.dtype)


def dense_tensors(model: Any) -> dict[str, torch.Tensor]:
    """The state dict without the packed weights, whose export would double their memory."""
    tensors = {}
    for path, module in model.named_modules(remove_duplicate=False):
        held = module._parameters | module._buffers
        if isinstance(module, PackedModule):
            held = {name: p for name, p in module._parameters.items() if name != "weight"}
        for name, tensor in held.items():
            if tensor is not None and name not in module._non_persistent_buffers_set:
                tensors[key_of(path, name)] = tensor.detach()
    return tensors


def _has_irregular_groups(packed: Packed) -> bool:
    """Whether columns are shuffled or the last group is short, which no config of ours declares."""
    K = packed.shape[1]
    size = packed.options.get("group_size") or getattr(packed._format, "group", K)
    groups = packed.tensors.get("g_idx", packed.tensors.get("weight_g_idx"))
    in_order = groups is None or groups.tolist() == [k // size for k in range(K)]
    return K % size != 0 or "weight_g_idx" in packed.tensors or not in_order


def _is_dense_expert(weight: ModelWeight) -> bool:
    """transformers could not load it again from a peer's dialect, but can from ours."""
    return weight.format is None and (weight.stacked or weight.experts_module is not None)
