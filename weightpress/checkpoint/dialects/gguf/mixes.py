"""llama.cpp's *mixes*: a base type, and wider ones for the tensors that are most sensitive."""

from typing import NamedTuple

from weightpress.checkpoint.dialects.gguf.tensors import EMBEDDING, HEAD
from weightpress.errors import InputError
from weightpress.formats.base import Format
from weightpress.formats.gguf import GGUF_FORMATS
from weightpress.quant.gguf_blocks import BLOCK_TYPES

DEFAULT = "Q4_K_M"
DENSE = ("F16", "BF16")
MIXES = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K_S", "Q3_K_M", "Q3_K_L"]
MIXES += ["Q4_K_S", "Q4_K_M", "Q5_K_S", "Q5_K_M", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4_MOE", *DENSE]
_ALIASES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}
# For rows that are not whole blocks of 256.
_FALLBACKS = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
_FALLBACKS["IQ4_XS"] = "IQ4_NL"
# What `max_size` chooses among. The others are no better than one of these of their size.
_GOOD = ("Q2_K", "Q3_K", "IQ4_XS", "IQ4_NL", "Q4_K", "Q5_0", "Q5_K", "Q5_1", "Q6_K", "Q8_0")
BUDGET_FORMATS: list[Format] = [GGUF_FORMATS[name]() for name in _GOOD]


def parse_mix(name: object) -> str:
    upper = str(name).upper()
    if (mix := _ALIASES.get(upper, upper)) not in MIXES:
        raise InputError(f"a GGUF file has no {name}; choose from {', '.join(MIXES).lower()}")
    return mix


def fitted(kind: str, K: int) -> str | None:
    """The type, or the one that stands in for it where rows have K weights. None if none fits."""
    kind = _FALLBACKS.get(kind, kind) if K % BLOCK_TYPES[kind].size else kind
    return None if K % BLOCK_TYPES[kind].size else kind


class Mix(NamedTuple):
    name: str
    depth: int
    queries_per_key: int
    experts: int
    tied: bool
    calibrated: bool  # which stands for llama.cpp's importance matrix

    def type_of(self, tensor: str) -> str:
        """Of a matrix that is to be quantized, by its name in the file."""
        base = self.name[:4] if "_K_" in self.name else self.name
        if self.name == "MXFP4_MOE":
            return "MXFP4" if "_exps." in tensor else "Q8_0"
        if tensor == (EMBEDDING if self.tied else HEAD):
            return base if base == "Q8_0" else "Q6_K"
        if tensor == EMBEDDING:
            return base
        _, number, role, _ = tensor.split(".")
        if self.experts == 8 and role in ("attn_v", "attn_k"):
            return "Q8_0"
        if role in ("attn_v", "attn_qkv"):
            kind = self._values(int(number)) or base
            is_70b = self.depth == 80 and self.queries_per_key > 1
            return "Q5_K" if is_70b and kind in ("Q3_K", "Q4_K") else kind
        if role.startswith("ffn_down"):
            return self._down(int(number)) or base
        return (role == "attn_output" and self._attention_output()) or base

    def _gets_more_bits(self, block: int) -> bool:
        first = self.depth // 8
        return not first <= block < 7 * self.depth // 8 or (block - first) % 3 == 2

    def _values(self, block: int) -> str | None:
        shared = self.queries_per_key >= 4
        match self.name:
            case "Q2_K":
                return "Q4_K" if shared else "Q3_K"
            case "Q3_K_M":
                return "Q5_K" if block < 2 else "Q4_K"
            case "Q3_K_L":
                return "Q5_K"
            case "Q4_K_S" if block < 4:
                return "Q5_K"
            case "IQ4_NL" | "IQ4_XS" if shared:
                return "Q5_K"
            case "Q4_K_M" | "Q5_K_M" if self._gets_more_bits(block):
                return "Q6_K"
        return None

    def _down(self, block: int) -> str | None:
        early = block < self.depth // 8
        match self.name:
            case "Q2_K":
                return "Q3_K"
            case "Q3_K_M":
                return "Q5_K" if block < self.depth // 16 else "Q4_K"
            case "Q3_K_L":
                return "Q5_K"
            case "Q4_K_S" if early:
                return "Q5_K"
            case "IQ4_NL" | "IQ4_XS" if early and not self.calibrated:
                return "Q5_K"
            case "Q4_0" | "Q5_0" if early and self.calibrated:
                return self.name[:3] + "1"
            case "Q4_K_M" | "Q5_K_M" if self._gets_more_bits(block):
                return "Q6_K"
        return None

    def _attention_output(self) -> str | None:
        if self.experts != 8:
            return {"Q2_K": "Q3_K", "Q3_K_M": "Q4_K", "Q3_K_L": "Q5_K"}.get(self.name)
        widened = self.name.startswith(("Q2_K", "Q3_K_S", "Q3_K_M", "Q4_K", "IQ4"))
        return "Q5_K" if widened else None
