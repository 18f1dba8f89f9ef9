"""`wp.tune`, and what it tells of each candidate."""

import pytest
import torch

import weightpress as wp
from tests.support import run_python
from weightpress.autotune.targets import TARGETS, occupancy
from weightpress.sweep.model_cases import live_cases
from weightpress.sweep.processes import CompilePool
from weightpress.sweep.results import MEANINGS


def test_a_plain_script_compiles_and_saves_the_machine_code(tmp_path):
    (script := tmp_path / "script.py").write_text(f"""
import weightpress as wp
print("once")
report = wp.tune((64, 128), "fp8", only="decode", target="sm_90", save_code={str(tmp_path)!r})
(case,) = report.cases
assert all(0 < row.occupancy <= 1 and row.time_us is None for row in case.candidates)
print(len(case.candidates), report.ok, report.gpu, *report.legend)
""")
    run = run_python(script)
    assert run.returncode == 0, run.stderr
    once, count, *rest = run.stdout.split()
    assert (once, rest) == ("once", ["True", "None", "num_warps", "VECTORS"])
    for suffix, word in ("ptx", ".target sm_90"), ("sass", "STG.E"):
        texts = {path.read_text() for path in tmp_path.glob(f"fp8_decode_64x128*/*/*.{suffix}")}
        assert (len(texts), all(word in text for text in texts)) == (int(count), True)


@pytest.mark.parametrize(
    ("target", "warps", "registers", "shared", "expected"),
    [
        ("sm_90", 4, 32, 0, 1),
        ("sm_90", 4, 33, 0, 0.75),  # 40 registers: 12 warps in each quarter
        ("sm_90", 8, 255, 0, 0.125),
        ("sm_90", 4, 32, 76 << 10, 0.125),  # a third would fit, but for the driver's kilobytes
        ("sm_90", 1, 32, 0, 0.5),
        ("sm_86", 2, 32, 0, 2 / 3),
        ("gfx942", 4, 32, 0, None),
    ],
)
def test_occupancy(target, warps, registers, shared, expected):
    assert occupancy(TARGETS[target], warps, registers, shared) == expected


def test_every_name_in_a_configuration_is_explained():
    pool = CompilePool(TARGETS["sm_90"])
    try:
        families = pool.call("catalog")._key_sets.values()
    finally:
        pool.close()
    assert {key for key_sets in families for keys in key_sets for key in keys} == MEANINGS.keys()


def test_a_live_models_cases():
    model = torch.nn.Sequential(torch.nn.Linear(128, 64), torch.nn.Linear(64, 128))
    with pytest.raises(wp.WeightpressError, match="pack_model first"):
        wp.tune(model)
    wp.pack_model(model, "int4", layers={"1": "fp8"}).half()
    found = [(str(case), case.dtype) for case in live_cases(model, [2], None, None, {})]
    assert found == [(f"{c} M=2", torch.half) for c in ("int4 matmul 64x128", "fp8 matmul 128x64")]


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ([], {}, "needs a model"),
        (None, {}, "needs a model"),
        ([(8,)], {}, "needs a model"),
        ((8, 0), {}, "positive integers"),
        ((8, 8), {"batch": []}, "batch must"),
        ((8, 8), {"only": "gemm"}, "encode, decode or matmul"),
        ((8, 8), {"size": 3}, "size"),
    ],
)
def test_bad_arguments(shapes, options, message):
    with pytest.raises(wp.WeightpressError, match=message):
        wp.tune(shapes, "int4", target="sm_90", **options)
