"""A model loads and answers with no code from the Hub, whatever its files ask for."""

import json

import pytest
import torch

import weightpress as wp
from tests.checkpoint.models import llama, save
from tests.engines.live import assert_close, logits, small, transformers
from tests.support import run_python
from weightpress.planning.hub_kernel_guard import without_hub_kernels

pytestmark = pytest.mark.filterwarnings("ignore:(Stock|vLLM|transformers may)")
hub_kernels = pytest.importorskip("transformers.integrations.hub_kernels")


@pytest.fixture(autouse=True)
def fetched(monkeypatch):
    """The kernels that transformers has asked the Hub for."""
    names = []

    def fetch(name, *_, **__):
        names.append(name)
        raise ConnectionError(name)

    monkeypatch.setattr(hub_kernels, "get_kernel_hub", fetch, raising=False)
    return names


def edit(path, **settings):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | settings))


def test_layers_are_swapped_for_hub_kernels_only_on_request(talker, monkeypatch):
    asked = []
    monkeypatch.setattr(
        transformers.PreTrainedModel, "set_use_kernels", lambda _, use, *a, **k: asked.append(use)
    )
    wp.load_model(talker)
    wp.load_model(talker, use_kernels=True)
    assert asked == [False, True]


@pytest.mark.parametrize("name", ["kernels-community/flash-attn3", "flash_attention_2"])
def test_a_config_cannot_ask_for_a_kernel(name, talker, fetched):
    expected = logits(wp.load_model(talker, device="cpu"))
    edit(talker / "config.json", attn_implementation=name)
    assert_close(logits(wp.load_model(talker, device="cpu")), expected, 0)
    assert fetched == []


def test_a_layer_cannot_fetch_one_as_it_is_built(fetched):
    config = small("llama").config
    with without_hub_kernels(config, torch.device("cpu")), pytest.raises(OSError, match="use_kern"):
        transformers.models.rwkv.modeling_rwkv.load_wkv_cuda_kernel(16)
    assert fetched == []


@pytest.mark.parametrize("call", ["compress(src, src + '-int8', 'int8')", "load_model(src)"])
def test_a_model_cannot_fetch_one_as_it_is_imported(call, tmp_path):
    config = {"architectures": ["GPTNeoForCausalLM"], "model_type": "gpt_neo", "num_layers": 2}
    config |= {"attention_types": [[["global"], 2]], "hidden_size": 32, "vocab_size": 96}
    code = f"""if True:
        import contextlib, sys, kernels, weightpress
        kernels.get_kernel, src = lambda name, **_: print("fetched", name), sys.argv[1]
        with contextlib.suppress(weightpress.WeightpressError):  # the tensors are a Llama's
            weightpress.{call}
        print("transformers.models.gpt_neo.modeling_gpt_neo" in sys.modules)
    """
    run = run_python("-c", code, save(tmp_path / "src", llama()[0], config))
    assert run.stdout == "True\n", run.stderr


def test_a_model_that_needs_one_is_refused_on_a_gpu():
    with (
        pytest.raises(ValueError, match="use_kernels=True"),
        without_hub_kernels(transformers.MraConfig(), torch.device("cuda")),
    ):
        pass


@pytest.mark.parametrize("settings", [{"penalty_alpha": 0.6, "top_k": 4}, {"dola_layers": "high"}])
def test_generate_ignores_decoding_methods_that_live_on_the_hub(settings, talker, cli):
    command = ("generate", talker, "ab", "--max-new-tokens", 3, "--device", "cpu")
    expected = cli(*command).out
    edit(talker / "generation_config.json", **settings)
    assert cli(*command)[:2] == (0, expected)
