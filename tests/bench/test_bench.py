"""The benchmarks' cases at a small size, and the timing logic with a stand-in for the GPU."""

import contextlib
import importlib.metadata
import json
import sys
import types

import pytest
import torch

import weightpress as wp
from bench import codecs, dfloat, experts, matmul, page, quality, results, timing, tokens
from bench.peers import CodecCalls
from bench.steps import Setup
from tests.checkpoint.models import llama, save
from tests.support import DEFAULTS, ROOT, example, label, width
from weightpress.formats.registry import make_format

ALIKE = ("int2", "int5", "int6", "int7", "paddle-int8", "paddle-w4a8", "paddle-w4afp8")
ALIKE += ("q4_1", "q5_0", "q5_1", "q2_k", "q3_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs")
# The formats that compressed-tensors, the one peer among the test requirements, has too.
SHARED = (*(f"int{bits}" for bits in range(2, 9)), "int8-plain", "fp8")


def is_absent(contender):
    package = results.PEERS.get(contender)
    return bool(package) and not any(importlib.metadata.distributions(name=package))


def errors_of_installed(rows):
    return [row for row in rows if "error" in row and not is_absent(row["contender"])]


@pytest.mark.parametrize(
    "format",
    [
        pytest.param(f, marks=[pytest.mark.full] * ("+" in f.name or f.name in ALIKE))
        for f in DEFAULTS
    ],
    ids=label,
)
def test_every_format_has_working_contenders(format, device):
    rows = list(codecs.time(format, example(format, (128, 128)).to(device)))
    assert all(
        "ImportError" in r["error"] or "No module" in r["error"] for r in rows if "error" in r
    )
    assert errors_of_installed(rows) == []
    if format.name in SHARED and not is_absent("compressed-tensors"):
        theirs = [r for r in rows if r["contender"] == "compressed-tensors"]
        assert [r["operation"] for r in theirs] == ["encode", "decode"]
    assert all(
        row.get("relative_error", 0) < (0.6 if format.name in ("int2", "int3", "q2_k") else 0.2)
        for row in rows
    )
    assert [r["same_as_reference"] for r in rows if r["contender"] == "weightpress"] == [True] * 2


@pytest.mark.parametrize("name", matmul.CASES)
def test_every_matmul_has_working_contenders(name, device):
    format, activations = make_format(name.partition(":")[0], {}), name.partition(":")[2] or None
    weight, xs = (
        example(format, (32, 128)).to(device),
        [torch.randn(16, width(format, 128), generator=torch.manual_seed(0)).to(device).bfloat16()],
    )
    case = matmul.MatmulCase(format, activations, weight, wp.encode(weight, format.name))
    rows = {row["contender"]: row for row in matmul.time(case, xs)}
    assert rows["weightpress"]["relative_error"] < 0.2
    assert rows["weightpress"]["target"] > 1
    assert rows["cuBLAS"]["relative_error"] < 0.01
    if device.type == "cpu":
        assert all("No module" in row["error"] for row in rows.values() if "error" in row)
        assert errors_of_installed(rows.values()) == []
        assert ("_int_mm" in rows) == (name == "int8-plain:int8")
        assert list(matmul.tune(case, xs, smoke=True)) == [{"M": 16, "error": None}]


def broken(*_):
    raise RuntimeError("it does not run")


def verdicts(rows):
    """Each contender's errors, with None for a row that would be timed."""
    names = {row["contender"] for row in rows}
    return {name: [r.get("error") for r in rows if r["contender"] == name] for name in names}


@pytest.mark.quick
@pytest.mark.parametrize("name", ["int4", "lossless"])
def test_a_right_codec_gets_its_rows_and_a_wrong_one_an_error(name, device, monkeypatch):
    def peer(change):
        def decode(packed):
            return change(wp.decode(packed, backend="torch"))

        return lambda *_: CodecCalls(lambda w: wp.encode(w, name, backend="torch"), decode)

    changes = {"right": torch.clone, "wrong": lambda w: 0.7 * w, "NaN": lambda w: w * torch.nan}
    peers = {who: peer(change) for who, change in changes.items()}
    monkeypatch.setattr(codecs, "CONTENDERS", peers | {"broken": broken, "idle": lambda *_: None})
    format = make_format(name, {})
    found = verdicts(list(codecs.time(format, example(format, (16, 128)).to(device))))
    for who in ("wrong", "NaN"):
        (error,) = found.pop(who)
        assert "its output is wrong" in error
    assert found.pop("broken") == ["RuntimeError: it does not run"]
    assert found == {"copy": [None, None], "right": [None, None]}


