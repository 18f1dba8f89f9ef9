"""`compare`, and `evaluate` in Python and for models that are not causal."""

import json
import shlex
import shutil
from xml.etree import ElementTree as ET

import pytest
import torch

import weightpress as wp
from tests.engines.live import stock, transformers

pytestmark = pytest.mark.filterwarnings("ignore:(Stock|vLLM|transformers)")


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text("The quick brown fox. " * 5)
    return tmp_path / "text.txt"


def test_each_command_gives_its_row(talker, src, tmp_path, text, cli):
    flags, out = ("--text", text, "--max-tokens", 40), tmp_path / "best"
    run = cli("compare", src, *flags, "--json", "--plot", plot := tmp_path / "plot.svg")
    trials = json.loads(run.out)["trials"]
    assert len(trials) == len(ET.parse(plot).findall("{*}circle")) == 7
    engines = {(t["format"], t["embeddings"]): t["engines"] for t in trials}
    assert (engines["int4", None], engines["int4", "int8"]) == (["transformers", "vLLM"], [])
    for trial in trials:
        beaten = any(t["nbytes"] < trial["nbytes"] and t["kl"] <= trial["kl"] for t in trials)
        assert not (trial["best"] and beaten)

    trial = min(trials, key=lambda trial: trial["nbytes"])
    assert trial["best"]
    cli(*(out if word == "OUT" else word for word in shlex.split(trial["command"])[1:]))
    assert wp.inspect(out).nbytes == trial["nbytes"]
    assert wp.evaluate(out, original=src, text=text, max_tokens=40).kl == trial["kl"]


def test_named_formats_and_one_that_does_not_fit(talker, src, cli):
    formats = ("--format", "int4:group_size=32", "--format", "int4:group_size=256")
    run = cli("compare", src, *formats, "--max-tokens", 16)
    assert "--format int4 --option group_size=32" in run.out
    assert "int4:group_size=256 was left out: group size 256" in run.out
    assert "int9" in cli("compare", src, "--format", "int9").err
    assert ".svg" in cli("compare", src, "--plot", src / "config.json").err


def test_a_live_model_scores_as_its_checkpoint(talker, src, tmp_path, text):
    wp.compress(src, out := tmp_path / "packed", "int4")
    live = wp.pack_model(stock(src), "int4").train()
    found = [wp.evaluate(model, original=src, text=text) for model in (live, out)]
    assert found[0].kl == found[1].kl > 0
    assert live.training


@pytest.mark.parametrize(
    ("name", "sizes", "has_logits"),
    [
        ("BertModel", {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 1}, False),
        ("T5ForConditionalGeneration", {"d_model": 64, "d_ff": 64, "num_layers": 1}, True),
    ],
)
def test_other_models_are_scored_by_their_outputs(
    name, sizes, has_logits, talker, tmp_path, text, cli
):
    model_class, src = getattr(transformers, name), tmp_path / "other"
    torch.manual_seed(0)
    model_class(model_class.config_class(vocab_size=96, **sizes)).save_pretrained(src)
    for file in talker.glob("tokenizer*"):
        shutil.copy(file, src)
    found = []
    for format in ("int8", "int4"):
        wp.compress(src, tmp_path / format, format)
        found.append(wp.evaluate(tmp_path / format, original=src, text=text, context=32))
    assert 0 < 5 * found[0].distance < found[1].distance < 1
    assert (found[1].kl is not None) == has_logits
    assert "The outputs differ by" in cli("eval", src, "--original", src, "--text", text).out
    assert "both --original and --text" in cli("eval", src, "--text", text).err
    assert "distance" in cli("compare", src, "--text", text, "--format", "int8").out
