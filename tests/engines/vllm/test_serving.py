"""The real vLLM gives the tokens of `load_model`. Run it with `make test-vllm`."""

import json
import os
import re

import pytest
import torch

os.environ["TRITON_INTERPRET"] = "1"

import weightpress as wp
from tests.checkpoint.models import llama, load, save
from tests.engines.live import SMOL, small
from tests.engines.test_experts import as_gpt_oss_ships, expert_model
from tests.gguf.models import write_model
from tests.support import run_python
from tests.vectors import FOLDER

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ON_A_CPU = {
    "VLLM_TARGET_DEVICE": "cpu",
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
PROMPTS, TOKENS = [[5, 9, 33, 2, 71, 40], [17, 60, 8]], 4
UNPACKED = r"embed|lm_head|\.(gate|router)\."
TAKE_OVER = {"quantization": "weightpress"}


def serve(folder, prompts=PROMPTS, **options):
    arguments = map(json.dumps, (prompts, TOKENS, {"model": str(folder), **options}))
    return run_python("-m", "tests.engines.vllm.serve", *arguments, env=ON_A_CPU, timeout=900)


def assert_serves(folder, ranks, prompts=PROMPTS, dense=UNPACKED, **options):
    run = serve(folder, prompts, tensor_parallel_size=ranks, **options)
    assert "RESULT" in run.stdout, run.stdout[-6000:] + run.stderr[-6000:]
    result = json.loads(run.stdout.partition("RESULT")[2].splitlines()[0])
    model, expected = wp.load_model(folder, dtype=torch.float32), []
    for ids in map(list, prompts):
        for _ in range(TOKENS):
            with torch.no_grad():
                ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
        expected.append(ids[-TOKENS:])
    assert result["tokens"] == expected
    assert [rank["cache_follows_weights"] for rank in result["ranks"]] == [True] * ranks
    assert [rank["planned_while_serving"] for rank in result["ranks"]] == [0] * ranks
    assert all(re.search(dense, name) for rank in result["ranks"] for name in rank["dense"])
    return result["ranks"]


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("format", ["int4", "lossless"])
def test_smollm2(format, ranks, tmp_path):
    wp.compress(SMOL, tmp_path, format)
    options = TAKE_OVER if format == "int4" else {}
    held = assert_serves(tmp_path, ranks, [[504, 3575, 282, 4649, 314]], **options)
    assert format == "int4" or not any(rank["dense"] for rank in held)


@pytest.mark.parametrize("ranks", [1, 2])
def test_quantized_embeddings(ranks, tmp_path):
    src = save(tmp_path / "src", *llama())
    wp.compress(src, out := tmp_path / "out", "int4", embeddings="int8")
    assert not any(rank["dense"] for rank in assert_serves(out, ranks))


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_sparse_model_on_the_kernels(ranks, tmp_path):
    src = save(tmp_path / "src", *llama(inner=200, tied=False))
    layers = {"o_proj": "bitmask", "0.mlp": "sparse24"}
    wp.compress(src, tmp_path / "out", "sparse24+int4", prune="2:4", layers=layers)
    options = {"additional_config": {"weightpress": {"backend": "triton"}}}
    assert all(rank["kernels"] for rank in assert_serves(tmp_path / "out", ranks, **options))


@pytest.mark.parametrize(
    ("kind", "format", "ranks", "options"),
    [
        (
            "mixtral",
            "int4",
            1,
            TAKE_OVER | {"additional_config": {"weightpress": {"backend": "triton"}}},
        ),
        ("qwen3_moe", "lossless", 2, {}),
        ("mixtral", "awq", 2, TAKE_OVER | {"enable_expert_parallel": True}),
        ("gpt_oss", None, 2, TAKE_OVER),
    ],
)
def test_experts(kind, format, ranks, options, tmp_path):
    folder = expert_model(kind, tmp_path / "src", hidden_size=128)
    if format:
        wp.compress(folder, folder := tmp_path / "out", format)
    else:
        as_gpt_oss_ships(folder)
    assert_serves(folder, ranks, dense=UNPACKED + r"|attn" * (not format), **options)


@pytest.mark.parametrize(
    ("kind", "mix", "ranks"),
    [
        ("llama", "q4_k_m", 1),
        ("llama", "q3_k_m", 2),
        ("qwen3_moe", "q4_0", 1),
        ("gemma3_text", "q8_0", 1),
        ("phi3", "iq4_xs", 2),
        ("qwen2", "bf16", 1),
    ],
)
def test_a_gguf_file(kind, mix, ranks, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    wp.compress(write_model(kind, tmp_path / "src"), file := tmp_path / "model.gguf", mix)
    dense = "." if mix == "bf16" else r"\.gate\."
    assert_serves(file, ranks, dense=dense, skip_tokenizer_init=False)


def test_gptq_with_shuffled_columns(tmp_path):
    wp.compress(save(tmp_path / "src", *llama(tied=False)), out := tmp_path / "out", "gptq")
    (tensors, config), generator = load(out), torch.manual_seed(0)
    for key in [key for key in tensors if key.endswith("g_idx")]:
        tensors[key] = tensors[key][torch.randperm(len(tensors[key]), generator=generator)]
    config["quantization_config"]["desc_act"] = True
    assert_serves(save(out, tensors, config), 2, **TAKE_OVER)


def test_a_packed_head_is_untied(tmp_path):
    tensors, config = llama(tied=False)
    head = wp.encode(tensors["lm_head.weight"], "int4", group_size=64).tensors
    wp.compress(save(tmp_path / "src", tensors, config), out := tmp_path / "out", "int4")
    tensors, config = load(out)
    del tensors["lm_head.weight"]
    tensors |= {f"lm_head.{name}": tensor for name, tensor in head.items()}
    assert_serves(save(out, tensors, config | {"tie_word_embeddings": True}), 1, **TAKE_OVER)


def test_a_sparse_checkpoint_of_compressed_tensors():
    folder = FOLDER / "sparse_checkpoints" / "bitmask_bf16"
    assert_serves(folder, 1, [[1, 2, 3]], **TAKE_OVER)


def test_a_model_that_rearranges_its_weights_is_refused(tmp_path):
    small("bloom", hidden_size=128).save_pretrained(tmp_path / "src")
    wp.compress(tmp_path / "src", tmp_path / "out", "int8")
    assert (
        "query_key_value.weight: vLLM rearranges it" in serve(tmp_path / "out", **TAKE_OVER).stderr
    )


def test_unasked_it_takes_nothing_over_and_another_version_is_refused(tmp_path):
    wp.compress(save(tmp_path / "src", *llama()), tmp_path / "out", "int4")
    code = """if True:
        import sys
        from vllm.engine.arg_utils import EngineArgs
        config = EngineArgs(sys.argv[1], skip_tokenizer_init=True).create_model_config()
        print("METHOD", config.quantization)
        print("LOADED", "weightpress.engines.vllm._loading" in sys.modules)
        from weightpress.engines import vllm
        vllm.SERVED = "0.1"
        vllm._config.WeightpressConfig.from_config({})
    """
    run = run_python("-c", code, tmp_path / "out", env=ON_A_CPU)
    assert "METHOD compressed-tensors\nLOADED False" in run.stdout
    assert "can serve models in vLLM 0.1, but 0.35" in run.stderr
