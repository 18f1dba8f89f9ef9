"""The scales that engines need in order to quantize activations and the KV cache.

Each maps the largest magnitude in the samples to the top of its type's range.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch

from weightpress.calibration.kv_cache import cached_attention
from weightpress.calibration.run import listed
from weightpress.checkpoint.io.source import Json
from weightpress.errors import InputError
from weightpress.planning.architectures import build_on_meta
from weightpress.planning.plan import STATIC_ACTIVATIONS, ModelWeight, Plan
from weightpress.planning.roles import Role
from weightpress.quant.elements import E2M1, FP8
from weightpress.specs import Spec


def with_cache_scales(plan: Plan, kv_cache: str | None, config: Json) -> Plan:
    """The plan with a `k_scale` and a `v_scale` for each attention module."""
    if kv_cache is None:
        return plan
    model: Any = build_on_meta(config, len(plan.weights))
    modules = cached_attention(model) if model and not model.config.is_encoder_decoder else []
    if not modules or not plan.packed:
        raise InputError("kv_cache needs a decoder whose attention has a k_proj or a qkv_proj")
    stored = {w.parameter.rsplit(".", 2)[0]: w.name.rsplit(".", 2)[0] for w in plan.weights}
    spec = Spec((1,), plan.packed[0].spec.dtype)
    scales = [
        ModelWeight(
            f"{stored.get(m, m)}.{k}_scale", spec, role=Role.OTHER, parameter=f"{m}.{k}_scale"
        )
        for m in modules
        for k in "kv"
    ]
    return replace(plan, weights=[*plan.weights, *scales], cache_scales=[w.name for w in scales])


def require_measured(plan: Plan, measured: Collection[str]) -> None:
    """Raise if a tensor needs a scale, and its parameter or name is not among `measured`."""
    static = (weight for weight in plan.weights if weight.activations in STATIC_ACTIVATIONS)
    if missed := [weight.name for weight in static if weight.name not in measured]:
        raise InputError(f"no sample gives these an input to scale; ignore them: {listed(missed)}")
    cache = set(plan.cache_scales)
    if missed := [w.name for w in plan.weights if w.name in cache and w.parameter not in measured]:
        raise InputError(f"no sample gives these a value; leave out kv_cache: {listed(missed)}")


def scale_of(key: str, spec: Spec, largest: float) -> torch.Tensor:
    """The stored tensor `key`. A global scale multiplies, and any other divides."""
    scale = (
        FP8.max * E2M1.max / (largest or 1) if key.endswith("global_scale") else largest / FP8.max
    )
    limits = torch.finfo(spec.dtype)
    return torch.full(spec.shape, min(max(scale, limits.tiny), limits.max), dtype=spec.dtype)
