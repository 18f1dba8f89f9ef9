"""`max_size`."""

import itertools
import random
import re

import pytest
import torch

import weightpress as wp
from tests.calibration.support import small_calibration
from tests.checkpoint.models import contents
from tests.engines.live import assert_close, logits, small, stock
from weightpress.calibration import block, sensitivity
from weightpress.calibration.settings import Call
from weightpress.engines._layers import weight_bytes
from weightpress.formats.registry import make_format
from weightpress.planning.budget import Choice, Group, choose
from weightpress.planning.inventory import inventory_of_model
from weightpress.specs import Spec

pytestmark = pytest.mark.filterwarnings("ignore:(Stock|vLLM|transformers|The files fit|The finish)")


@pytest.fixture
def src(tmp_path):
    """A model whose first MLP matters far more than its second."""
    sizes = {"intermediate_size": 128, "num_hidden_layers": 2, "initializer_range": 0.1}
    model = small("llama", tie_word_embeddings=True, **sizes)
    model.model.layers[1].mlp.down_proj.weight.data /= 100
    model.bfloat16().save_pretrained(tmp_path / "src")
    return tmp_path / "src"


def formats(report):
    return {tensor.name.removeprefix("model."): tensor.format for tensor in report.tensors}


def test_the_choice_fits_and_is_near_the_best():
    chance = random.Random(0)
    for _ in range(30):
        groups = [
            Group([], [Choice(size * bits, None, 4.0**-bits) for bits in (2, 3, 4, 6)])
            for size in chance.choices(range(5, 10), k=5)
        ]
        weights = [chance.uniform(1, 30) for _ in groups]
        room = chance.randrange(2, 6) * sum(group.choices[0].nbytes for group in groups) // 2

        def loss(choices, weights=weights):
            return sum(w * choice.error for w, choice in zip(weights, choices, strict=True))

        every = itertools.product(*(group.choices for group in groups))
        best = min(loss(c) for c in every if sum(choice.nbytes for choice in c) <= room)
        chosen = choose(groups, weights, room)
        assert sum(choice.nbytes for choice in chosen) <= room
        assert loss(chosen) <= 1.25 * best


def test_the_size_is_filled_and_never_exceeded(src, tmp_path):
    with pytest.raises(wp.WeightpressError, match="least for this model is") as refusal:
        wp.compress(src, tmp_path / "none", max_size="1kB")
    least, errors = int(re.findall(r"[\d,]+", str(refusal.value))[-1].replace(",", "")), []
    for size in (least, 45_000, 70_000):
        report = wp.compress(src, out := tmp_path / str(size), max_size=size)
        assert 0.97 * size < report.nbytes == wp.inspect(out).nbytes <= size
        assert wp.verify(src, out).ok
        assert len({formats(report)[f"layers.0.self_attn.{p}_proj.weight"] for p in "qkv"}) == 1
        assert formats(report)["embed_tokens.weight"]
        errors.append(float((logits(wp.load_model(out)) - logits(stock(src))).norm()))
    assert errors == sorted(errors, reverse=True)
    assert any("--calibrate does better" in note for note in report.notes)
    assert formats(wp.compress(src, tmp_path / "dry", max_size=size, dry_run=True)) == formats(
        report
    )
    assert not any(formats(wp.compress(src, tmp_path / "ample", max_size="1GB")).values())


@pytest.mark.parametrize(
    ("name", "family"), [("int4", {"int4", "int8"}), ("fp8", {"nvfp4", "fp8"})]
)
def test_a_family_loads_in_stock_transformers(src, out, name, family):
    pytest.importorskip("compressed_tensors")
    report = wp.compress(src, out, name, max_size=75_000)
    assert set(formats(report).values()) == {None, *family}
    assert_close(logits(stock(out)), logits(wp.load_model(out)), 0.05)


def test_the_users_own_choices_stand(src, out):
    fixed = {"layers": {"down_proj": "fp8"}, "embeddings": "mxfp8", "ignore": "o_proj"}
    found = formats(report := wp.compress(src, out, max_size=70_000, **fixed))
    assert report.nbytes <= 70_000
    names = ("layers.1.mlp.down_proj", "embed_tokens", "layers.0.self_attn.o_proj")
    assert [found[f"{name}.weight"] for name in names] == ["fp8", "mxfp8", None]