@pytest.mark.quick
def test_a_right_matmul_gets_its_rows_and_a_wrong_one_an_error(device, monkeypatch):
    def peer(scale):
        return lambda case: lambda x: scale * x @ wp.decode(case.packed, backend="torch").T

    # An error of 2% passes for a peer, which rounds in its own way, but not for our kernel.
    peers = {"cuBLAS": peer(1), "right": peer(1.02), "weightpress": peer(1.02), "wrong": peer(0.5)}
    monkeypatch.setattr(matmul, "CONTENDERS", peers | {"broken": broken, "idle": lambda _: None})
    format = make_format("int4", {})
    weight = example(format, (32, 128)).to(device)
    case = matmul.MatmulCase(format, None, weight, wp.encode(weight, "int4", backend="torch"))
    assert verdicts(list(matmul.time(case, [weight[:1], weight[:16]]))) == {
        "cuBLAS": [None, None],
        "right": [None, None],
        "weightpress": ["AssertionError: its product is wrong"] * 2,
        "wrong": ["AssertionError: its product is wrong"] * 2,
        "broken": ["RuntimeError: it does not run"],
    }


def test_the_experts_benchmark_checks_its_product(device, monkeypatch):
    rows = list(experts.time(make_format("int4", {}), (4, 16, 128, 2), device))
    assert [row["contender"] for row in rows] == ["_grouped_mm", "weightpress"] * 2
    assert rows[1]["target"] == pytest.approx(0.85 * 3.2)
    monkeypatch.setattr(wp, "grouped_linear", lambda x, *_, **__: x.new_ones(len(x), 16))
    with pytest.raises(AssertionError, match="its product is wrong"):
        list(experts.time(make_format("int4", {}), (4, 16, 128, 2), device))


@pytest.mark.quick
@pytest.mark.parametrize("written", [page.PAGE, page.COUNTS_PAGE], ids=["timings", "counts"])
def test_the_performance_pages_are_up_to_date(written, tmp_path):
    (copy := tmp_path / written.name).write_text(written.read_text())
    assert page.render(copy, ROOT / "bench" / "results") == copy.read_text()


def test_the_performance_page_shows_losses(tmp_path):
    case = {"part": "time-matmul:int4", "format": "int4", "shape": [8192, 28672], "limit": 3.9}
    scores = {1: {"weightpress": 2, "Peer": 3}, 16: {"weightpress": 3.5, "Peer": 3, "Slow": 1}}
    rows = [{"versions": {"gpu": "Toy", "torch": "2.11"}}] + [
        case | {"M": M, "contender": who, "speed_up": score, "target": 3.2, "host_us": 10 * score}
        for M in scores
        for who, score in (scores[M] | {"cuBLAS": 1}).items()
    ]
    (tmp_path / "toy.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (text := tmp_path / "page.md").write_text(f"{page.START}old{page.END}")
    written = page.render(text, tmp_path)
    assert "| int4 | 2.00† (**Peer 3.00**) | 3.50 (Peer 3.00) |" in written
    assert "takes 2.75 times the host time" in written
    assert (tmp_path / "toy.svg").exists()


def test_the_quality_table_prunes_for_sparse_formats(tmp_path):
    pytest.importorskip("transformers")
    amounts = [quality.pruning(name) for name in ("int4", "bitmask", "csr", "sparse24+int4")]
    assert amounts == [None, 0.5, 0.9, "2:4"]
    src = save(tmp_path, *llama())
    cells = quality.row("dense", wp.inspect(src), quality.perplexity(src, [1, 2, 3])).split(" | ")
    assert cells[1:3] == ["0.6", "16.00"]


def test_the_model_benchmark_packs_its_model(device):
    pytest.importorskip("transformers")
    dense, packed = (row for step in tokens.steps(Setup(device, True)) for row in step.measure())
    assert packed["weight_bytes"] < 0.6 * dense["weight_bytes"]


def test_dfloat11_launches_on_torchs_stream(monkeypatch):
    current = []

    @contextlib.contextmanager
    def entered(stream):
        current.append(stream)
        yield
        current.pop()

    fake = types.SimpleNamespace
    monkeypatch.setitem(sys.modules, "cupy", fake(cuda=fake(ExternalStream=entered)))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: fake(cuda_stream=7))
    assert dfloat.decode(fake(hook=lambda layer, _: setattr(layer, "weight", [*current]))) == [7]


def test_times_are_per_call_and_only_capturable_calls_have_a_graph_time(monkeypatch):
    clock = []

    def elapsed(run):
        clock.clear()
        run()
        return sum(clock)

    fast, slow = (lambda: clock.append(5)), (lambda: clock.append(3000))
    monkeypatch.setattr(timing, "_capture", lambda run: lambda: clock.append(elapsed(run) * -0.6))
    monkeypatch.setattr(timing, "_elapsed_us", elapsed)
    monkeypatch.setattr(timing, "_waits", lambda call: call is slow)
    contenders = {"fast": [fast] * 2, "slow": [slow] * 3}
    waiting = {"graph_us": None, "eager_us": [3000] * 3}
    assert timing.measure(contenders) == {
        "fast": {"graph_us": [2] * 3, "eager_us": [5] * 3},
        "slow": waiting,
    }
    assert timing.measure(contenders, eager=False) == {
        "fast": {"graph_us": [2] * 3, "eager_us": None},
        "slow": waiting,
    }
