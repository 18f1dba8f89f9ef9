"""The README of an output."""

import json
import re

import pytest
from huggingface_hub import ModelCard

import weightpress as wp

pytestmark = pytest.mark.filterwarnings("ignore:(Stock|vLLM)")
CARD = """---
license: apache-2.0
library_name: transformers
base_model: some/ancestor
tags:
- safetensors
- ONNX
- transformers.js
- café
model-index:
- name: Ours
  results: []
---

# Ours

It speaks --- well.
"""


def card_of(folder):
    return ModelCard((folder / "README.md").read_text("utf-8"))


def test_it_tells_what_the_model_is_and_keeps_the_sources_card(src, out):
    (src / "README.md").write_text(CARD, "utf-8")
    (src / "model.onnx").touch()
    report = wp.compress(src, out, "int4", base_model="some/model")
    card, worst = card_of(out), max(tensor.error for tensor in report.tensors)
    assert card.data.to_dict() == {
        "license": "apache-2.0",
        "library_name": "transformers",
        "base_model": "some/model",
        "base_model_relation": "quantized",
        "tags": ["safetensors", "café", "weightpress"],
    }
    facts = ("`some/model`", "`int4` (group_size=64", f"{worst:.0%} in the worst", "wp.load_model(")
    assert [fact for fact in facts if fact not in card.text] == []
    assert card.text.endswith("# Ours\n\nIt speaks --- well.\n")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_card_saved_on_windows_gives_the_same(encoding, src, tmp_path):
    for name, kind, end in ("plain", "utf-8", "\n"), ("other", encoding, "\r\n"):
        (src / "README.md").write_text(CARD, kind, newline=end)
        wp.compress(src, tmp_path / name)
    assert len({(tmp_path / name / "README.md").read_bytes() for name in ("plain", "other")}) == 1


@pytest.mark.parametrize(
    "text", ["---\n: [\n---\nbody", "---\n- a\n---\nbody", "body", "---\nbody"]
)
def test_a_header_that_is_no_metadata_stays_text(text, src, out):
    (src / "README.md").write_text(text)
    wp.compress(src, out)
    assert card_of(out).data.tags == ["weightpress"]
    assert card_of(out).text.endswith(f"\n{text}\n")


def test_the_sources_values_keep_their_spelling(src, out):
    header = b"language:\n- no\nversion: 1.10\ngated: true\nlicense: mit\n"
    (src / "README.md").write_bytes(b"---\n" + header + b"---\ncaf\xe9 au lait")
    wp.compress(src, out)
    text = (out / "README.md").read_bytes()
    assert (text.startswith(b"---\n" + header), text.endswith(b" au lait\n")) == (True, True)


def test_a_model_saved_over_the_output_does_not_inherit_its_facts(src, out):
    pytest.importorskip("transformers")
    (src / "README.md").write_text(CARD, "utf-8")
    wp.compress(src, out, "int8")
    wp.pack_model(wp.load_model(src), "int4").save_pretrained(out)
    card = card_of(out)
    assert ("int8" in card.text, "speaks" in card.text, card.data.license) == (
        False,
        True,
        "apache-2.0",
    )


def test_a_local_model_is_named_without_its_path(src, out, tmp_path):
    (src / "README.md").write_text(CARD, "utf-8")
    wp.compress(src.rename(tmp_path / "my`<b>model"), out)
    card = card_of(out)
    assert (card.data.base_model, "`my__b_model`" in card.text) == (None, True)
    assert str(tmp_path) not in card.content


def test_a_snapshot_tells_its_hub_id(src, out, tmp_path):
    (snapshots := tmp_path / "models--some--model" / "snapshots").mkdir(parents=True)
    wp.compress(src.rename(snapshots / "abc"), out)
    assert card_of(out).data.base_model == "some/model"


def test_a_calibrated_models_card_has_the_measured_loss(src, out):
    pytest.importorskip("transformers")
    rows = [[(i * j) % 96 for j in range(32)] for i in range(1, 9)]
    report = wp.compress(src, out, calibration=wp.Calibration(rows, samples=4, length=32))
    assert f"| KL divergence from the original | {report.kl:.2g}," in card_of(out).text


def test_the_card_follows_the_weights_through_other_commands(src, tmp_path):
    (src / "README.md").write_text(CARD, "utf-8")
    wp.compress(src, tmp_path / "gptq", "gptq")
    wp.convert(tmp_path / "gptq", tmp_path / "converted")
    wp.decompress(tmp_path / "converted", tmp_path / "dense")
    wp.compress(tmp_path / "dense", tmp_path / "again", "fp8")
    converted, dense, again = (card_of(tmp_path / n).text for n in ("converted", "dense", "again"))
    assert ("`gptq` layout" in converted, "converted to" in converted) == (False, True)
    assert ("load_model" in dense, "decoded to dense" in dense) == (False, True)
    assert re.findall(r"Format \| `(\w+)`|(rest of this card)", again) == [
        ("fp8", ""),
        ("", "rest of this card"),
    ]


def test_a_bad_base_model_is_refused(src, out, cli):
    done = cli("compress", src, out, "--base-model", json.dumps("a b"))
    assert (done.code, "Hub id" in done.err, out.exists()) == (1, True, False)
