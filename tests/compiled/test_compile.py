"""Every kernel compiles for every supported GPU, and has no spill or register hazard on sm_90."""

import pytest

from tests.matmul.cases import LAYOUTS
from tests.support import DEFAULTS, VARIANTS, sample, width
from weightpress.formats.registry import make_format

TARGETS = ["sm_80", "sm_89", "sm_90", "sm_100", "sm_120", "gfx942"]
WEIGHTS = [
    ((4, 4096), "bfloat16"),
    ((4, 14336), "float16"),
    ((4, 28672), "bfloat16"),
    ((4, 28672), "float32"),
    ((4, 576), "bfloat16"),
    ((4, 1019), "float32"),
    ((4, 1019), "bfloat16"),
    ((4, 11009), "bfloat16"),
    ((2, 70000), "float16"),
]


@pytest.mark.parametrize(("format", "target"), sample(VARIANTS, TARGETS, 17))
def test_codecs_compile(format, target, compile_for, full):
    for dtype in ("bfloat16", "float16", "float32") if full else ("bfloat16",):
        compile_for(target, "codec", format.name, format.plain_options, (4, 4096), dtype)


@pytest.mark.parametrize(("format", "weight"), sample(VARIANTS, WEIGHTS, 29))
def test_codecs_never_spill(format, weight, compile_for):
    compile_for("sm_90", "codec", format.name, format.plain_options, *weight)


@pytest.mark.parametrize(("size", "shape"), [(128, (200, 1000)), (None, (4, 1019))])
def test_ragged_rows_do_not_spill_in_awq(size, shape, compile_for):
    compile_for("sm_90", "codec", "awq", {"group_size": size}, shape, "bfloat16")


@pytest.mark.full
@pytest.mark.parametrize(("format", "target"), sample(DEFAULTS, TARGETS, 1))
def test_whole_search_space_compiles(format, target, compile_for):
    arguments = (format.name, format.plain_options, (4, 4096), "bfloat16")
    compile_for(target, "codec", *arguments, whole_space=True)


OTHERS = [
    ("mask", "bfloat16", (4, 4096), (1, 4), 2, True),
    ("mask", "float16", (4, 4096), (1, 1), 1, True),
    ("mask", "float32", (9, 1019), (4, 4), 16, False),
    ("mask", "float64", (9, 1019), (3, 5), 7, True),
    ("mask", "float32", (128, 128), (64, 64), 100, False),
    ("embedding", "bfloat16", "sum"),
    ("embedding", "float64", "mean"),
    ("embedding", "float16", "max"),
    ("calibration", "int4", True),
    *(("calibration", element, False) for element in ("e2m1", "nf4", "fp8")),
    ("lookup",),
    ("grouped", "int4", 16),
    ("grouped", "lossless", 2048),
    *(("repack", name) for name in ("int4", "paddle-int4", "sparse24", "bitmask", "rowwise")),
    ("rearrange", "paddle-w4a8"),
    ("rearrange", "paddle-w4afp8"),
    *(("quantized_lookup", name) for name in ("int8", "int4", "nvfp4", "mxfp8", "nf4")),
]


@pytest.mark.parametrize(("case", "target"), sample(OTHERS, TARGETS, 7))
def test_other_kernels_compile(case, target, compile_for):
    compile_for(target, *case)


def test_repacking_compiles_for_fields_that_are_not_in_rows(compile_for):
    compile_for("sm_90", "repack", "gptq")


FAST = [make_format(name, {}) for name in ("int4", "int8", "fp8", "sparse24", "bitmask", "nvfp4")]


def multiply(compile_for, target, format, M, dtype="bfloat16", activations=None, K=4096, **more):
    arguments = (format.name, format.plain_options, M, width(format, K), dtype, activations)
    return compile_for(target, "matmul", *arguments, **more)[-1]


