"""`compress` and `pack_model` make one plan, with roles, ties and fusions from the model."""

import pytest
import torch

import weightpress as wp
from tests.checkpoint.models import Q, llama, load, save
from tests.engines.live import packed_layers, small, transformers
from tests.engines.test_experts import EXPERTS
from weightpress.checkpoint.io.source import open_source
from weightpress.engines.pack_model import plan_model
from weightpress.planning import architectures
from weightpress.planning.encoding import measure
from weightpress.planning.inventory import inventory_of_files
from weightpress.planning.planner import make_plan
from weightpress.planning.request import make_request
from weightpress.planning.roles import Role

pytestmark = pytest.mark.filterwarnings("ignore:(Stock|vLLM|transformers|Pruning)")
MODELS = {
    "dense": ("llama", {"intermediate_size": 96, "tie_word_embeddings": False}),
    "tied": ("llama", {"intermediate_size": 96, "tie_word_embeddings": True}),
    "experts one by one": ("mixtral", EXPERTS["mixtral"]),
    "fused experts": ("gpt_oss", EXPERTS["gpt_oss"]),
}
REQUESTS = {
    "int4": ("int4", {}, None, (), None),
    "w8a8": ("int8", {}, "int8", (), None),
    "w4a8": ("int4", {}, "int8", (), None),
    "lossless": ("lossless", {}, None, (), None),
    "mixed": ("bitmask", {}, None, "k_proj", 0.5, {"o_proj": "nvfp4"}),
}


def plan_files(folder, request):
    source = open_source(folder)

    def sizes(weights):
        matrices = ((w, w.orient(source.read(w.name))) for w in weights)
        return {w.name: measure(w, matrix, request.pruning, "torch") for w, matrix in matrices}

    return make_plan(inventory_of_files("", source.specs, source.config), request, sizes)


def by_name(plan):
    return {weight.name: weight for weight in plan.weights}


@pytest.mark.parametrize("arguments", REQUESTS.values(), ids=REQUESTS)
@pytest.mark.parametrize("kind", MODELS)
def test_files_and_a_live_model_get_the_same_plan(kind, arguments, tmp_path):
    model, request = small(MODELS[kind][0], **MODELS[kind][1]).bfloat16(), make_request(*arguments)
    model.save_pretrained(tmp_path)
    on_disk, live = plan_files(tmp_path, request), plan_model(model, request, "torch")
    assert by_name(live) == by_name(on_disk)
    assert (live.prune, live.notes) == (on_disk.prune, on_disk.notes)
    assert any(weight.experts_module for weight in live.packed) == ("experts" in kind)
    assert any(weight.tied for weight in live.weights) == (kind == "tied")


def test_w8a8_is_one_format_everywhere(src, out):
    report = wp.compress(src, out, "int8", activations="int8")
    model = transformers.AutoModelForCausalLM.from_pretrained(src)
    layers = packed_layers(wp.pack_model(model, "int8", activations="int8")).values()
    assert {row.format for row in report.tensors} - {None} == {"int8-plain"}
    assert {(layer.prepared.format, layer.activations) for layer in layers} == {
        ("int8-plain", "int8")
    }


@pytest.mark.parametrize(
    ("format", "options", "asked", "kind"),
    [
        ("int4", {}, "int8", "int8"),
        ("gptq", {}, "fp8", "fp8"),
        ("int8", {"group_size": 64}, "int8", "int8"),
        ("fp8", {}, "fp8-block", "fp8-block"),
        ("fp8", {"strategy": "block"}, "fp8", "fp8-block"),  # K = 192 leaves a ragged block
    ],
)
def test_activations_that_no_peer_runs_are_written_in_our_dialect(
    format, options, asked, kind, src, out
):
    report = wp.compress(src, out, format, activations=asked, **options)
    assert f"with {kind} activations" in report.warnings[0]
    assert load(out)[1]["quantization_config"]["quant_method"] == "weightpress"
    assert {layer.activations for layer in packed_layers(wp.load_model(out)).values()} == {kind}


def roles_in(folder):
    source = open_source(folder)
    return {w.name: w.role for w in inventory_of_files("", source.specs, source.config).weights}


def test_the_model_knows_what_names_do_not_tell(tmp_path):
    small("mamba", time_step_rank=32).save_pretrained(tmp_path)
    assert roles_in(tmp_path)["backbone.layers.0.mixer.x_proj.weight"] == Role.READ_BY_PARENT
    tensors, config = load(tmp_path)
    save(tmp_path, tensors, config | {"model_type": "unknown"})
    assert roles_in(tmp_path)["backbone.layers.0.mixer.x_proj.weight"] == Role.LINEAR


def test_a_lookup_table_stays_dense_whatever_its_name():
    model = torch.nn.ModuleDict(
        {"ids": torch.nn.Embedding(64, 128), "fc": torch.nn.Linear(128, 64)}
    )
    weights = by_name(plan_model(model, make_request(*REQUESTS["int4"]), "torch"))
    assert (weights["ids.weight"].reason, weights["fc.weight"].reason) == ("embedding", None)


@pytest.mark.parametrize(
    "damage", [{"num_hidden_layers": 10**12}, {"hidden_size": "wide"}, {"architectures": 3}]
)
def test_a_config_that_builds_no_model_falls_back_to_names(damage, tmp_path):
    tensors, config = llama()
    assert architectures.build_on_meta(config, len(tensors)) is not None
    assert architectures.build_on_meta(config | damage, len(tensors)) is None
    assert roles_in(save(tmp_path, tensors, config | damage))[Q] == Role.LINEAR
