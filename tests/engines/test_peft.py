"""PEFT over packed layers: merging, DoRA, initialisers, and counting."""

import copy
import re

import pytest
import torch

import weightpress as wp
from tests.engines.live import assert_close, logits, packed_layers, small, transformers
from tests.support import assert_same, run_python

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore:(Stock|vLLM|fan_in_fan_out|Pruning|Without)")
TARGETS = ["q_proj", "k_proj", "down_proj"]


def llama(format=None, **options):
    model = small("llama", intermediate_size=128)
    return wp.pack_model(model, format, **options) if format else model


def decoded(packed):
    """A dense Llama with the packed one's values."""
    dense = llama()
    for name, layer in packed_layers(packed).items():
        dense.get_submodule(name).weight.data = wp.decode(layer.prepared.to_packed())
    return dense


def adapt(model, config=None, **settings):
    """With an adapter that is as if trained."""
    torch.manual_seed(1)
    model = peft.get_peft_model(
        model, config or peft.LoraConfig(target_modules=TARGETS, **settings)
    )
    generator = torch.Generator().manual_seed(2)
    for _, parameter in sorted(model.named_parameters()):
        if parameter.requires_grad:
            parameter.data += 0.03 * torch.randn(parameter.shape, generator=generator)
    return model.eval()


def codes(model):
    return {n: wp.decode(m.prepared.to_packed()) for n, m in packed_layers(model).items()}


@pytest.mark.parametrize("format", ["int8", "int4", "nf4", "fp8", "gptq", "q8_0"])
@pytest.mark.parametrize("safe", [False, True])
def test_merging_encodes_the_merged_weight_and_tells_the_loss(format, safe, out):
    packed = llama(format)
    exact = adapt(decoded(packed)).merge_and_unload()
    with pytest.warns(UserWarning, match="merged into 3 packed layers") as caught:
        merged = adapt(packed).merge_and_unload(safe_merge=safe)
    errors = sizes = 0
    for name, layer in packed_layers(merged).items():
        if name.endswith(tuple(TARGETS)):
            stored, wanted = layer.prepared.to_packed(), exact.get_submodule(name).weight
            rounded = wp.decode(wp.encode(wanted, format, **stored.options))
            assert (wp.decode(stored) - wanted).norm() < 1.5 * (rounded - wanted).norm()
            errors += (wp.decode(stored) - wanted).square().sum()
            sizes += wanted.square().sum()
    (text,) = (str(warning.message) for warning in caught if "merged" in str(warning.message))
    assert f"error of {(errors / sizes) ** 0.5:.2%}" in text
    merged.save_pretrained(out)
    assert_same(logits(wp.load_model(out, device="cpu")), logits(merged))


@pytest.mark.parametrize("format", ["int4", "nf4", "nvfp4", "awq", "q4_0"])
def test_an_update_that_rounding_would_drop_is_kept(format):
    packed, name = llama(format), "model.layers.0.mlp.down_proj"
    before, options = codes(packed)[name], packed.get_submodule(name).prepared.to_packed().options
    exact = adapt(decoded(packed), r=2, lora_alpha=0.2).merge_and_unload().get_submodule(name)
    with pytest.warns(UserWarning, match="adapter's change") as caught:
        merged = adapt(packed, r=2, lora_alpha=0.2).merge_and_unload()
    update, rounded = exact.weight - before, wp.decode(wp.encode(exact.weight, format, **options))
    ours, plain = (
        ((w - before) * update).sum() / update.square().sum()
        for w in (codes(merged)[name], rounded)
    )
    assert ours > 0.85 > plain
    assert 85 < int(re.search(r"hold (-?\d+)%", str(caught[0].message))[1]) < 105


def test_a_lossless_merge_says_so():
    dense, packed = llama().bfloat16(), wp.pack_model(llama().bfloat16(), "lossless")
    with pytest.warns(UserWarning, match="Nothing was lost"):
        merged = adapt(packed).merge_and_unload()
    exact = adapt(dense).merge_and_unload()
    for name, weight in codes(merged).items():
        assert_same(weight, exact.get_submodule(name).weight.data)


@pytest.mark.filterwarnings("ignore:The adapter was merged")
@pytest.mark.parametrize("alpha", [0.2, 64])
def test_fused_nvfp4_layers_keep_their_shared_scale(alpha):
    attention = adapt(llama("nvfp4"), lora_alpha=alpha).merge_and_unload().model.layers[0].self_attn
    layers = attention.q_proj, attention.k_proj, attention.v_proj
    scales = {layer.prepared.to_packed().tensors["weight_global_scale"].item() for layer in layers}
    assert len(scales) == 1


@pytest.mark.filterwarnings("ignore:The adapter was merged")
def test_unmerging_restores_the_codes():
    model = adapt(llama("int4"))
    before = logits(model)
    for _ in range(2):
        model.merge_adapter()
        assert not torch.equal(logits(model), before)
        model.unmerge_adapter()
        assert_same(logits(model), before)


