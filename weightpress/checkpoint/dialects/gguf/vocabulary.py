"""A Hugging Face tokenizer and llama.cpp's keys, in both directions.

llama.cpp has two kinds of BPE. `gpt2` is byte-level, with a list of merges. `llama` is
SentencePiece's: it joins the two neighbours that make the token of the highest score.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from weightpress.checkpoint.dialects.gguf import splitters
from weightpress.checkpoint.io.gguf_file import import_gguf
from weightpress.checkpoint.io.source import Json, Source, read_json
from weightpress.checkpoint.tokenizer import tokenizer_of
from weightpress.errors import InputError, foreign_errors

_KEY, _TEMPLATE = "tokenizer.ggml.", "tokenizer.chat_template"
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}  # transformers', theirs
# llama.cpp ends an answer at these tokens too, whatever the keys say.
_ENDS: tuple[str, ...]
_ENDS = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<|endoftext|>")
_ENDS += ("<|end_of_text|>",)
_SPACE = "\u2581"


def to_metadata(source: Source, size: int, warnings: list[str]) -> Json:
    """`size` counts the embedding's rows. Raises if llama.cpp would split words otherwise.

    Where it would differ only in some spaces, this adds to `warnings`.
    """
    loaded = tokenizer_of(source)
    with foreign_errors("its tokenizer cannot be read"):
        # transformers rebuilds some tokenizers without their splitter, so the file comes first.
        path, built = (
            source.side_files.get("tokenizer.json"),
            json.loads(loaded.backend_tokenizer.to_str()),
        )
        stored = read_json(path) if path else built
        if (kind := built["model"]["type"]) != "BPE":
            raise InputError(f"its tokenizer is a {kind}, and llama.cpp needs a BPE for this model")
        found = _tokens(stored, built["added_tokens"], size)
        plain = loaded("a", add_special_tokens=False)["input_ids"]
        framed = loaded("a")["input_ids"]
    ids = {name: getattr(loaded, f"{role}_token_id") for role, name in _ROLES.items()}
    found["add_bos_token"] = framed[: len(plain) + 1] == [ids["bos"], *plain]
    found["add_eos_token"] = framed[-len(plain) - 1 :] == [*plain, ids["eos"]]
    if len(framed) != len(plain) + found["add_bos_token"] + found["add_eos_token"]:
        raise InputError("its tokenizer adds tokens to a text that llama.cpp would not")
    path = source.side_files.get("generation_config.json")
    ends = (read_json(path) if path else source.config).get("eos_token_id")
    others = [end for end in (ends if isinstance(ends, list) else [ends]) if end != ids["eos"]]
    # Without that file, the config's may be a default that means nothing for this vocabulary.
    controls = [end for end in others if end in range(size) and found["token_type"][end] == 3]
    ids |= dict(
        zip(("eot", "eom"), (e for e in controls if found["tokens"][e] not in _ENDS), strict=False)
    )
    found |= {f"{name}_token_id": id for name, id in ids.items() if id in range(size)}

    metadata = {_KEY + key: value for key, value in found.items()}
    templates = (
        loaded.chat_template
        if isinstance(loaded.chat_template, dict)
        else {"default": loaded.chat_template}
    )
    metadata |= {
        _TEMPLATE + f".{name}" * (name != "default"): text
        for name, text in templates.items()
        if text
    }
    strips = any(token["rstrip"] for token in built["added_tokens"])
    if strips and {"<unk>", "<s>", "</s>", "<|endoftext|>"} <= {*found["tokens"]}:
        metadata["general.name"] = "Phi3"  # by which llama.cpp drops spaces after special tokens
    if any(
        t["lstrip"] or (t["rstrip"] and "general.name" not in metadata)
        for t in built["added_tokens"]
    ):
        warnings.append(
            "llama.cpp keeps the spaces beside special tokens, which this tokenizer drops."
        )
    steps = splitters.steps_of(stored["pre_tokenizer"], "pretokenizers")
    if any(step["type"] == "Metaspace" and step.get("prepend_scheme") != "never" for step in steps):
        warnings.append(
            "llama.cpp puts a space before a text and after each special token, as SentencePiece "
            "does, also where this tokenizer puts none."
        )
    return metadata


def _tokens(tokenizer: Json, added: list[Json], size: int) -> Json:
    model, kinds = tokenizer["model"], import_gguf().TokenType
    tokens, types = [f"[PAD{id}]" for id in range(size)], [kinds.UNUSED] * size
    pieces = bool(model.get("byte_fallback"))
    for text, id in model["vocab"].items():
        if id >= size:
            raise InputError(f"its tokenizer has the token {id}, but its embedding has {size} rows")
        is_byte = pieces and re.fullmatch(r"<0x[0-9A-F]{2}>", text)
        tokens[id], types[id] = text, kinds.BYTE if is_byte else kinds.NORMAL
    for token in (token for token in added if token["id"] < size):  # Gemma 3 has one for images
        id, text = token["id"], token["content"]
        types[id] = kinds.CONTROL if token["special"] else kinds.USER_DEFINED
        # llama.cpp looks for added tokens in the raw text.
        tokens[id] = (
            text.replace(_SPACE, " ") if pieces and len(text) > 1 and not token["special"] else text
        )
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    found: Json = {"tokens": tokens, "token_type": [*map(int, types)]}
    if not pieces:
        joined = [" ".join(merge) for merge in merges] or ["\u0120 \u0120\u0120"]  # none is refused
        return {"model": "gpt2", "pre": splitters.name_of(tokenizer), **found, "merges": joined}
    if types.count(kinds.BYTE) < 255:  # Gemma has a plain token for the tab
        raise InputError("its tokenizer lacks tokens for some bytes, which llama.cpp needs")
    ranks = {"".join(merge): rank for rank, merge in reversed([*enumerate(merges)])}
    found["scores"] = [-float(ranks.get(text, len(merges))) for text in tokens]
    return {"model": "llama", "pre": "default", **found, "add_space_prefix": _adds_space(tokenizer)}


def _adds_space(tokenizer: Json) -> bool:
    """Whether a SentencePiece tokenizer puts one before a text. Raises if it does more."""
    steps, adds = splitters.steps_of(tokenizer["normalizer"], "normalizers"), False
    for step in steps + splitters.steps_of(tokenizer["pre_tokenizer"], "pretokenizers"):
        match step:
            case {"type": "Prepend", "prepend": "\u2581"}:
                adds = True
            case {"type": "Metaspace", "split": False}:
                adds |= step.get("prepend_scheme") != "never"
            case {"type": "Replace", "pattern": {"String": " "}, "content": "\u2581"}:
                pass
            case {"type": "Split", "pattern": {"String": " "}} if steps:  # none is left by then
                pass
            case _:
                raise InputError(f"its tokenizer has the step {step!s:.200}, which llama.cpp lacks")
    return adds


def token_ids(metadata: Mapping[str, Any]) -> Json:
    """The special tokens, as config.json has them."""
    tokens = metadata.get(f"{_KEY}tokens")
    tokens = tokens if isinstance(tokens, list) else []

    def id_of(name: str) -> int | None:
        found = metadata.get(f"{_KEY}{name}_token_id")
        return found if type(found) is int and 0 <= found < len(tokens) else None

    ends = [*map(id_of, ("eos", "eot", "eom")), *(tokens.index(t) for t in _ENDS if t in tokens)]
    ends = [end for end in dict.fromkeys(ends) if end is not None]
    one = ends[0] if len(ends) == 1 else ends or None
    return {"bos_token_id": id_of("bos"), "eos_token_id": one, "pad_token_id": None}


def to_files(metadata: Mapping[str, Any]) -> dict[str, Json]:
    """The contents of tokenizer.json and tokenizer_config.json."""
    own, kinds = {k.removeprefix(_KEY): v for k, v in metadata.items()}, import_gguf().TokenType
    if own.get("model") not in ("gpt2", "llama"):
        raise InputError(f"its tokenizer is {own.get('model')!r:.40}, which weightpress lacks")
    with foreign_errors("its vocabulary is damaged"):
        pieces, tokens = own["model"] == "llama", own["tokens"]
        types = own.get("token_type") or [kinds.NORMAL] * len(tokens)
        while types[-1] == kinds.UNUSED and re.fullmatch(r"\[PAD\d+\]", tokens[len(types) - 1]):
            types = types[:-1]
        vocab = {text: id for id, text in enumerate(tokens[: len(types)])}
        strips = bool(re.search("phi-?3", str(metadata.get("general.name")).lower()))
        added = [
            {"id": id, "content": tokens[id], "special": kind != kinds.USER_DEFINED}
            | dict.fromkeys(("single_word", "lstrip", "normalized"), False)
            | {"rstrip": strips and tokens[id] not in ("<unk>", "<s>", "<|endoftext|>")}
            for id, kind in enumerate(types)
            if kind in (kinds.CONTROL, kinds.USER_DEFINED, kinds.UNKNOWN)
        ]
        parts = (
            _piece_parts(own.get("add_space_prefix", True))
            if pieces
            else splitters.parts_of(own.get("pre"))
        )
        merges = (
            _merges(vocab, types, own["scores"])
            if pieces
            else [m.split(" ") for m in own["merges"]]
        )
        model = {
            "type": "BPE",
            "vocab": vocab,
            "merges": [m for m in merges if "".join(m) in vocab],
        }
        model |= {"byte_fallback": pieces, "ignore_merges": parts.pop("ignore_merges")}
        named = {
            role: tokens[own[key]]
            for role, name in _ROLES.items()
            if (key := f"{name}_token_id") in own and own[key] in range(len(tokens))
        }
        bos = own.get("add_bos_token", pieces or model["ignore_merges"])
        frame = [
            named.get("bos") if bos else None,
            named.get("eos") if own.get("add_eos_token") else None,
        ]
        parts["post_processor"] = _frame(frame, vocab)
    config = {f"{role}_token": text for role, text in named.items()}
    config |= {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
    config |= {"chat_template": metadata[_TEMPLATE]} if _TEMPLATE in metadata else {}
    tokenizer = {"version": "1.0", "added_tokens": added, **parts, "model": model}
    return {"tokenizer.json": tokenizer, "tokenizer_config.json": config}


def _merges(vocab: dict[str, int], types: list[int], scores: list[float]) -> list[list[str]]:
    """Every way to make a token of two, by falling score."""
    normal = import_gguf().TokenType.NORMAL
    ranked = sorted(
        (t for t, id in vocab.items() if types[id] == normal), key=lambda t: -scores[vocab[t]]
    )
    cuts = ([text[:at], text[at:]] for text in ranked for at in range(1, min(len(text), 256)))
    return [pair for pair in cuts if pair[0] in vocab and pair[1] in vocab]


def _piece_parts(adds_space: bool) -> Json:
    def replace(old: str, new: str) -> Json:
        return {"type": "Replace", "pattern": {"String": old}, "content": new}

    before = [{"type": "Prepend", "prepend": _SPACE}] * adds_space + [replace(" ", _SPACE)]
    after = [replace(_SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    after += [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * adds_space
    return {
        "normalizer": {"type": "Sequence", "normalizers": before},
        "pre_tokenizer": None,
        "decoder": {"type": "Sequence", "decoders": after},
        "ignore_merges": False,
    }


def _frame(ends: list[Any], vocab: dict[str, int]) -> Json:
    """The post-processor that puts a text between two tokens, of which either may be None."""
    first, last = ([{"SpecialToken": {"id": text, "type_id": 0}}] if text else [] for text in ends)
    a, b = ([*first, {"Sequence": {"id": name, "type_id": 0}}, *last] for name in "AB")
    specials = {t: {"id": t, "ids": [vocab[t]], "tokens": [t]} for t in filter(None, ends)}
    return {"type": "TemplateProcessing", "single": a, "pair": a + b, "special_tokens": specials}
