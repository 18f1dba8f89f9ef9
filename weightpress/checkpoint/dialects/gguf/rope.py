"""transformers' `rope_parameters` and llama.cpp's keys and tensors, in both directions."""

import math
from collections.abc import Callable, Mapping

import torch

from weightpress.checkpoint.dialects.gguf.architectures import Keys
from weightpress.checkpoint.io.source import Json
from weightpress.errors import InputError
from weightpress.specs import Tensors

# Each divides the frequencies. Phi-3 has the long ones for a context beyond its original length.
DIVISORS, LONG, SHORT = (f"rope_{n}.weight" for n in ("freqs", "factors_long", "factors_short"))
_ORIGINAL = "original_max_position_embeddings"
_USED = {
    "default": (),
    "linear": ("factor",),
    "yarn": ("factor", _ORIGINAL),
    "llama3": ("factor", _ORIGINAL, "low_freq_factor", "high_freq_factor"),
    "longrope": ("factor", _ORIGINAL, "long_factor", "short_factor", "attention_factor"),
}
_HARMLESS = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "partial_rotary_factor": 1}
_UNREAD = {"attn_factor": 1, "yarn_attn_factor": 1, "yarn_beta_fast": 32, "yarn_beta_slow": 1}


def _llama3(rope: Json, size: int) -> torch.Tensor:
    """Slow pairs of channels are divided by the factor, fast ones by 1, and a band blends them."""
    frequencies = rope["rope_theta"] ** -(
        torch.arange(0, size, 2, dtype=torch.float64, device="cpu") / size
    )
    turns, low = frequencies * rope[_ORIGINAL] / (2 * math.pi), rope["low_freq_factor"]
    fast = ((turns - low) / (rope["high_freq_factor"] - low)).nan_to_num(0).clamp(0, 1)
    return torch.reciprocal((1 - fast) / rope["factor"] + fast).float()


def _only_divides(rope: Json) -> bool:
    """Whether it is a longrope such as `_from_divisors` gives."""
    alike = rope.get("rope_type") == "longrope" and rope["long_factor"] == rope["short_factor"]
    return alike and rope.get("attention_factor") == rope.get("partial_rotary_factor", 1) == 1


def to_metadata(architecture: str, config: Json) -> tuple[Json, Tensors]:
    """Keys without the architecture's name before them, and tensors. Raises if some is lost."""
    rope, found = config["rope_parameters"], {}
    if architecture == "gemma3":
        local, rope = rope["sliding_attention"], rope["full_attention"]
        if local.get("rope_type", "default") != "default":
            raise InputError("llama.cpp does not scale the rope of sliding attention")
        found["rope.freq_base_swa"] = float(local["rope_theta"])
    kind, size = rope.get("rope_type", "default"), config["head_dim"]
    if architecture == "llama" and _only_divides(rope):
        divisors = torch.tensor(rope["long_factor"], dtype=torch.float32)
        plain = config | {"rope_parameters": {"rope_theta": rope["rope_theta"]}}
        return to_metadata(architecture, plain)[0], {DIVISORS: divisors}
    only = {"llama3": "llama", "longrope": "phi3"}.get(kind, architecture)
    if kind not in _USED or only != architecture:
        raise InputError(f"llama.cpp has no rope of the type {kind!r} for {architecture}")
    used = {*_USED[kind], "rope_type", "type", "rope_theta", _ORIGINAL}
    if architecture == "phi3":
        size, used = (
            int(size * rope.get("partial_rotary_factor", 1)),
            {*used, "partial_rotary_factor"},
        )
    if lost := [k for k, v in rope.items() if k not in used and v not in (None, _HARMLESS.get(k))]:
        raise InputError(f"llama.cpp would ignore the rope's {lost[0]} of {rope[lost[0]]}")

    found |= {"rope.freq_base": float(rope["rope_theta"]), "rope.dimension_count": size}
    original = rope.get(_ORIGINAL) or config["max_position_embeddings"]
    factor = float(rope.get("factor") or config["max_position_embeddings"] / original)
    if kind in ("linear", "yarn"):
        found |= {"rope.scaling.type": kind, "rope.scaling.factor": factor}
    if kind in ("yarn", "longrope"):
        found["rope.scaling.original_context_length"] = original
    if kind == "longrope":
        usual = math.sqrt(1 + math.log(max(factor, 1)) / math.log(original))
        found["rope.scaling.attn_factor"] = float(rope.get("attention_factor") or usual)
        lists = {LONG: rope["long_factor"], SHORT: rope["short_factor"]}
        return found, {name: torch.tensor(v, dtype=torch.float32) for name, v in lists.items()}
    return found, {DIVISORS: _llama3(rope, size)} if kind == "llama3" else {}


