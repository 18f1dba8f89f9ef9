"""The commands that run a model: `generate` and `eval`."""

import json
import math
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import weightpress as wp
from tests.checkpoint.models import load
from tests.engines.live import (
    stock,
    transformers,
)
from weightpress.calibration.text import read_text, read_tokens
from weightpress.engines._layers import weight_bytes

pytestmark = pytest.mark.filterwarnings("ignore:(Stock|vLLM|transformers may)")


def test_generate(talker, cli):
    command = ("generate", talker, "a \x1b", "--max-new-tokens", 5, "--device", "cpu")
    report, run = json.loads(cli(*command, "--json").out), cli(*command)
    model = wp.load_model(talker, device="cpu")
    ids = model.generate(torch.tensor([[65, 0, 95]]), max_new_tokens=5, do_sample=False)[0, 3:]
    assert report["text"] == transformers.AutoTokenizer.from_pretrained(talker).decode(ids)
    assert (report["new_tokens"], report["weight_bytes"]) == (5, weight_bytes(model))
    assert run.out == report["text"].replace("\x1b", "\\x1b") + "\n"
    assert "tokens/s" in run.err
    assert "prompt must have" in cli("generate", talker, "").err


def test_generate_names_what_is_wrong(talker, src, cli):
    def run(*flags, prompt="a~", folder=talker):
        return cli("generate", folder, prompt, "--max-new-tokens", 2, *flags)

    (talker / "generation_config.json").write_text('{"num_beams": 2}')
    assert run("--temperature", 1e-45).out == run().out != ""
    assert "not UTF-8" in run(prompt="\udcff").err
    assert "need packed layers" in run("--activations", "int8", folder=src).err
    (talker / "chat_template.jinja").write_text("{{ raise_exception('no') }}")
    assert "try --raw" in run().err
    tensors, config = load(talker)
    tensors["model.norm.weight"][0] = math.nan
    tensors["model.embed_tokens.weight"] = tensors["model.embed_tokens.weight"][:70]
    (talker / "config.json").write_text(json.dumps(config | {"vocab_size": 70}))
    save_file(tensors, talker / "model.safetensors")
    assert "logits are not finite" in run("--raw").err
    assert "token 90, but the model has only 70" in run("--raw", prompt="z").err


def test_eval(talker, src, tmp_path, cli):
    (text := tmp_path / "text").write_text("abcdefg\nhij")
    run = cli("eval", talker, "--text", text, "--original", src, "--context", 5, "--json")
    ours, original = json.loads(run.out)["models"]
    ids = transformers.AutoTokenizer.from_pretrained(src)("abcdefg\nhi", return_tensors="pt")
    loss = stock(src)(windows := ids["input_ids"].view(2, 5), labels=windows).loss
    assert original["perplexity"] == pytest.approx(loss.exp().item(), rel=0.01)
    assert ours["perplexity"] != original["perplexity"]
    assert f"{ours['perplexity']:.2f}" in cli("eval", talker, "--text", text, "--context", 5).out
    text.write_text("a")
    assert "at least 2 tokens, got 1" in cli("eval", talker, "--text", text).err


def test_eval_tells_how_far_a_model_is_from_its_original(talker, src, tmp_path, cli):
    (text := tmp_path / "text").write_text("abcdefghij")
    flags = ("--original", src, "--dtype", "float32", "--json")
    report = json.loads(cli("eval", talker, "--text", text, *flags).out)
    ids = transformers.AutoTokenizer.from_pretrained(src)("abcdefghi", return_tensors="pt")
    models = (wp.load_model(path, dtype=torch.float32) for path in (src, talker))
    p, q = (model(ids["input_ids"]).logits[0].detach().log_softmax(1) for model in models)
    assert report["kl"] == pytest.approx(float((p.exp() * (p - q)).sum(1).mean()), rel=0.01)
    assert report["top1_agreement"] == int((p.argmax(1) == q.argmax(1)).sum()) / 9

    own = ("--max-tokens", 20, "--context", 8)
    ours, same = (json.loads(cli("eval", m, *own, *flags).out) for m in (talker, src))
    assert (ours["tokens"], same["kl"], same["top1_agreement"]) == (20, 0, 1)
    assert ours["kl"] > 0
    assert "KL divergence 0.0" in cli("eval", talker, "--original", src, *own).out
    assert "needs --text, or --original" in cli("eval", talker).err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "utf-16-le"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_as_people_save_it(encoding, newline, tmp_path):
    (path := tmp_path / "text").write_text("café\nau lait\n", encoding, newline=newline)
    assert read_text(path) == "café\nau lait\n"


