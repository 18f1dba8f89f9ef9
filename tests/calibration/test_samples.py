"""From the user's data, or from none, to batches."""

import itertools
import json
import sys
import types

import pytest
import torch

import weightpress as wp
from tests.engines.live import small, transformers
from weightpress.calibration.samples import make_samples

tokenizers = pytest.importorskip("tokenizers")
BOS = 95
TEMPLATE = "{{ bos_token }}{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
TEXT = "".join(f"line {i}\n" for i in range(40))


@pytest.fixture(scope="module")
def model():
    return small("llama", intermediate_size=64, max_position_embeddings=128)


@pytest.fixture
def tokenizer():
    vocabulary = {chr(32 + i): i for i in range(94)} | {"\n": 94, "[B]": BOS}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    inner.post_processor = tokenizers.processors.TemplateProcessing("[B] $A", None, [("[B]", BOS)])
    found = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="[B]")
    found.chat_template = TEMPLATE
    return found


@pytest.fixture
def rows(model, tokenizer):
    def make(data, hold_out=False, **settings):
        calibration = wp.Calibration(data, **{"samples": 4, "length": 16} | settings)
        samples = make_samples(calibration, model, lambda: tokenizer, hold_out)
        calls = [*samples.fit, *samples.held_out]
        return [row for call in calls for row in call.kwargs["input_ids"].tolist()]

    return make


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\n")])
def test_a_text_file_gives_evenly_spaced_windows(rows, tokenizer, tmp_path, encoding, newline):
    (path := tmp_path / "text.txt").write_text(TEXT, encoding, newline=newline)
    ids = tokenizer(TEXT)["input_ids"][1:]
    assert rows(path) == rows([TEXT]) == [[BOS, *ids[at : at + 15]] for at in (0, 75, 150, 225)]


@pytest.mark.parametrize(
    ("kind", "settings", "length"),
    [("roberta", {"max_position_embeddings": 34}, 32), ("xlnet", {"d_head": 16}, 40)],
)
def test_samples_fit_the_models_positions(kind, settings, length):
    calibration = wp.Calibration([[3] * 200], samples=2, length=40)
    (call,) = make_samples(calibration, model := small(kind, **settings), lambda: None).fit
    assert model(**call.kwargs).logits.shape[:2] == (2, length)


def test_a_model_with_several_tables_of_tokens_needs_batches(model, monkeypatch):
    monkeypatch.setattr(model, "get_input_embeddings", torch.nn.ModuleList)
    with pytest.raises(wp.WeightpressError, match="needs batches"):
        make_samples(wp.Calibration(), model, lambda: None)


def test_held_out_samples_are_extra_and_distinct(rows):
    found = rows([TEXT], hold_out=True)
    assert len({tuple(row) for row in found}) == 5


def test_chats_get_the_models_own_template_and_one_bos(rows, tokenizer, tmp_path):
    chat = [{"role": "user", "content": "hello there"}, {"role": "assistant", "content": "hi"}]
    shared = [{"from": "human", "value": "hello there"}, {"from": "gpt", "value": "hi"}]
    lines = map(json.dumps, ({"messages": chat}, chat, {"conversations": shared}))
    (path := tmp_path / "chats.JSONL").write_text("\r\n\r\n".join(lines), "utf-8-sig")
    expected = tokenizer.apply_chat_template(chat, return_dict=False)
    assert expected.count(BOS) == 1
    assert rows(str(path), samples=3, length=40) == [expected] * 3


def test_rows_in_the_usual_forms_give_the_same_ids(rows, tokenizer, tmp_path):
    chat = [{"role": "user", "content": "hello\n\nyou"}, {"role": "assistant", "content": "hi"}]
    ids = tokenizer.apply_chat_template(chat, return_dict=False)
    forms = [
        {"text": tokenizer.apply_chat_template(chat, tokenize=False)},
        {"messages": json.dumps(chat)},
        {"conversation": chat},
        {"instruction": "hello", "input": "you", "output": "hi"},
        {"prompt": "hello\n\nyou", "completion": "hi"},
        {"prompt": chat[:1], "completion": chat[1:]},
    ]
    (path := tmp_path / "chats.txt").write_text(
        "\n".join(map(json.dumps, [*forms, {"text": None}]))
    )
    assert rows(path, samples=6, length=40) == [ids] * 6
    padded = {"input_ids": torch.tensor([*ids, 0]), "attention_mask": torch.tensor([*ids, 0]) != 0}
    assert rows([torch.tensor(ids), padded], samples=2, length=40) == [ids] * 2


def test_a_positional_mask_marks_padding(model):
    ids, mask = torch.ones(2, 4).long(), torch.ones(2, 4).tril().long()
    (call,) = make_samples(wp.Calibration([(ids, mask)]), model, lambda: None).fit
    assert [found.tolist() for found in call.masks] == [mask.bool().tolist()]


def test_short_texts_are_not_padded_and_fill_the_budget(rows):
    found = rows(f"text {'x' * (i % 5)}" for i in itertools.count())
    assert {len(row) for row in found} > {6}
    assert 48 <= sum(map(len, found)) <= 72


def test_a_hub_data_set_is_streamed(rows, monkeypatch):
    def load_dataset(name, config, streaming):
        assert (name, config, streaming) == ("some/data", "en", True)
        return {"test": [], "train_sft": itertools.repeat({"id": 1, "text": TEXT})}

    module = types.ModuleType("datasets")
    module.load_dataset, module.__spec__ = load_dataset, types.SimpleNamespace()
    monkeypatch.setitem(sys.modules, "datasets", module)
    assert rows("some/data:en") == rows([TEXT])


def test_the_model_writes_varied_samples_through_its_template(rows, tokenizer, model, monkeypatch):
    monkeypatch.setattr(model.generation_config, "eos_token_id", list(range(90)))
    found = rows(None, length=500)
    assert [len(row) for row in found] == [128] * 4
    assert len({tuple(row) for row in found}) == 4
    start = tokenizer("<user>")["input_ids"]
    assert [row[: len(start)] == start for row in found] == [False, True] * 2
    assert found == rows(None, length=500) != rows(None, length=500, seed=1)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "at least 32 tokens, got 0"),
        (b'"a"', "at least 32 tokens, got 2"),
        (b'"a"\n{oops', "line 2 is not JSON"),
        (b'{"prompt": "a"}', "line 1: needs one of the keys"),
        (b'[{"who": 1}]', "needs a role"),
        (b"3.5", "needs a text"),
        (b'{"input_ids": 5, "attention_mask": [1]}', "needs a text"),
        (b"\x89PNG\xff\xfe", "not Unicode"),
        (json.dumps([96] * 99).encode(), "token 96, but the model has only 96"),
    ],
)
def test_unusable_files(rows, tmp_path, content, message):
    (path := tmp_path / "data.jsonl").write_bytes(content)
    with pytest.raises(wp.WeightpressError, match=message):
        rows(path)


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        ("no such file.txt", {}, "is no file"),
        ([], {}, "is empty"),
        (3, {}, "cannot be a int"),
        ([torch.ones(1, 4).long(), "text"], {}, "mixes batches"),
        (None, {"samples": 0}, "samples must be"),
        (None, {"length": 1.5}, "length must be"),
    ],
)
def test_unusable_arguments(rows, data, settings, message):
    with pytest.raises(wp.WeightpressError, match=message):
        rows(data, **settings)