@pytest.mark.quick
@pytest.mark.parametrize("M", [1, 128])
@pytest.mark.parametrize(("format", "target"), sample(LAYOUTS, TARGETS, 1))
def test_every_layout_compiles_for_every_target(format, target, M, compile_for):
    multiply(compile_for, target, format, M)


@pytest.mark.parametrize(("format", "M"), sample(FAST, [16, 128, 256], 2))
def test_the_matmul_keeps_the_tensor_cores_fed(format, M, compile_for):
    loop = multiply(compile_for, "sm_90", format, M)["loop"]

    def count(start):
        return sum(instruction.startswith(start) for instruction in loop)

    assert count("HGMMA") >= 8
    # One wait may be for the sums and one for the operands. More, and ptxas has serialized them.
    assert count("WARPGROUP.DEPBAR.LE gsb0, 0x0") <= 2
    if format.name == "bitmask":
        assert count("CCTL")  # prefetches
        assert count("LDG.") >= 16  # the gathered values go straight to registers
    else:
        assert count("LDGSTS")
        assert count("LDG.") == count("STS") == count("SHFL") == 0  # no wait, no change of threads


@pytest.mark.parametrize(("format", "M"), sample([*FAST[:3], FAST[5]], [1, 8], 2))
def test_the_gemv_keeps_its_weights_in_their_threads(format, M, compile_for):
    loop = [text.split()[0] for text in multiply(compile_for, "sm_90", format, M)["loop"]]
    assert sum(name.startswith("HMMA") for name in loop) == 8
    assert not [name for name in loop if name.startswith(("STS", "SHFL", "LDG."))]


MATMULS = [
    (1, "bfloat16"),
    (32, "float16"),
    (64, "bfloat16"),
    (128, "float16"),
    (2048, "bfloat16"),
    (16, "float32"),
]


@pytest.mark.parametrize(("format", "case"), sample(VARIANTS, MATMULS, 37))
def test_the_matmul_never_spills(format, case, compile_for):
    multiply(compile_for, "sm_90", format, *case, K=576)


def test_zero_points_do_not_spill_in_the_widest_tile(compile_for):
    multiply(compile_for, "sm_90", make_format("int4", {"symmetric": False}), 2048, K=576)


@pytest.mark.parametrize(
    ("name", "N", "encoded"),
    [("nf4", 100, "float16"), ("nf4", 4096, "float32"), ("int4", 4096, "bfloat16")],
)
def test_weights_that_pass_through_fp32_do_not_spill(name, N, encoded, compile_for):
    compile_for("sm_90", "matmul", name, {}, 2048, 640, "float16", None, N, encoded)


ROUNDED = [
    (make_format("int4", {}), "int8"),
    (make_format("int4", {"group_size": 32, "symmetric": False}), "int8"),
    (make_format("int4", {"group_size": 64}), "fp8"),
    (make_format("awq", {}), "fp8"),
    (make_format("int8-plain", {}), "int8"),
    (make_format("fp8", {}), "fp8"),
    (make_format("fp8", {"strategy": "block"}), "fp8-block"),
    (make_format("sparse24+fp8", {}), "fp8"),
    *((format, None) for format in LAYOUTS),
]


@pytest.mark.parametrize(("case", "target"), sample(ROUNDED, TARGETS, 11))
def test_the_matmul_compiles(case, target, compile_for, full):
    for M in (1, 64, 128, 2048) if full else (2048,):
        multiply(compile_for, target, case[0], M, activations=case[1])


@pytest.mark.parametrize(("case", "M"), sample(ROUNDED, [4, 16, 32, 64, 128, 256, 2048], 22))
def test_no_configuration_of_the_matmul_has_a_hazard(case, M, compile_for):
    dtype = "float16" if M in (32, 256) else "bfloat16"
    multiply(compile_for, "sm_90", case[0], M, dtype, case[1], whole_space=True)


@pytest.mark.parametrize("M", [16, 128])
def test_groups_of_64_have_no_hazard(M, compile_for):
    multiply(compile_for, "sm_90", make_format("int4", {"group_size": 64}), M)