@pytest.mark.parametrize(
    ("encoding", "text"),
    [("cp1252", "one\ncafé au lait"), ("utf-16-le", "日本 and ASCII")],
)
def test_text_in_another_encoding_is_refused(encoding, text, tmp_path):
    (path := tmp_path / "text").write_text(text, encoding)
    with pytest.raises(wp.WeightpressError, match="save it as UTF-8"):
        read_text(path)


def test_the_refusal_names_the_line(tmp_path):
    (path := tmp_path / "text").write_bytes(b"many lines\n" * 5000 + b"caf\xe9\n")
    with pytest.raises(wp.WeightpressError, match="line 5001,"):
        read_text(path)


class Words:
    """A tokenizer that drops blanks, ends with a special token, and counts what it is given."""

    characters = 0

    def __call__(self, text, verbose):
        self.characters += len(text)
        return {"input_ids": [*text.split(" "), "end"] if "\n" in text else [*text.split(), "end"]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("start", ["", " " * 20_000, "é" * 20_000, "a\n" * 9000], ids=len)
def test_a_few_tokens_cost_no_more_from_a_longer_text(start, encoding, tmp_path):
    costs = []
    for words in (30_000, 300_000):
        text = start + "naïve 日本 " * words
        (path := tmp_path / "text").write_text(text, encoding, newline="\r\n")
        for count in (1, 700):
            found = read_tokens(path, [tokenizer := Words()], count)
            assert found == [Words()(text, False)["input_ids"][:count]]
        costs.append(tokenizer.characters)
    assert costs[0] == costs[1]
    path.write_text("two words")
    assert read_tokens(path, [Words()], 10**15) == [["two", "words", "end"]]


@pytest.mark.parametrize("style", ["bytes", "sentencepiece", "wordpiece"])
def test_a_long_text_is_tokenized_in_pieces_to_the_same_ids(style, tmp_path, monkeypatch):
    tokenizers = pytest.importorskip("tokenizers")
    prose = Path(json.__file__).read_text("utf-8") + " naïve 日本語"
    if style == "wordpiece":
        inner = tokenizers.BertWordPieceTokenizer()
    elif style == "bytes":
        inner = tokenizers.ByteLevelBPETokenizer(add_prefix_space=True)
    else:
        inner = tokenizers.SentencePieceBPETokenizer()
    inner.train_from_iterator([prose, "ab" * 40], vocab_size=600, show_progress=False)
    sizes = []

    def tokenizer(text, verbose):
        sizes.append(len(text))
        return {"input_ids": [1, *inner.encode(text).ids, 2]}

    monkeypatch.setattr("weightpress.calibration.text._PIECE", 1001)
    monkeypatch.setattr("weightpress.calibration.text._OVERLAP", 128)
    for text in (prose + "ab" * 3000 + " " * 5000 + prose, "short", prose * 4):
        (path := tmp_path / "text").write_text(text, "utf-8")
        expected = tokenizer(text, False)["input_ids"]
        sizes.clear()
        assert read_tokens(path, [tokenizer], None) == [expected]
    assert max(sizes) < 4000 < len(text) / 10


def test_a_failure_inside_transformers_is_one_line(talker, cli):
    (talker / "generation_config.json").write_text('{"bad_words_ids": [[100000]]}')
    run = cli("generate", talker, "a")
    assert (run.code, "LlamaForCausalLM cannot generate: " in run.err) == (1, True)


def test_a_model_in_a_subfolder(talker, src, tmp_path, cli):
    (text := tmp_path / "text").write_text("abcdefg")
    nested, flags = (talker.parent, "--subfolder", talker.name), ("--max-new-tokens", 2)
    assert cli("generate", *nested, "a", *flags).out == cli("generate", talker, "a", *flags).out
    original = ("--original", tmp_path, "--original-subfolder", src.name)
    runs = (
        cli("eval", *model, "--text", text, "--json")
        for model in ((*nested, *original), (talker, "--original", src))
    )
    ours, plain = ([row["perplexity"] for row in json.loads(run.out)["models"]] for run in runs)
    assert ours == plain
