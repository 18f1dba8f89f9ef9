"""The largest keys and values that attention would put in its cache."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch

from weightpress.calibration.probe import Pair, Probe
from weightpress.calibration.settings import Call
from weightpress.calibration.streams import Overrides, watching


def _cache_argument(module: torch.nn.Module) -> str | None:
    """Its name depends on the model, and on the version of transformers."""
    accepted = inspect.signature(type(module).forward).parameters
    return next((n for n in ("cache", "past_key_values", "layer_past") if n in accepted), None)


def cached_attention(model: torch.nn.Module) -> list[str]:
    """The attention modules that take a KV cache."""
    return [
        name
        for name, module in model.named_modules()
        if "attention" in type(module).__name__.lower()
        and _cache_argument(module)
        and any(hasattr(module, part) for part in ("k_proj", "v_proj", "qkv_proj", "kv_b_proj"))
    ]


class _Recorder:
    """Stands in for transformers' cache, and so sees keys after their rotation."""

    def __init__(self, name: str, pair: Pair, maxima: dict[str, float]) -> None:
        self._name, self._pair, self._maxima = name, pair, maxima

    def update(self, *states: Any, **_: Any) -> tuple[Any, ...]:
        for kind, state in zip("kv", states, strict=False):  # [batch, heads, tokens, channels]
            real = self._pair.real(state.transpose(1, 2).flatten(2))
            key, largest = f"{self._name}.{kind}_scale", float(real.abs().max()) if len(real) else 0
            self._maxima[key] = max(largest, self._maxima.get(key, 0))
        return states[:2]

    def update_compressed_states(self, states: Any, *_: Any, **__: Any) -> Any:
        """Sparse attention's indexer has a cache of its own, which takes no scale."""
        return states


def cache_maxima(
    probe: Probe, names: Sequence[str], pairs: list[Pair], overrides: Overrides
) -> dict[str, float]:
    """The largest magnitudes, as `<name>.k_scale` and `<name>.v_scale` for each of `names`."""
    maxima: dict[str, float] = {}
    modules = {name: probe.model.get_submodule(name) for name in names}
    for pair in pairs if names else ():

        def lend_cache(name: str, call: Call, pair: Pair = pair) -> None:
            call.kwargs[_cache_argument(modules[name]) or ""] = _Recorder(name, pair, maxima)

        with watching(modules, lend_cache):
            probe.run(pair.compressed, overrides)
    return maxima
