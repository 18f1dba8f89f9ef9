"""Each file of a source is used, copied or named as left out. The weights are the named ones."""

import json

import pytest
import torch
from safetensors.torch import save_file

import weightpress as wp
from tests.checkpoint.models import Q, contents, llama, load, save
from tests.support import assert_same

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
INDEX = "model.safetensors.index.json"
COPIED = [
    *("README.md", "adapter_config.json", "adapter_model.safetensors", "sparse_linear.pt"),
    *("1_Pooling/config.json", "2_Dense/config.json", "2_Dense/model.safetensors"),
    "speech_tokenizer/model.safetensors",
]
REDUNDANT = [
    *("pytorch_model.bin", "model.fp16.safetensors", "consolidated.safetensors", "m.gguf"),
    *("optimizer.pt", "onnx/model.onnx", "onnx/vocab.txt", ".gitattributes", "quant_config.json"),
]
UNKNOWN = ["value_head.safetensors", "best.pt", "vae/model.safetensors", "vae/config.json"]


def add(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)


@pytest.mark.parametrize("command", ["compress", "decompress", "dry run"])
def test_every_file_is_accounted_for(command, src, out):
    add(src, [*COPIED, *REDUNDANT, *UNKNOWN, ".git/HEAD"])
    (src / "1_Pooling" / "link").symlink_to(src / "2_Dense")
    modules = [{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Dense"}]
    (src / "modules.json").write_text(json.dumps(modules))
    if command == "decompress":
        report = wp.decompress(src, out)
    else:
        report = wp.compress(src, out, "int4", dry_run=command == "dry run")

    def left_out(remarks):
        return " ".join(remark.partition("Left out")[2] for remark in remarks)

    assert [name for name in [*REDUNDANT, ".git/"] if name not in left_out(report.notes)] == []
    assert [n for n in [*UNKNOWN, "1_Pooling/link/"] if n not in left_out(report.warnings)] == []
    if command != "dry run":
        written = {path.as_posix(): data for path, data in contents(out).items()}
        usual = {"config.json", "model.safetensors", "tokenizer.json", "modules.json"}
        written["README.md"] = written["README.md"].split()[-1]  # the source's ends a new card
        assert {k: v.decode() for k, v in written.items() if k not in usual} == {
            n: n for n in COPIED
        }


def test_an_adapter_still_applies_to_the_output(src, out, tmp_path):
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    load_stock, ids = transformers.AutoModelForCausalLM.from_pretrained, torch.arange(9)[None]
    torch.manual_seed(0)
    plain = load_stock(src)(ids).logits.float()
    settings = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False, lora_alpha=64)
    peft.get_peft_model(load_stock(src), settings).save_pretrained(src)
    wanted = load_stock(src)(ids).logits.float()
    wp.compress(src, out, "int8")
    found = wp.load_model(out, device="cpu")(ids).logits.float()
    assert (found - wanted).norm() < 0.1 * (plain - wanted).norm()

    (src / "model.safetensors").unlink()
    for alone in (src, src / "adapter_model.safetensors"):
        with pytest.raises(wp.WeightpressError, match="PEFT adapter without its model"):
            wp.compress(alone, tmp_path / "other", "int8")


def test_an_index_that_omits_a_shard(tmp_path, out):
    src, last = save(tmp_path / "src", *llama(), shards=3), "model-00003-of-00003.safetensors"
    save_file({Q: torch.zeros(1)}, src / "model-00001-of-00007.safetensors")  # of an earlier save
    assert "of-00007" in wp.compress(src, out, "int4", dry_run=True).notes[0]
    homes = json.loads((src / INDEX).read_text())["weight_map"]
    homes = {name: home for name, home in homes.items() if home != last}
    (src / INDEX).write_text(json.dumps({"weight_map": homes}))
    with pytest.raises(wp.WeightpressError, match=f"omits the shard {last}"):
        wp.compress(src, out, "int4")
    (src / last).unlink()
    assert "only 2 of the 3 shards" in wp.compress(src, out, "int4").warnings[0]


@pytest.mark.parametrize(
    ("name", "by"),
    [
        ("other.safetensors", "config"),
        (INDEX, "config"),
        (INDEX, "user"),
        ("model.fp16.safetensors", "user"),
        ("pytorch_model.bin", "user"),
    ],
)
def test_the_named_weights_win_over_the_usual_ones(name, by, src, out):
    stale, config = load(src)
    tensors = {key: -tensor for key, tensor in stale.items()}
    if name == INDEX:
        save(src, tensors, config, shards=2)
        index = json.loads((src / INDEX).read_text()) | {"metadata": {}}
        (src / INDEX).write_text(json.dumps(index))
    else:
        (torch.save if name.endswith(".bin") else save_file)(tensors, src / name)
    if by == "config":
        (src / "config.json").write_text(json.dumps(config | {"transformers_weights": name}))
    source = src if by == "config" else src / name
    assert "Left out: model.safetensors" in wp.decompress(source, out).notes[0]
    assert_same(load(out)[0], tensors)
    assert load(out)[1] == config
    pytest.importorskip("transformers")
    assert_same(wp.load_model(source, device="cpu").state_dict()[Q], tensors[Q])


@pytest.mark.parametrize("name", ["gone.safetensors", "../src/model.safetensors", 3])
def test_a_config_that_names_weights_which_are_not_there(name, tmp_path):
    tensors, config = llama()
    with pytest.raises(wp.WeightpressError, match="names the weights"):
        wp.inspect(save(tmp_path / "src", tensors, config | {"transformers_weights": name}))


def test_a_variant_gives_way_to_its_plain_file(tmp_path):
    for name, dtype in (("", torch.float32), (".fp16", torch.float16)):
        path = tmp_path / f"diffusion_pytorch_model{name}.safetensors"
        save_file({"w": torch.ones(2, dtype=dtype)}, path)
    assert wp.inspect(tmp_path).tensors[0].dtype == "float32"


def test_a_subfolder(src, out, cli, tmp_path):
    nested = (src.parent, "--subfolder", f"./{src.name}/")
    assert "name a subfolder that does: src" in cli("inspect", src.parent).err
    assert cli("inspect", *nested).out == cli("inspect", src).out
    assert cli("compress", *nested, out, "--format", "gptq").code == 0
    assert cli("verify", *nested, out).code == 0
    for command in ("decompress", "convert"):
        assert cli(command, out.parent, tmp_path / command, "--subfolder", out.name).code == 0
        assert (tmp_path / command / "tokenizer.json").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda src: {"subfolder": "nowhere"}, "has no subfolder nowhere"),
        (lambda src: {"subfolder": "../src"}, "must lie inside"),
        (lambda src: {"subfolder": 1}, "must be a path"),
        (lambda src: {"revision": "v2"}, "needs a Hub id"),
        (lambda src: {"revision": 2}, "must name a branch"),
        (lambda src: {"src": src / "model.safetensors", "subfolder": "a"}, "is a file"),
        (lambda src: {"src": None}, "must be a path"),
        (lambda src: {"src": src / ("x" * 300)}, "cannot read|does not exist"),
        (lambda src: {"out": "a\0b"}, "must be a path"),
        (lambda src: {"out": src / ("x" * 300)}, "cannot write"),
        (lambda src: {"out": src / "config.json" / "out"}, "cannot write"),
    ],
)
def test_a_place_that_cannot_be(change, message, src, out):
    with pytest.raises(wp.WeightpressError, match=message):
        wp.compress(**{"src": src, "out": out, "format": "int4"} | change(src))
