"""A small model of each architecture that GGUF is written for, with a tokenizer of its kind."""

import functools
import json

import pytest
import torch

from tests.engines.live import small, transformers

gguf = pytest.importorskip("gguf")
tokenizers = pytest.importorskip("tokenizers")

TEXT = "In 2031 the café sold 1234567 crêpes.<|end|>Naïve  ideas\n\nDON'T scale (x+=1); 重み 🙂"
_CORPUS = [TEXT.replace("<|end|>", " "), "the other theory is that 12 and 345 sold ideas in 2020"]
_SPECIAL = ["<unk>", "<s>", "</s>", "<|end|>"]
_TAIL = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
PATTERNS = {"llama-bpe": _WORDS + "{1,3}" + _TAIL, "qwen2": _WORDS + _TAIL}
VOCABULARY = 416

_LLAMA_3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0}
_LLAMA_3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
_YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0}
_YARN["original_max_position_embeddings"] = 64
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 8}
# The tokenizer, and the settings that each model has beside the common ones.
KINDS = {
    "llama": ("llama-bpe", {"rope_parameters": _LLAMA_3, "attention_bias": True}),
    "mistral": ("pieces", {"sliding_window": None, "head_dim": 32}),
    "mixtral": ("pieces", {"num_local_experts": 4}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen2_moe": ("qwen2", _EXPERTS | {"shared_expert_intermediate_size": 96}),
    "qwen3": ("qwen2", {"head_dim": 32, "rope_parameters": _YARN}),
    "qwen3_moe": ("qwen2", _EXPERTS | {"norm_topk_prob": True}),
    "gemma2": ("bare pieces", _GEMMA | {"attn_implementation": "eager"}),
    "gemma3_text": ("bare pieces", _GEMMA | {"num_hidden_layers": 6}),
    "phi3": ("pieces", {}),
}


@functools.cache
def tokenizer_json(kind):
    """`kind` is a splitter of llama.cpp, or SentencePiece's way with or without a first space."""
    steps, inner = tokenizers.pre_tokenizers, tokenizers.Tokenizer(tokenizers.models.BPE())
    if pieces := "pieces" in kind:
        inner.pre_tokenizer, alphabet = steps.Metaspace(), []
    else:
        split = steps.Digits(individual_digits=True)
        split = (
            steps.Split(tokenizers.Regex(PATTERNS[kind]), "isolated") if kind in PATTERNS else split
        )
        as_bytes = steps.ByteLevel(add_prefix_space=False, use_regex=kind not in PATTERNS)
        inner.pre_tokenizer, alphabet = steps.Sequence([split, as_bytes]), as_bytes.alphabet()
        inner.decoder = tokenizers.decoders.ByteLevel()
    first = _SPECIAL + [f"<0x{byte:02X}>" for byte in range(256)] * pieces
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCABULARY - 16, special_tokens=first, initial_alphabet=alphabet
    )
    inner.train_from_iterator([t.replace("🙂", "") for t in _CORPUS], trainer)
    if kind != "qwen2":
        frame = {"single": "<s> $A", "special_tokens": [("<s>", 1)]}
        inner.post_processor = tokenizers.processors.TemplateProcessing(**frame)
    if pieces:
        changes = [tokenizers.normalizers.Prepend("▁")] * (kind == "pieces")
        changes += [tokenizers.normalizers.Replace(" ", "▁")]
        inner.normalizer, inner.pre_tokenizer = tokenizers.normalizers.Sequence(changes), None
    found = json.loads(inner.to_str())
    found["added_tokens"] = found["added_tokens"][: len(_SPECIAL)]
    found["model"] |= {"byte_fallback": pieces, "ignore_merges": kind == "llama-bpe"}
    return json.dumps(found)


def write_model(kind, folder, tokenizer=None, **settings):
    """In fp32, with norms and biases that matter, and attention that depends on the positions."""
    own_tokenizer, own = KINDS[kind]
    common = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2}
    common |= {"num_key_value_heads": 2, "max_position_embeddings": 256, "initializer_range": 0.06}
    common |= {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
    model = small(kind, **json.loads(json.dumps(common | own | settings)))
    with torch.no_grad():
        for vector in (p for p in model.parameters() if p.ndim == 1):
            vector += 0.2 * torch.randn_like(vector)
    model.save_pretrained(folder)
    inner = tokenizers.Tokenizer.from_str(tokenizer_json(tokenizer or own_tokenizer))
    names = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **names)
    wrapped.chat_template = "{% for m in messages %}{{ m.content }}<|end|>{% endfor %}"
    wrapped.save_pretrained(folder)
    return folder


def original_ids(folder, text=TEXT):
    return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids


def tensors_of(file):
    """As the gguf package reads them."""
    return {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}


def types_of(file):
    return {name: tensor.tensor_type.name for name, tensor in tensors_of(file).items()}
