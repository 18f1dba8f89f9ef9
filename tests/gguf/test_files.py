"""Whole GGUF files, written and read. `llama_cpp.py` checks them against llama.cpp itself."""

import json
import re
import struct

import numpy
import pytest
import torch
from safetensors.torch import save_file

import weightpress as wp
from tests.checkpoint.io.test_hub import REPO, hub  # noqa: F401
from tests.checkpoint.models import Q, load
from tests.engines.live import assert_close, logits, packed_layers, stock
from tests.gguf.models import KINDS, TEXT, gguf, original_ids, tensors_of, types_of, write_model
from tests.support import assert_same
from weightpress.engines.generate import load_tokenizer
from weightpress.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_model("llama", tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def file(llama, tmp_path_factory):
    wp.compress(llama, path := tmp_path_factory.mktemp("file") / "model.gguf", "q4_0")
    return path


def rewrite(file, path, tensors=None, keys=None, **options):
    """A copy by the gguf package's writer. A key or a tensor that is None is left out."""
    reader = gguf.GGUFReader(file)
    keys = {"general.architecture": "llama"} | (keys or {})
    writer = gguf.GGUFWriter(path, keys["general.architecture"], **options)
    for name, field in reader.fields.items():
        value = keys.get(name, field.contents())
        if value is not None and not name.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(name, value, *field.types)
    for name in keys.keys() - reader.fields.keys():
        writer.add_key_value(name, keys[name], gguf.GGUFValueType.get_type(keys[name]))
    old = {tensor.name: (tensor.data, tensor.tensor_type) for tensor in reader.tensors}
    for name, tensor in (old | (tensors or {})).items():
        if tensor:
            writer.add_tensor(name, tensor[0], raw_dtype=tensor[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("kind", KINDS)
def test_each_architecture_comes_back_whole(kind, tmp_path):
    src = write_model(kind, tmp_path / "src")
    wp.compress(src, exact := tmp_path / "exact.gguf", "q8_0", ignore=".*")
    assert_close(logits(wp.load_model(exact, device="cpu")), logits(stock(src)), 1e-4)
    tokenizer = load_tokenizer(exact)
    assert tokenizer(TEXT)["input_ids"] == original_ids(src)
    chat = [{"role": "user", "content": "hi"}]
    assert tokenizer.apply_chat_template(chat, tokenize=False) == "hi<|end|>"

    wp.compress(src, packed := tmp_path / "packed.gguf", "q5_1", embeddings="q8_0")
    wp.decompress(packed, tmp_path / "dense")
    model = wp.load_model(packed, dtype=torch.float32, device="cpu")
    assert not any(p.ndim > 1 and p.numel() > 1024 for p in model.parameters())
    assert_close(logits(model), logits(stock(tmp_path / "dense", dtype=torch.float32)), 1e-3)


def test_the_gguf_package_decodes_our_weights_with_the_heads_interleaved(llama, file, tmp_path):
    wp.decompress(file, tmp_path)
    ours, stored = load(tmp_path)[0][Q], tensors_of(file)["blk.0.attn_q.weight"]
    assert_same(ours, wp.decode(wp.encode(load(llama)[0][Q], "q4_0")))
    theirs = torch.from_numpy(gguf.dequantize(stored.data, stored.tensor_type))
    assert_same(theirs[64:128:2], ours[64:96])
    assert_same(theirs[65:128:2], ours[96:128])


def test_a_mix_follows_llama_cpps_rules(tmp_path):
    src = write_model("qwen2", tmp_path / "src", num_hidden_layers=8, intermediate_size=96)
    wp.compress(src, file := tmp_path / "model.gguf")
    types = types_of(file)
    assert "".join(types[f"blk.{i}.attn_v.weight"][1] for i in range(8)) == "64464466"
    assert [types[f"blk.{i}.ffn_down.weight"] for i in (0, 1)] == ["Q8_0", "Q5_0"]
    assert (types["token_embd.weight"], types["blk.0.attn_q.bias"]) == ("Q6_K", "F32")
    assert "output.weight" not in types


def test_the_commands_take_a_file(llama, file, cli, tmp_path):
    (text := tmp_path / "text.txt").write_text(TEXT * 3, encoding="utf-8")
    assert "q4_0" in cli("inspect", file).out
    assert cli("generate", file, "In 2031", "--max-new-tokens", 2).code == 0
    assert "KL" in cli("eval", file, "--original", llama, "--text", text).out
    assert cli("verify", llama, file).code == 0


def test_split_files_and_the_hub(file, hub, tmp_path):  # noqa: F811
    (folder := tmp_path / "repo").mkdir()
    rewrite(file, folder / "m.gguf", split_max_tensors=12)
    first, *others = sorted(folder.iterdir())
    hub.push(folder)
    wanted = logits(wp.load_model(file))
    assert wp.inspect(f"{REPO}/{first.name}").nbytes == wp.inspect(file).nbytes
    assert not hub.downloads
    for path in (first, others[0], f"{REPO}/{first.name}"):
        assert_same(logits(wp.load_model(path)), wanted)
    others[-1].unlink()
    with pytest.raises(InputError, match=f"{others[-1].name} is missing"):
        wp.inspect(first)


def test_a_type_without_a_kernel_is_decoded_with_a_note(file, tmp_path):
    weight = numpy.random.default_rng(0).integers(-1, 2, (256, 256)).astype(numpy.float32)
    kind = gguf.GGMLQuantizationType.TQ2_0
    changed = {"blk.0.ffn_up.weight": (gguf.quantize(weight, kind), kind)}
    with pytest.warns(UserWarning, match="TQ2_0, for which weightpress has no kernel"):
        model = wp.load_model(rewrite(file, tmp_path / "m.gguf", changed), dtype=torch.float32)
    assert_same(model.model.layers[0].mlp.up_proj.weight.detach().cpu(), torch.from_numpy(weight))
    assert "model.layers.0.mlp.gate_proj" in packed_layers(model)


def test_a_cut_or_lying_header_is_refused(file, tmp_path):
    data, broken = file.read_bytes(), tmp_path / "broken.gguf"
    record = data.index(b"blk.0.attn_q.weight") + len("blk.0.attn_q.weight")
    array = data.index(b"tokenizer.ggml.tokens") + len("tokenizer.ggml.tokens") + 8
    lies = [8, 16, 24, array, array + 8, record, record + 4, record + 12, record + 20, record + 24]
    cases = [data[:size] for size in (0, 3, 20, array + 40, record + 9, len(data) - 64)]
    cases += [data[:at] + struct.pack("<Q", 2**62 + 2**30) + data[at + 8 :] for at in lies]
    for case in cases:
        broken.write_bytes(case)
        with pytest.raises(InputError, match=r"broken\.gguf: .*(truncated|not a GGUF|lacks)"):
            wp.inspect(broken)


@pytest.mark.parametrize(
    ("tensors", "keys", "message"),
    [
        ({"blk.1.ffn_up.weight": None}, {}, "lacks the tensor blk.1.ffn_up.weight"),
        ({}, {"general.architecture": "mamba"}, "its architecture is 'mamba'"),
        ({}, {"llama.block_count": 2**30}, "tensors for 1,073,741,824 blocks"),
        ({}, {"llama.rope.scaling.attn_factor": 0.5}, "attn_factor of 0.5"),
        ({}, {"llama.attention.causal": False}, "not causal"),
        ({}, {"llama.block_count": 1}, "holds blk.1"),
        ({}, {"llama.embedding_length": None}, "embedding_length must be a positive integer"),
        ({}, {"llama.feed_forward_length": 512}, r"ffn_gate.weight is \[256, 256\], but"),
    ],
)
def test_keys_that_do_not_match_the_tensors_are_refused(file, tensors, keys, message, tmp_path):
    with pytest.raises(InputError, match=message):
        wp.inspect(rewrite(file, tmp_path / "m.gguf", tensors, keys))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("config.json", {"model_type": "olmo"}, "not for 'olmo'"),
        ("config.json", {"hidden_act": "relu"}, "hidden_act = silu, not relu"),
        ("config.json", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        ("tokenizer.json", {"pre_tokenizer": {"type": "Whitespace"}}, "none of llama.cpp's split"),
        ("tokenizer.json", {"normalizer": {"type": "Lowercase"}}, "normalizes with Lowercase"),
    ],
)
def test_what_llama_cpp_would_run_differently_is_refused(name, change, message, tmp_path):
    path = write_model("llama", tmp_path / "src") / name
    path.write_text(json.dumps(json.loads(path.read_bytes()) | change))
    with pytest.raises(InputError, match=message):
        wp.compress(tmp_path / "src", tmp_path / "model.gguf")
    assert [path.name for path in tmp_path.iterdir()] == ["src"]


def test_a_file_is_written_whole_or_not_at_all(llama, file, tmp_path):
    def interrupt(*arguments):
        calls.append(arguments)
        if len(calls) == 5:
            raise KeyboardInterrupt

    calls, path = [], tmp_path / "model.gguf"
    with pytest.raises(KeyboardInterrupt):
        wp.compress(llama, path, "q4_0", progress=interrupt)
    assert not path.exists()
    wp.compress(llama, path, "q4_0")
    with pytest.raises(InputError, match="exists"):
        wp.compress(llama, path, "q8_0")
    assert path.read_bytes() == file.read_bytes()
    assert [*tmp_path.iterdir()] == [path]


@pytest.mark.parametrize("mix", ["q4_0", "q3_k_m"])
def test_calibration_beats_rounding(llama, mix, tmp_path):
    ids = torch.randint(4, 40, (16, 64), generator=torch.Generator().manual_seed(0))
    calibration = wp.Calibration([{"input_ids": batch} for batch in ids.split(4)])
    wp.compress(llama, tmp_path / "rounded.gguf", mix)
    wp.compress(llama, tmp_path / "fitted.gguf", mix, calibration=calibration)
    rounded, fitted = (
        wp.evaluate(tmp_path / f"{name}.gguf", original=llama, text=ids[0].flip(0).tolist()).kl
        for name in ("rounded", "fitted")
    )
    assert fitted < 0.7 * rounded
    assert types_of(tmp_path / "fitted.gguf") == types_of(tmp_path / "rounded.gguf")


def test_max_size_chooses_among_the_types(tmp_path):
    src = write_model("qwen3_moe", tmp_path / "src")
    report = wp.compress(src, file := tmp_path / "model.gguf", max_size=700_000)
    assert 650_000 < sum(t.n_bytes for t in tensors_of(file).values()) == report.nbytes <= 700_000
    assert len({*types_of(file).values()}) > 2
    assert logits(wp.load_model(file)).isfinite().all()


@pytest.mark.parametrize(
    ("format", "options", "kind"),
    [("int4", {}, "Q4_0"), ("awq", {}, "Q5_0"), ("int7", {}, "Q8_0"), ("mxfp4", {}, "MXFP4")],
)
def test_convert_is_exact_in_both_directions(llama, format, options, kind, tmp_path):
    steps = tmp_path / "ours", tmp_path / "model.gguf", tmp_path / "back"
    wp.compress(llama, steps[0], format, dtype="float16", **options)
    wp.convert(*steps[:2])
    wp.convert(*steps[1:])
    assert types_of(steps[1])["blk.0.attn_q.weight"] == kind
    for number, step in enumerate(steps):
        wp.decompress(step, tmp_path / str(number))
    first, *others = (load(tmp_path / str(number))[0][Q].half() for number in range(3))
    assert all(torch.equal(first, other) for other in others)


def test_convert_says_why_it_would_not_be_exact(llama, tmp_path):
    wp.compress(llama, offsets := tmp_path / "offsets.gguf", "q4_1")
    with pytest.raises(InputError, match="float offsets"):
        wp.convert(offsets, tmp_path / "out")
    wp.compress(llama, tmp_path / "nf4", "nf4")
    with pytest.raises(InputError, match=r"no block type of llama\.cpp holds the values of nf4"):
        wp.convert(tmp_path / "nf4", tmp_path / "out.gguf")


def test_the_least_size_counts_the_ropes_tensors(llama, tmp_path):
    with pytest.raises(InputError, match="the least") as refusal:
        wp.compress(llama, file := tmp_path / "model.gguf", max_size=1)
    least = int(re.search(r"[\d,]+$", str(refusal.value))[0].replace(",", ""))
    wp.compress(llama, file, max_size=least)
    assert sum(tensor.n_bytes for tensor in tensors_of(file).values()) == least


def test_a_file_of_floats_rounds_only_matrices_and_can_be_quantized(llama, file, tmp_path):
    wp.compress(llama, dense := tmp_path / "dense.gguf", "bf16")
    wp.compress(dense, again := tmp_path / "again.gguf", "q4_0")
    for name in ("output_norm.weight", "rope_freqs.weight"):
        assert (tensors_of(again)[name].data == tensors_of(file)[name].data).all()
    with pytest.raises(InputError, match="does not go with the dtype"):
        wp.compress(llama, tmp_path / "other.gguf", "bf16", dtype="float16")


def test_gemma_3_with_a_tower_verifies_and_never_runs_in_fp16(tmp_path):
    tensors, config = load(src := write_model("gemma3_text", tmp_path / "src"))
    tensors = {f"language_model.{name}": tensor for name, tensor in tensors.items()}
    (src / "config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": config}))
    save_file(tensors | {"vision_tower.weight": torch.ones(4)}, src / "model.safetensors")
    wp.compress(src, file := tmp_path / "model.gguf", "f16")
    assert 0 < max(row.error or 0 for row in wp.verify(src, file).tensors) < 1e-3
    assert wp.load_model(file).dtype == torch.bfloat16


