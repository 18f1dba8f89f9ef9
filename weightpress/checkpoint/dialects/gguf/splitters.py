"""How byte-level tokenizers split a text before merging. llama.cpp knows each way by a name."""

from typing import Any, NamedTuple

from weightpress.checkpoint.io.source import Json
from weightpress.errors import InputError

_DIGIT, _BYTE_LEVEL = r"\p{N}", "ByteLevel"  # the second stands for GPT-2's pattern
_SUFFIX, _LEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")


def _pattern(words: tuple[str, ...], digits: str, slash: str = "") -> tuple[str]:
    others = rf" ?[^\s\p{{L}}\p{{N}}]+[\r\n{slash}]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"
    return ("|".join((*words, _DIGIT + digits, *others)),)


class Splitter(NamedTuple):
    patterns: tuple[str, ...]  # applied in turn
    ignore_merges: bool = False  # whether a piece that is a token is taken whole


_WORDS = (_SUFFIX, _LEAD + r"\p{L}+")
# The first name is the one that we write.
_NAMES = {
    Splitter((_BYTE_LEVEL,)): ("gpt-2", "phi-2", "olmo", "mpt"),
    Splitter((_DIGIT, _BYTE_LEVEL)): ("smollm", "starcoder", "refact", "command-r"),
    Splitter(_pattern(_WORDS, "{1,3}"), True): ("llama-bpe", "llama3", "llama-v3", "falcon3"),
    Splitter(_pattern(_WORDS, "{1,3}")): ("smaug-bpe", "dbrx"),
    Splitter(_pattern(_WORDS, "")): ("qwen2", "deepseek-r1-qwen", "stablelm2"),
    Splitter(_pattern(_CASED, "", "/"), True): ("tekken",),
    Splitter(_pattern(tuple(f"{word}{_SUFFIX}?" for word in _CASED), "{1,3}", "/")): ("gpt-4o",),
}


def steps_of(part: Any, key: str) -> list[Json]:
    """A normalizer or a pre-tokenizer of tokenizer.json, as a flat list."""
    if part and part["type"] == "Sequence":
        return [step for inner in part[key] for step in steps_of(inner, key)]
    return [part] if part else []


def _pattern_of(step: Json) -> str:
    """Empty for a step that only maps bytes. Anything unknown gives its own description."""
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return _BYTE_LEVEL if step.get("use_regex", True) else ""
        case {"type": "Digits", "individual_digits": True}:
            return _DIGIT
        case {"type": "Split", "pattern": {"Regex": str(pattern)}}:
            if (step["behavior"], step["invert"]) in (("Isolated", False), ("Removed", True)):
                return pattern
    return str(step)


def name_of(tokenizer: Json) -> str:
    steps = steps_of(tokenizer["pre_tokenizer"], "pretokenizers")
    patterns = tuple(filter(None, map(_pattern_of, steps)))
    splitter = Splitter(patterns, bool(tokenizer["model"].get("ignore_merges")))
    # llama.cpp normalizes nothing. NFC changes only text that is not in its usual form.
    changes = [
        s["type"] for s in steps_of(tokenizer["normalizer"], "normalizers") if s["type"] != "NFC"
    ]
    if splitter not in _NAMES or changes:
        known = ", ".join(names[0] for names in _NAMES.values())
        found = f"normalizes with {changes[0]}" if changes else f"splits text by {splitter}"
        raise InputError(
            f"its tokenizer {found:.400}, which is none of llama.cpp's splitters {known}"
        )
    return _NAMES[splitter][0]


def parts_of(name: Any) -> Json:
    """The entries of tokenizer.json for a splitter, and under `ignore_merges` its model's."""
    splitter = next((splitter for splitter, names in _NAMES.items() if name in names), None)
    if splitter is None:
        raise InputError(f"its tokenizer has the splitter {name!r:.60}, which weightpress lacks")
    as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    as_bytes["use_regex"] = _BYTE_LEVEL in splitter.patterns
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in splitter.patterns
        if pattern != _BYTE_LEVEL
    ]
    return {
        "normalizer": {"type": "NFC"} if "qwen" in name else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, as_bytes]},
        "decoder": as_bytes,
        "ignore_merges": splitter.ignore_merges,
    }
