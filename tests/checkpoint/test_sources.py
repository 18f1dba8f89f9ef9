"""Checkpoints as they really arrive."""

import json
import re
from html.parser import HTMLParser

import pytest
import torch

import weightpress as wp
from tests.checkpoint.models import DOWN, Q, contents, llama, load, save
from tests.checkpoint.test_experts import EXPERTS
from tests.checkpoint.test_models import assert_close, logits, stock, transformers
from tests.support import assert_same
from weightpress.checkpoint.source import open_source

pytestmark = pytest.mark.filterwarnings("ignore:(Stock|vLLM|transformers m)")


@pytest.fixture
def clean(src, tmp_path):
    wp.compress(src, tmp_path / "clean", "int4")
    return load(tmp_path / "clean")


def assert_compresses_to(expected, source, out):
    wp.compress(source, out, "int4")
    assert_same(load(out)[0], expected[0])
    assert load(out)[1] == expected[1]
    assert wp.verify(source, out).ok


@pytest.mark.parametrize("kind", ["zip", "legacy", "shards"])
def test_pytorch_model_bin(kind, src, out, clean):
    tensors = load(src)[0]
    (src / "model.safetensors").unlink()
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    tensors[Q] = torch.nn.Parameter(tensors[Q].T.contiguous().T)
    tensors[DOWN] = torch.cat([tensors[DOWN]] * 2, 1)[:, 192:]
    if kind == "shards":
        homes = {k: f"pytorch_model-0000{1 + ('layers' in k)}-of-00002.bin" for k in tensors}
        (src / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": homes}))
        for home in set(homes.values()):
            torch.save({k: t for k, t in tensors.items() if homes[k] == home}, src / home)
    else:
        torch.save(tensors, src / "pytorch_model.bin", _use_new_zipfile_serialization=kind == "zip")
    assert {slot.held is None for slot in open_source(src).slots.values()} == {kind != "legacy"}
    assert_compresses_to(clean, src, out)
    assert not list(out.glob("pytorch*"))


def test_a_hub_cache_of_links_in_a_path_with_accents(src, tmp_path, clean):
    entry = tmp_path / "mes modèles" / "models--a--b"
    (snapshot := entry / "snapshots" / "abc").mkdir(parents=True)
    (entry / "blobs").mkdir()
    (src / "chat_template.jinja").write_text("{{ x }}")
    (src / "generation_config.json").write_text("{}")
    for number, path in enumerate(sorted(src.iterdir())):
        path.rename(entry / "blobs" / str(number))
        (snapshot / path.name).symlink_to(f"../../blobs/{number}")
    for source in (snapshot, entry, snapshot / "model.safetensors"):
        assert_compresses_to(clean, source, out := tmp_path / "déjà fait" / source.name)
        assert {path.name for path in out.iterdir()} == {path.name for path in snapshot.iterdir()}
        assert not any(path.is_symlink() for path in out.iterdir())
    (entry / "blobs" / "1").unlink()
    with pytest.raises(wp.WeightpressError, match=r"config\.json is a link to .* missing"):
        wp.inspect(snapshot)


def test_an_index_as_windows_saves_it_and_a_leftover_sparsity_config(tmp_path, out, clean):
    tensors, config = llama()
    left = {"quant_method": "compressed-tensors", "sparsity_config": {"format": "dense"}}
    src = save(tmp_path / "other", tensors, config | {"quantization_config": left}, shards=3)
    index = src / "model.safetensors.index.json"
    index.write_text(
        json.dumps(json.loads(index.read_text()), indent=1), "utf-8-sig", newline="\r\n"
    )
    assert_compresses_to(clean, src, out)


def test_a_weight_and_its_scale_in_different_shards(tmp_path, src, out, clean):
    scattered = save(tmp_path / "scattered", *clean, shards=5)
    assert wp.verify(src, scattered).ok
    wp.convert(scattered, out)
    assert_same(load(out)[0], clean[0])


@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.parametrize("format", ["int4", "lossless"])
def test_experts_fused_in_3d(format, turned, tmp_path, out):
    (tensors, config), generator = llama(), torch.manual_seed(0)
    shapes = {"gate_up_proj": (3, 128, 128), "down_proj": (3, 128, 64)}
    experts = {
        f"model.layers.0.mlp.experts.{name}": torch.randn(shape, generator=generator).bfloat16()
        for name, shape in shapes.items()
    }
    tensors |= {name: t.mT.contiguous() if turned else t for name, t in experts.items()}
    src = save(tmp_path / "src", tensors, config)
    with pytest.warns(UserWarning, match="fused in 3-D"):
        wp.compress(src, out, format)
    assert wp.verify(src, out).ok
    wp.decompress(out, tmp_path / "dense")
    restored, options = load(tmp_path / "dense")[0], {"group_size": 64} if format == "int4" else {}
    for name, stack in experts.items():
        each = torch.stack([wp.decode(wp.encode(matrix, format, **options)) for matrix in stack])
        assert_same(restored[name], each.mT if turned else each)


TINY = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
}
TOWER = TINY | {"image_size": 16, "patch_size": 8}