def to_config(keys: Keys, config: Json, tables: Mapping[str, Callable[[], torch.Tensor]]) -> Json:
    """The entries of config.json. `tables` reads the tensors above that the file has."""
    size, longest = config["head_dim"], config["max_position_embeddings"]
    rope: Json = {"rope_type": "default", "rope_theta": keys.number("rope.freq_base", 10000)}
    found, rotated = {"rope_parameters": rope}, keys.count("rope.dimension_count", size)
    original = keys.count("rope.scaling.original_context_length", longest)
    factor = keys.number("rope.scaling.factor", keys.number("rope.scale_linear", 1))
    kind = keys.get("rope.scaling.type") or "linear"
    if rotated != size and keys.architecture != "phi3":
        raise InputError(f"its rope turns {rotated} of {size} channels, which transformers cannot")
    rope |= {"partial_rotary_factor": rotated / size} if rotated != size else {}

    for key, usual in _UNREAD.items():
        found_value = keys.get(f"rope.scaling.{key}")
        if found_value not in (None, usual) and not (key == "attn_factor" and LONG in tables):
            raise InputError(f"weightpress lacks its rope's {key} of {found_value!r:.40}")
    if tables.keys() == {LONG, SHORT}:
        rope |= {"rope_type": "longrope", "factor": longest / original, _ORIGINAL: original}
        rope |= {"long_factor": tables[LONG]().tolist(), "short_factor": tables[SHORT]().tolist()}
        rope["attention_factor"] = keys.number("rope.scaling.attn_factor", 1)
    elif tables.keys() == {DIVISORS} and factor == 1:
        rope |= _from_divisors(tables[DIVISORS]().flatten().float(), rope, size, longest)
    elif tables or kind not in ("none", "linear", "yarn", "longrope"):
        raise InputError(f"transformers has no rope like its {', '.join(tables) or kind!r:.80}")
    elif factor != 1 and kind in ("linear", "yarn"):
        rope |= {"rope_type": kind, "factor": factor} | (
            {_ORIGINAL: original} if kind == "yarn" else {}
        )

    if keys.architecture == "gemma3":
        local = {"rope_type": "default", "rope_theta": keys.number("rope.freq_base_swa", 10000)}
        return {"rope_parameters": {"full_attention": rope, "sliding_attention": local}}
    return {**found, _ORIGINAL: original} if keys.architecture == "phi3" else {**found}


def _from_divisors(divisors: torch.Tensor, rope: Json, size: int, longest: int) -> Json:
    """Llama 3's usual settings if they give these divisors; else longrope, which takes any."""
    if len(divisors) != size // 2 or not (divisors.isfinite() & (divisors > 0)).all():
        raise InputError(f"{DIVISORS} must hold {size // 2} positive numbers")
    usual = {"rope_type": "llama3", "factor": round(float(divisors.max()), 4), _ORIGINAL: 8192}
    usual |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    if torch.allclose(_llama3(rope | usual, size), divisors, rtol=1e-5):
        return usual
    lists = dict.fromkeys(("long_factor", "short_factor"), divisors.tolist())
    return {
        "rope_type": "longrope",
        "factor": 1.0,
        "attention_factor": 1.0,
        _ORIGINAL: longest,
        **lists,
    }