def test_a_pattern_fixes_only_what_it_names(tmp_path):
    sizes = {"intermediate_size": 64, "num_local_experts": 2, "num_key_value_heads": 2}
    small("mixtral", num_hidden_layers=2, **sizes).save_pretrained(src := tmp_path / "moe")
    for family, pattern in [(None, "lm_head"), ("nvfp4", r"layers\.0\..*experts")]:
        options = {"max_size": "1GB", "layers": {pattern: "int8"}, "dry_run": True}
        for name, format in formats(wp.compress(src, tmp_path / "out", family, **options)).items():
            assert format == ("int8" if re.search(pattern, name) else None)


def test_the_warning_counts_an_embedding_that_is_decoded(tmp_path, out):
    sizes = {"ffn_dim": 128, "hidden_size": 128, "vocab_size": 20_000, "max_position_embeddings": 8}
    small("xglm", **sizes).bfloat16().save_pretrained(src := tmp_path / "xglm")
    (warning,) = (
        w
        for w in wp.compress(src, out, max_size="2MB").warnings
        if "is decoded as it loads, and" in w
    )
    told = float(re.search(r"([\d.]+) MB", warning)[1]) * 1e6
    assert told == pytest.approx(weight_bytes(wp.load_model(out)), rel=0.05)


def test_calibration_spends_the_bytes_where_they_matter(src, tmp_path, monkeypatch):
    options = {"max_size": 55_000, "calibration": small_calibration()}
    report = wp.compress(src, tmp_path / "whole", **options)
    bits = [int(formats(report)[f"layers.{i}.mlp.up_proj.weight"][3:]) for i in (0, 1)]
    assert bits[0] >= bits[1] + 3
    assert report.nbytes <= 55_000
    assert wp.verify(src, tmp_path / "whole").ok
    wp.compress(src, tmp_path / "plain", max_size=55_000)
    ours, plain = (logits(wp.load_model(tmp_path / name)) for name in ("whole", "plain"))
    assert (ours - logits(stock(src))).norm() < 0.7 * (plain - logits(stock(src))).norm()

    run = block.BlockSolver.run

    def interrupted(self, weights):
        if ".1." in weights[0].name:
            raise KeyboardInterrupt
        run(self, weights)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(block.BlockSolver, "run", interrupted)
        wp.compress(src, tmp_path / "resumed", **options)
    monkeypatch.setattr("weightpress.checkpoint.calibrated.losses", None)
    wp.compress(src, tmp_path / "resumed", **options)
    assert contents(tmp_path / "resumed") == contents(tmp_path / "whole")


def test_each_loss_is_that_of_a_model_with_one_layer_rounded(src):
    model, ids = stock(src, dtype=torch.float32), torch.arange(16)[None]
    specs = {name: Spec.of(p) for name, p in model.named_parameters() if p.ndim == 2}
    weights = inventory_of_model(model, specs).weights
    groups = [[type(w)(**vars(w) | {"format": make_format("int3", {})})] for w in weights]
    batch = Call((), {"input_ids": ids, "use_cache": False})
    found = sensitivity.losses(model, groups, batch, "torch", lambda _: None, lambda *_: None)
    p = logits(model)[0].log_softmax(1)
    for weight, loss in zip(weights, found, strict=True):
        before = (parameter := model.get_parameter(weight.parameter)).data
        parameter.data = wp.decode(wp.encode(before, "int3"))
        q, parameter.data = logits(model)[0].log_softmax(1), before
        assert loss == pytest.approx(float((p.exp() * (p - q)).sum(1).mean()), rel=1e-3, abs=1e-7)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_size": "big"}, "max_size must be like"),
        ({"format": "gptq"}, "not gptq"),
        ({"format": "int4", "max_size": 40_000}, "family of int4, with dense embeddings is"),
        ({"group_size": 32}, "does not go with group_size"),
        ({"prune": 0.5}, "does not go with prune"),
        ({"dry_run": True, "calibration": small_calibration()}, "cannot calibrate"),
        ({"kv_cache": "fp8", "calibration": small_calibration()}, "needs a format"),
        (
            {
                "format": "int4",
                "max_size": "1GB",
                "kv_cache": "fp8",
                "calibration": small_calibration(),
            },
            "fits dense",
        ),
    ],
)
def test_refusals(src, out, options, message):
    with pytest.raises(wp.WeightpressError, match=message):
        wp.compress(src, out, **{"max_size": 60_000} | options)
    assert not out.exists()


def test_the_command_prints_and_charts_the_allocation(src, out, tmp_path, cli):
    run = cli("compress", src, out, "--max-size", "60kB", "--report", page := tmp_path / "a.html")
    assert "Allocation, by the number of weights:" in run.out
    assert 'aria-label="Bits per weight"' in page.read_text()