def test_a_merge_that_cannot_be_done_changes_nothing():
    sparse = adapt(llama("int8", layers={"down_proj": "sparse24"}, prune="2:4"))
    broken = adapt(llama("int8"))
    broken.model.model.layers[0].self_attn.q_proj.lora_B.default.weight.data[0, 0] = torch.nan
    for model, message in (sparse, "down_proj: the result is not 2:4"), (broken, "NaN"):
        before = codes(model)
        with pytest.raises(wp.WeightpressError, match=message):
            model.merge_and_unload()
        assert all(map(torch.equal, codes(model).values(), before.values()))
        assert not any(getattr(module, "merged", False) for module in model.modules())


@pytest.mark.filterwarnings("ignore:The adapter was merged")
@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(target_modules=TARGETS, use_dora=True),
        peft.LoraConfig(target_modules=TARGETS, init_lora_weights="orthogonal"),
        peft.LoraConfig(target_modules=TARGETS, init_lora_weights="mica"),
        peft.IA3Config(target_modules=TARGETS, feedforward_modules=["down_proj"]),
        peft.LoHaConfig(target_modules=TARGETS),
        peft.VeraConfig(target_modules=["q_proj", "k_proj"], r=8),
    ],
    ids=["dora", "orthogonal", "mica", "ia3", "loha", "vera"],
)
def test_other_adapters_train_and_merge_as_over_the_decoded_model(config):
    packed = llama("int8")
    dense, packed = (adapt(model, copy.deepcopy(config)) for model in (decoded(packed), packed))
    assert_close(logits(packed), logits(dense), 1e-4)
    for model in (dense, packed):
        model(ids := torch.arange(8)[None], labels=ids).loss.backward()
    trained = {name: p for name, p in dense.named_parameters() if p.grad is not None}
    for name, parameter in trained.items():
        assert_close(packed.get_parameter(name).grad, parameter.grad, 1e-3)
    assert_close(logits(packed.merge_and_unload()), logits(dense), 0.01)


@pytest.mark.parametrize("method", ["pissa", "pissa_niter_2", "olora"])
def test_initialisers_that_rewrite_the_weight_are_refused_by_name(method):
    model = llama("int8")
    before = logits(model)
    with pytest.raises(wp.WeightpressError, match=f"init_lora_weights='{method}'"):
        adapt(model, init_lora_weights=method)
    assert_same(logits(model), before)


@pytest.mark.filterwarnings("ignore:The adapter was merged")
@pytest.mark.parametrize("pack_first", [True, False])
def test_conv1d_layers_merge(pack_first):
    config = peft.LoraConfig(target_modules=["c_attn", "c_proj"], use_dora=True)
    model = wp.pack_model(small("gpt2"), "int8") if pack_first else small("gpt2")
    model = adapt(model, config) if pack_first else wp.pack_model(adapt(model, config), "int8")
    before = logits(model)
    assert_close(logits(model.merge_and_unload()), before)


def test_a_packed_layer_in_modules_to_save_is_trained():
    model = adapt(llama("int8"), modules_to_save=["up_proj"])
    model(ids := torch.arange(8)[None], labels=ids).loss.backward()
    trained = model.model.model.layers[0].mlp.up_proj.modules_to_save.default
    assert trained.weight.grad.count_nonzero() > 1000
    before = trained.weight.clone()
    trained.load_state_dict({"weight": torch.empty(0)})  # as an earlier release saved it
    assert_same(trained.weight, before)
    other = llama("int8").model.layers[0].mlp.gate_proj
    trained.load_state_dict(other.state_dict())
    assert_same(trained.weight.data, wp.decode(other.prepared.to_packed()))


@pytest.mark.parametrize("model_type", ["llama", "mixtral"])
def test_packed_weights_are_counted(model_type):
    dense, packed = (small(model_type, intermediate_size=128) for _ in range(2))
    wp.pack_model(packed, "int4", embeddings="int8")
    for options in ({}, {"exclude_embeddings": True}):
        assert packed.num_parameters(**options) == dense.num_parameters(**options)
    config = peft.LoraConfig(target_modules=["q_proj"])
    dense, packed = (peft.get_peft_model(model, config) for model in (dense, packed))
    assert packed.get_nb_trainable_parameters() == dense.get_nb_trainable_parameters()


def test_peft_may_be_imported_after_the_model_is_packed():
    script = """
import sys, torch, weightpress as wp
model = wp.pack_model(torch.nn.Sequential(torch.nn.Linear(128, 128)), "int8")
assert "peft" not in sys.modules
import peft
model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["0"], use_dora=True))
print(model.get_nb_trainable_parameters(), type(model.merge_and_unload()[0]).__name__)
"""
    run = run_python("-c", script)
    assert run.stdout == f"(2176, {2176 + 129 * 128}) ModelLinear\n", run.stderr


@pytest.mark.usefixtures("keeping_packed")
@pytest.mark.parametrize("loader", [peft.AutoPeftModelForCausalLM, peft.AutoPeftModel])
def test_an_adapter_brings_its_packed_base(loader, tmp_path, out):
    llama().save_pretrained(tmp_path / "src")
    wp.compress(tmp_path / "src", out, "int4")
    task = None if loader is peft.AutoPeftModel else "CAUSAL_LM"
    model = adapt(wp.load_model(out, device="cpu"), task_type=task)
    model.save_pretrained(adapter := tmp_path / "adapter")
    for load in (loader, transformers.AutoModelForCausalLM):
        loaded = load.from_pretrained(adapter)
        assert_same(logits(loaded), logits(model))
        assert len(packed_layers(loaded)) == 7
