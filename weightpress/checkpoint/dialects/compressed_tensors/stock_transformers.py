"""Makes a compressed-tensors checkpoint load rightly in stock transformers, where anything can.

The answers come from the model, built on the meta device. Without it, tensors' names decide.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import torch

from weightpress.checkpoint.dialects.compressed_tensors.config_groups import group_finder
from weightpress.checkpoint.dialects.compressed_tensors.formats import codes_name
from weightpress.checkpoint.io.source import Json
from weightpress.planning.architectures import build_on_meta
from weightpress.planning.modules import is_batched_experts
from weightpress.planning.names import module_of
from weightpress.planning.plan import ModelWeight
from weightpress.planning.renaming import Destination, Renamer, model_conversions
from weightpress.planning.roles import is_expert


class StockTransformers:
    """What `from_pretrained` would do with these weights. `config` is the model's config.json."""

    def __init__(self, weights: Sequence[ModelWeight], config: Json) -> None:
        self._weights, self._packed = weights, [weight for weight in weights if weight.format]
        self._model: Any = build_on_meta(config, len(weights))
        self._destinations: dict[str, Destination] = {}
        if self.knows_model:
            find = Renamer(self._model).find
            self._destinations = {w.name: to for w in weights if (to := find(w.name))}

    @property
    def knows_model(self) -> bool:
        return self._model is not None

    def misreads(self) -> str | None:
        """What it would load wrongly, whatever the config says, and raise nothing."""
        decoded = filter(self._is_decoded_on_load, self._packed)
        if any(weight.format and weight.format.name == "nvfp4" for weight in decoded):
            return "experts in nvfp4"  # it drops their global scales
        dropped = self._dropped()
        steps = {step for w in dropped for step in self._operations(w)} if self.knows_model else ()
        if steps and "Concatenate" not in steps and not self._split():  # either would raise
            return _describe(dropped[0])
        return self.drops_stacks()

    def cannot_load(self) -> str | None:
        """What it would misread, or raise an error at, whatever the config says."""
        if split := self._split():
            return f"any quantized model of this kind, because of its rule that splits {split}"
        for weight in filter(self._is_decoded_on_load, self._packed if self.knows_model else ()):
            if self._operations(weight)[0] != "MergeModulelist":  # its decoder has stacked them
                return f"a packed {weight.name}, which it rearranges"
        return self.misreads() or next(map(_describe, self._dropped()), None)

    def _dropped(self) -> list[ModelWeight]:
        """Its decoder passes on a tensor named `weight` only if the format is fp8."""
        all_fp8 = all(weight.format and weight.format.name == "fp8" for weight in self._packed)
        return [
            weight
            for weight in filter(self._is_decoded_on_load, self._weights)
            if (weight.format.name == "int8-plain" if weight.format else not all_fp8)
        ]

    def _split(self) -> str | None:
        """A weight with several destinations. It raises at the rule, even if no tensor matches."""
        for rule in model_conversions(self._model) if self.knows_model else ():
            sources = rule.source_patterns
            if len(rule.target_patterns) > 1 and all(s.endswith(".weight") for s in sources):
                return str(sources[0])
        return None

    def _operations(self, weight: ModelWeight) -> list[str]:
        converter = self._destinations[weight.name].converter
        return [type(operation).__name__ for operation in converter.operations]

    def drops_stacks(self) -> str | None:
        """In a quantized Llama 4 it builds a module for each expert, which no stack fills."""
        for to in self._destinations.values():
            if not to.converter and is_batched_experts(self._model.get_submodule(to.module)):
                return "dense fused experts beside packed layers"
        return None

    def _is_decoded_on_load(self, weight: ModelWeight) -> bool:
        """It puts its decoder before each converter of `weight` tensors, packed or not."""
        if not self.knows_model:
            return is_expert(weight.name) and len(weight.spec.shape) == 2
        if not (to := self._destinations.get(weight.name)) or not to.converter:
            return False
        if is_batched_experts(self._model.get_submodule(to.module)):  # that converter is ours
            return False
        return all(pattern.endswith(".weight") for pattern in to.converter.source_patterns)

    def complete(self, config: Json) -> Json:
        """The `quantization_config`, naming the modules as the model does as well as the file."""
        if not self.knows_model:
            return config
        modules = {name: to.module for name, to in self._destinations.items()}
        packed = {modules[w.name]: module_of(w.name) for w in self._packed if w.name in modules}
        listed = {module_of(w.parameter) for w in self._weights if len(w.spec.shape) == 2}
        linear = [n for n, m in self._model.named_modules() if isinstance(m, torch.nn.Linear)]
        dense = (name for name in linear if name not in packed and name not in listed)
        config = config | {"ignore": sorted({*config["ignore"], *dense})}
        if len(groups := list(config["config_groups"].values())) > 1:
            group_of = group_finder(groups)
            for name in linear:
                if (stored := packed.get(name)) and stored != name:
                    group_of(stored)["targets"].append(name)
        if self.can_decode_on_load() and self.needs_dense_weights():
            config["dequantize"] = True
        return config

    def can_decode_on_load(self) -> bool:
        """`dequantize` reads one format for all layers, and drops the activations' rounding."""
        formats = {weight.format for weight in self._packed}
        buffers = dict(self._model.named_buffers()) if self.knows_model else {}
        if any(
            module_of(to.parameter) for to in self._destinations.values() if to.parameter in buffers
        ):
            return False  # it takes each `weight` for a parameter
        return len(formats) == 1 and not any(weight.activations for weight in self._packed)

    def needs_dense_weights(self) -> bool:
        """Whether the model uses a weight before its first call, when transformers decodes it.

        `generate` calls an encoder earlier, and many an initialiser reads each layer's `weight`.
        """
        if not self.knows_model:
            return False
        if self._model.config.is_encoder_decoder:
            return True
        lacking = (w for w in self._packed if w.format and codes_name(w.format) != "weight")
        found = filter(None, (self._destinations.get(weight.name) for weight in lacking))
        modules = {self._model.get_submodule(to.module) for to in found if not to.converter}
        return bool(modules) and not _initialises_without_weights(self._model, modules)


def _describe(dropped: ModelWeight) -> str:
    if dropped.format:
        return f"experts in {dropped.format.name}"
    what = "dense experts" if is_expert(dropped.name) else f"the dense {dropped.name}"
    return f"{what} beside packed layers in any format but fp8"


def _initialises_without_weights(model: Any, modules: set[torch.nn.Module]) -> bool:
    for parameter in model.parameters():
        parameter._is_hf_initialized = True  # as if loaded, which also saves the work
    for module in model.modules():
        module._is_hf_initialized = False
    parameters = {module: module._parameters for module in modules}
    try:
        for module, own in parameters.items():
            module._parameters = {name: p for name, p in own.items() if name != "weight"}
        with warnings.catch_warnings(action="ignore"), torch.device("meta"):
            model.initialize_weights()
    except Exception:  # whatever it is, the real load may raise it too
        return False
    finally:
        for module, own in parameters.items():
            module._parameters = own
    return True