@pytest.mark.parametrize(
    ("kind", "auto", "settings"),
    [
        (
            "t5",
            "Seq2SeqLM",
            {"d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 1, "vocab_size": 96},
        ),
        ("bert", "SequenceClassification", TINY | {"vocab_size": 96}),
        (
            "llava",
            "ImageTextToText",
            {
                "text_config": TINY | {"vocab_size": 96},
                "vision_config": TOWER,
                "image_token_id": 95,
                "vision_feature_layer": -1,
            },
        ),
    ],
)
def test_encoders_and_vision_language_models(kind, auto, settings, tmp_path, out):
    auto, inputs = (
        getattr(transformers, f"AutoModelFor{auto}"),
        {"input_ids": torch.arange(12)[None]},
    )
    torch.manual_seed(0)
    auto.from_config(transformers.AutoConfig.for_model(kind, **settings)).save_pretrained(
        tmp_path / "src"
    )
    if kind == "t5":
        inputs["decoder_input_ids"] = inputs["input_ids"]
    if kind == "llava":
        inputs["input_ids"][0, :4], inputs["pixel_values"] = 95, torch.randn(1, 3, 16, 16)
    mixed = {"ignore": "down_proj", "layers": {"mlp|o_proj": "int8"}} if kind == "llava" else {}
    report = wp.compress(tmp_path / "src", out, "int4", **mixed)
    assert not any(row.format for row in report.tensors if re.search("vision|projector", row.name))
    wp.decompress(out, tmp_path / "dense")
    expected = auto.from_pretrained(tmp_path / "dense")(**inputs).logits
    assert_close(wp.load_model(out, device="cpu")(**inputs).logits, expected, 1e-4)
    if kind == "t5":
        assert "cannot load T5" in report.warnings[0]
    else:
        assert_close(auto.from_pretrained(out)(**inputs).logits, expected, 1e-4)


def test_formats_by_layer(src, out, tmp_path, cli):
    rules = ("--layer", r"0\.self_attn\.(?=q)=fp8", "--layer", "mlp=int8:symmetric=false")
    rows = json.loads(cli("compress", src, out, *rules, "--group-size", 32, "--json").out)[
        "tensors"
    ]
    found = {row["name"]: (row["format"], row["options"]) for row in rows}
    assert found[Q] == found[Q.replace("q_", "v_")] == ("fp8", {"strategy": "channel"})
    assert found[DOWN] == ("int8", {"group_size": 32, "symmetric": False})
    assert found[Q.replace("q_", "o_")] == ("int4", {"group_size": 32, "symmetric": True})
    assert wp.verify(src, out).ok
    wp.decompress(out, tmp_path / "dense")
    assert_same(logits(stock(out)), logits(stock(tmp_path / "dense")))


def test_a_tower_is_compressed_only_by_name(tmp_path):
    tensors, config = llama()
    tensors[tower := "model.vision_tower.layers.0.mlp.fc1.weight"] = tensors[Q].clone()
    src = save(tmp_path / "src", tensors, config)
    for pattern, format in [("mlp", None), ("vision.*mlp", "int8")]:
        report = wp.compress(src, tmp_path / "out", "int4", layers={pattern: "int8"}, dry_run=True)
        assert {row.name: row.format for row in report.tensors}[tower] == format


def test_stock_transformers_finds_what_the_config_names(src, tmp_path, out):
    """Experts in a format of their own, a model without its head, and a head called decoder."""
    settings = {"mlp_only_layers": [0], "num_hidden_layers": 2}
    config = transformers.AutoConfig.for_model(
        "qwen3_moe", vocab_size=96, **TINY | EXPERTS["qwen3_moe"] | settings
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "moe")
    ids = ("pad", "bos", "eos", "cls", "sep")
    config = transformers.ModernBertConfig(
        vocab_size=96, **TINY, **{f"{k}_token_id": 0 for k in ids}
    )
    transformers.AutoModelForMaskedLM.from_config(config).save_pretrained(tmp_path / "bert")
    for name, auto, format, options in [
        ("moe", "ForCausalLM", "int4", {"layers": {"experts": "int8"}}),
        ("src", "", "fp8", {"ignore": "down_proj"}),
        ("bert", "ForMaskedLM", "fp8", {}),
    ]:
        wp.compress(tmp_path / name, out / name, format, **options)
        wp.decompress(out / name, out / f"{name}-dense")
        auto = getattr(transformers, f"AutoModel{auto}")
        packed, dense = (
            auto.from_pretrained(out / n)(torch.arange(9)[None])[0] for n in (name, f"{name}-dense")
        )
        assert_close(packed.float(), dense.float(), 1e-4)


def test_side_files_behind_links_and_pointers(src, tmp_path, out):
    (tmp_path / "templates").mkdir()
    (tmp_path / "templates" / "tool.jinja").write_text("x")
    (src / "templates").symlink_to(tmp_path / "templates")
    (src / "up").symlink_to("..")
    (out / "lost+found").mkdir(parents=True)
    wp.compress(src, out, "int4")
    assert (out / "templates" / "tool.jinja").read_text() == "x"
    (src / "tokenizer.json").write_text("version https://git-lfs")
    with pytest.raises(wp.WeightpressError, match=r"tokenizer\.json is a Git LFS pointer"):
        wp.compress(src, tmp_path / "other", "int4")


def test_a_mix_that_no_peer_can_hold(src, out, tmp_path):
    with pytest.warns(UserWarning, match="'qproj' matches no tensor"):
        wp.compress(src, out, "gptq", layers={"down": "lossless", "qproj": "int8"})
    assert wp.verify(src, out).ok
    model = wp.load_model(out).model.layers[0].mlp
    assert (model.up_proj.prepared.format, model.down_proj.prepared.format) == ("gptq", "lossless")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= dict(attributes).keys()

    def handle_data(self, data):
        self.text += data


def test_the_report(tmp_path, out, cli):
    tensors, config = llama()
    tensors['<script src="x">\x1b.weight'] = tensors[Q] ** 3
    src, path = save(tmp_path / "src", tensors, config), out / "report.html"
    before = contents(src)
    assert cli("compress", src, out, "--report", path, "--ignore", "down").code == 0
    page = Page(path)
    assert page.tags.count("rect") == 13
    assert not {"script", "link", "img"} & set(page.tags)
    assert not {"src", "href"} & page.attributes
    worst = page.text.partition("The worst layers")[2]
    assert worst.index(r'<script src="x">\x1b.weight') < worst.index("_proj")
    assert all(
        word in worst.partition("stayed dense")[2] for word in (DOWN, "ignored", "embedding")
    )
    assert contents(src) == before
    for flags, word in [(["--dry-run"], "no errors"), (["--format", "lossless"], "None: every")]:
        cli("compress", src, tmp_path / "other", "--report", path, *flags)
        assert word in Page(path).text