def test_eval_allows_for_padded_rows_and_a_stray_token_id(llama, file, tmp_path):
    tables = {name: tensors_of(file)[name] for name in ("token_embd.weight", "output.weight")}
    cut = {name: (table.data[:400], table.tensor_type) for name, table in tables.items()}
    path = rewrite(file, tmp_path / "m.gguf", cut, {"tokenizer.ggml.bos_token_id": 2**32 - 1})
    whole, trimmed = (wp.evaluate(f, original=llama, text=[*range(64)]).kl for f in (file, path))
    assert trimmed == pytest.approx(whole, rel=0.1)


def test_what_no_file_can_tell_llama_cpp_gets_a_warning(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 32, "long_factor": [2.0] * 32}
    sizes = {"rope_parameters": rope, "original_max_position_embeddings": 64}
    path = write_model("phi3", tmp_path / "src", **sizes) / "tokenizer.json"
    tokenizer = json.loads(path.read_bytes())
    tokenizer["added_tokens"][3]["lstrip"] = True
    first = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
    path.write_text(json.dumps(tokenizer | {"normalizer": None, "pre_tokenizer": first}))
    said = " ".join(wp.compress(path.parent, tmp_path / "model.gguf", "f16").warnings)
    assert all(part in said for part in ("-c 64", "keeps the spaces", "puts a space"))


@pytest.mark.parametrize("format", ["q4_1", "q4_k", "iq4_nl"])
def test_pruning_needs_a_code_for_zero(llama, format, tmp_path):
    with pytest.raises(InputError, match="no code for zero"):
        wp.compress(llama, tmp_path, format, prune="2:4")


def test_a_folder_of_gguf_files_gets_a_hint(file):
    with pytest.raises(InputError, match=r"name a GGUF file, such as model\.gguf"):
        wp.inspect(file.parent)


@pytest.mark.usefixtures("keeping_packed")
def test_from_pretrained_keeps_a_file_packed(file):
    model = stock(file.parent, gguf_file=file.name)
    asked = stock(file.parent, gguf_file=file.name, attn_implementation="eager", pad_token_id=7)
    assert (asked.config._attn_implementation, asked.config.pad_token_id) == ("eager", 7)
    assert packed_layers(model)
    assert_same(logits(model), logits(wp.load_model(file, device="cpu")))
