"""The public names, their errors, and the package's shape."""

import copy
import pickle

import pytest
import torch

import weightpress as wp
from tests.support import ROOT, assert_same, run_python

WEIGHT = torch.linspace(-1, 1, 4 * 256).view(4, 256).bfloat16()


def test_exports():
    assert sorted(wp.__all__) == [
        "Calibration",
        "Embedding",
        "EmbeddingBag",
        "Linear",
        "Packed",
        "Prepared",
        "WeightpressError",
        "__version__",
        "cat",
        "compress",
        "convert",
        "decode",
        "decompress",
        "encode",
        "evaluate",
        "from_tensors",
        "grouped_linear",
        "inspect",
        "keep_packed",
        "linear",
        "list_formats",
        "load_model",
        "pack_model",
        "prepare",
        "stack",
        "tune",
        "verify",
    ]
    assert wp.list_formats() == [
        *("bitmask", "sparse24", "csr", "rowwise", *(f"int{bits}" for bits in range(2, 9))),
        *("int8-plain", "fp8", "mxfp4", "mxfp8", "nvfp4", "nf4", "gptq", "awq"),
        *("paddle-int8", "paddle-int4", "paddle-w4a8", "paddle-w4afp8"),
        *("bitmask+int8", "bitmask+fp8", "sparse24+int8", "sparse24+fp8"),
        *("sparse24+int4", "lossless"),
        *("q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k"),
        *("iq4_nl", "iq4_xs", "gguf-mxfp4"),
    ]


def test_packed():
    packed = wp.encode(torch.nn.Parameter(WEIGHT), "int4", group_size=64)
    assert (packed.format, packed.options) == ("int4", {"group_size": 64, "symmetric": True})
    assert (packed.shape, packed.dtype, packed.nbytes) == ((4, 256), torch.bfloat16, 512 + 32 + 16)
    assert not any(tensor.requires_grad for tensor in packed.tensors.values())
    assert packed.to("meta").device == torch.device("meta")
    packed.tensors.clear()
    for twin in (copy.deepcopy(packed), pickle.loads(pickle.dumps(packed))):
        assert_same(wp.decode(twin), wp.decode(packed))


@pytest.mark.parametrize(
    ("weight", "format", "options", "message"),
    [
        (WEIGHT, "int9", {}, "unknown format 'int9'"),
        (WEIGHT, "bitmask", {"group_size": 8}, "it has none"),
        (WEIGHT, "int4", {"group_size": True}, "positive integer"),
        (WEIGHT, "int4", {"symmetric": 1}, "True or False, got 1"),
        (WEIGHT, "fp8", {"strategy": "group"}, "'block', got 'group'"),
        (WEIGHT, "int4", {"backend": "cuda"}, "backend must be"),
        (WEIGHT[0], "int4", {}, r"2-D .* got bfloat16 \[256\]"),
        (WEIGHT.double(), "fp8", {}, "got float64"),
        (WEIGHT[0, 0], "bitmask", {}, "rank 1 or more"),
        (WEIGHT.tolist(), "int4", {}, "got list"),
        (WEIGHT.to("meta"), "int4", {}, "meta"),
        (WEIGHT.to_sparse(), "bitmask", {}, "sparse_coo"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_encode_names_what_is_wrong(weight, format, options, message):
    with pytest.raises(ValueError, match=message) as caught:
        wp.encode(weight, format, **options)
    assert isinstance(caught.value, wp.WeightpressError)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dtype": torch.int8}, "not int8"),
        ({"dtype": "float16"}, "must be a torch.dtype"),
        ({"out": torch.empty(4, 255)}, r"out must be float32 \[4, 256\]"),
        ({"out": torch.empty(4, 256), "dtype": torch.float16}, "out must be float16"),
        ({"out": torch.empty(1, 256).expand(4, 256)}, "overlap"),
    ],
)
def test_decode_names_what_is_wrong(arguments, message):
    with pytest.raises(wp.WeightpressError, match=message):
        wp.decode(wp.encode(WEIGHT, "int4"), **arguments)


def test_the_reference_needs_neither_triton_nor_transformers():
    run = run_python(
        "-c",
        "import sys, torch, weightpress as wp; wp.decode(wp.encode(torch.ones(2, 8), 'int4'));"
        "print({'triton', 'transformers'} & sys.modules.keys())",
    )
    assert run.stdout == "set()\n", run.stderr


@pytest.mark.parametrize("rows", [0, 2])
def test_the_triton_backend_never_falls_back(rows):
    code = (
        f"import torch, weightpress as w; w.encode(torch.ones({rows}, 8), 'fp8', backend='triton')"
    )
    assert "BackendError: backend 'triton' needs" in run_python("-c", code).stderr


def test_kernels_is_no_package_of_its_own():
    # With this file, transformers takes our folder for Hugging Face's `kernels`.
    assert not (ROOT / "kernels" / "__init__.py").exists()
