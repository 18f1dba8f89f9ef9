"""What a solver does: take a format's scheme, choose codes, and hand them to the format."""

import pytest
import torch

import weightpress as wp
from tests.support import (
    FLOATS,
    VARIANTS,
    assert_near,
    assert_same,
    awkward,
    decode,
    encode,
    example,
    label,
    sample,
)
from weightpress.bits import as_integers, same_tensors
from weightpress.formats.gguf import GgufFormat
from weightpress.formats.registry import make_format
from weightpress.packed import wrap
from weightpress.quant.scheme import QParams
from weightpress.quant.weight import QuantizedWeight
from weightpress.specs import Spec

UNQUANTIZED = ("bitmask", "sparse24", "csr", "rowwise", "lossless")
# GGUF's blocks choose their own scales, so they have a solver of their own.
QUANTIZED = [f for f in VARIANTS if f.name not in UNQUANTIZED and not isinstance(f, GgufFormat)]


def store(format, codes, qparams, mask=None):
    """Through `from_tensors`, so that the bytes are validated as a file's would be."""
    weight = QuantizedWeight.from_codes(format.scheme, codes, qparams, mask)
    stored_as, tensors = format.from_quantized(weight)
    assert stored_as == format
    shape, dtype = qparams.weight
    return wp.from_tensors(format.name, tensors, shape=shape, dtype=dtype, **format.options)


def two_of_four(keep):
    """`keep`, filled up to two of every four as `sparse24+int4` does."""
    keep = keep.reshape(-1, 4).clone()
    for column in (1, 2):
        keep[:, column] |= keep.sum(1) < 2
    return keep


@pytest.mark.parametrize(("format", "dtype"), sample(QUANTIZED, FLOATS, 3))
def test_column_by_column_gives_the_bytes_of_encode(format, dtype):
    weight, scheme = awkward(format, (23, 141), dtype), format.scheme
    qparams = scheme.choose_qparams(weight)
    columns = [scheme.quantize(w, qparams, left=k) for k, w in enumerate(weight.split(1, 1))]
    rounded = [scheme.dequantize(codes, qparams, left=k) for k, codes in enumerate(columns)]
    # Only this format's mask follows the weights and not the codes.
    mask = two_of_four(weight != 0).view_as(weight) if format.name == "sparse24+int4" else None
    packed = store(format, torch.cat(columns, 1), qparams, mask)

    assert_same(packed.tensors, encode(format, weight, "torch").tensors)
    torch.testing.assert_close(
        torch.cat(rounded, 1), decode(packed, "torch", dtype=torch.float32), rtol=0, atol=0
    )


@pytest.mark.parametrize("shape", [(0, 0), (0, 300), (9, 0), (150, 300)], ids=label)
@pytest.mark.parametrize("format", QUANTIZED, ids=label)
def test_a_whole_weight_at_once(format, shape):
    weight, scheme = example(format, shape), format.scheme
    before, qparams = weight.clone(), scheme.choose_qparams(weight)
    codes = scheme.quantize(weight, qparams)
    expected = decode(encode(format, weight, "torch"), "torch")
    assert torch.equal(decode(store(format, codes, qparams), "torch"), expected)
    assert torch.equal(scheme.dequantize(codes, qparams).to(weight.dtype), expected)
    assert_same(weight, before)


def made_by_hand(format, shape):
    """Random codes under random powers of two, and the weights that they stand for.

    No encoder would choose these scales: the codes miss both ends of their range, and row 0 is 0.
    """
    (N, K), dtype = spec = format.fit(Spec(shape, torch.bfloat16))
    scheme, generator = format.scheme, torch.Generator().manual_seed(0)
    element, table = scheme.element, scheme.granularity.table_shape((N, K))

    def integers(valid, shape, dtype):
        return torch.randint(valid.start, valid.stop, shape, generator=generator).to(dtype)

    if element.code_range:
        codes = integers(element.code_range[1:-1], (N, K), element.dtype)
    else:
        codes = integers(range(-15, 16), (N, K), element.dtype)
    as_integers(codes)[0] = 0
    if format.sparse:
        as_integers(codes)[:, ::2] = 0
    exponents = integers(range(-6, 0), table, torch.float32)
    stored = {
        "": exponents.exp2().to(dtype),
        "e8m0": (exponents + 127).to(torch.uint8),
        "e4m3": exponents.exp2().to(torch.float8_e4m3fn).view(torch.uint8),
    }[scheme.byte_scales]
    zeros = None if scheme.symmetric else integers(element.code_range, table, torch.int8)
    global_scale = torch.tensor([4.0]) if format.name == "nvfp4" else None

    n, k = torch.arange(N)[:, None], torch.arange(K)
    rows, columns = scheme.granularity.rows or N, scheme.granularity.columns or K
    at = (0, (n * K + k) // columns) if format.name == "nf4" else (n // rows, k // columns)
    values = element.to_values(codes) - (0 if zeros is None else zeros[at])
    values *= exponents.exp2()[at] / (1 if global_scale is None else global_scale)
    return codes, QParams(spec, stored, zeros, global_scale), values


@pytest.mark.parametrize("format", QUANTIZED, ids=label)
def test_codes_that_rounding_would_not_choose_are_kept(format):
    codes, qparams, values = made_by_hand(format, (130, 260))
    packed = store(format, codes, qparams)
    assert torch.equal(decode(packed, "torch", dtype=torch.float32), values)
    assert torch.equal(format.scheme.dequantize(codes, qparams), values)
    read = format.to_quantized(packed.tensors, qparams.weight, False)
    assert_same(read.codes(slice(0, read.N)), codes)

    rounded = encode(format, values.to(packed.dtype), "torch")
    assert not same_tensors(rounded.tensors, packed.tensors)
    x = torch.randn(2, read.K, generator=torch.Generator().manual_seed(0))
    assert_near(wp.linear(x, packed, backend="torch"), x.double() @ values.double().T)


def test_int4_by_hand():
    format = make_format("int4", {"group_size": 4, "symmetric": False})
    codes = torch.tensor([[-8, -1, 0, 1, 2, 3, 4, 7]], dtype=torch.int8)
    scales, zeros = torch.tensor([[0.5, 3.0]]), torch.tensor([[-2, 5]], dtype=torch.int8)
    packed = store(format, codes, QParams(Spec((1, 8), torch.float32), scales, zeros))
    assert (packed.tensors["weight_packed"].long() & 0xFFFFFFFF).tolist() == [[0xFCBA9870]]
    assert packed.tensors["weight_zero_point"].tolist() == [[6, 13]]
    assert wp.decode(packed).tolist() == [[-3, 0.5, 1, 1.5, -9, -6, -3, 6]]


@pytest.mark.parametrize("format", QUANTIZED, ids=label)
def test_replaced_scales_are_the_ones_that_quantize_uses(format):
    weight, scheme = example(format, (16, 128)), format.scheme
    chosen = scheme.choose_qparams(weight)
    scales = chosen.scales - 1 if scheme.byte_scales else chosen.scales * 0.75
    fresh = QParams(chosen.weight, scales, chosen.zeros, chosen.global_scale)
    codes = scheme.quantize(weight, chosen._replace(scales=scales))
    assert_same(codes, scheme.quantize(weight, fresh))
    assert not torch.equal(as_integers(codes), as_integers(scheme.quantize(weight, chosen)))


@pytest.mark.parametrize(("name", "index"), [("gptq", "g_idx"), ("int4", "weight_g_idx")])
def test_columns_in_any_order(name, index):
    format = make_format(name, {"group_size": 32, "symmetric": False})
    weight, scheme = example(format, (16, 128)), format.scheme
    perm = torch.randperm(128, generator=torch.Generator().manual_seed(0))
    qparams = scheme.choose_qparams(weight[:, perm])._replace(groups=perm.argsort() // 32)
    packed = store(format, scheme.quantize(weight, qparams), qparams)
    assert torch.equal(packed.tensors[index].long(), qparams.groups)
    assert_same(wp.decode(packed)[:, perm], wp.decode(encode(format, weight[:, perm], "torch")))


@pytest.mark.parametrize(("format", "dtype"), sample(QUANTIZED, FLOATS, 3))
def test_float_scales_of_any_dtype_are_stored_and_read_back(format, dtype):
    weight, scheme = example(format, (16, 128)), format.scheme
    qparams = scheme.choose_qparams(weight)
    if not scheme.byte_scales:
        qparams = qparams._replace(scales=qparams.scales.to(dtype))
    codes = scheme.quantize(weight, qparams)
    stored_as, tensors = format.from_quantized(QuantizedWeight.from_codes(scheme, codes, qparams))
    packed = wrap(stored_as, tensors, qparams.weight)
    expected = scheme.dequantize(codes, qparams)
    assert torch.equal(decode(packed, "torch", dtype=torch.float32), expected)


@pytest.mark.parametrize("dtype", FLOATS, ids=label)
def test_the_kernel_of_sparse24_int4_reads_scales_of_any_dtype(device, dtype):
    format = make_format("sparse24+int4", {})
    packed = encode(format, example(format, (16, 256)), "torch")
    tensors = packed.tensors | {"weight_scale": packed.tensors["weight_scale"].to(dtype) * 0.9}
    packed = wrap(format, tensors, packed._weight)
    assert_same(decode(packed.to(device), "triton").cpu(), decode(packed, "torch"))


@pytest.mark.parametrize(
    ("name", "options"),
    [("fp8", {"strategy": "block"}), ("int8-plain", {"strategy": "tensor"}), ("nf4", {})],
)
def test_listed_groups_need_scales_for_each_row(name, options):
    scheme, weight = make_format(name, options).scheme, torch.ones(2, 256)
    qparams = scheme.choose_qparams(weight)
    codes, listed = (
        scheme.quantize(weight, qparams),
        qparams._replace(groups=torch.zeros(256).long()),
    )
    with pytest.raises(wp.WeightpressError, match="scales of its own for each row"):
        scheme.quantize(weight, listed)
    with pytest.raises(wp.WeightpressError, match="scales of its own for each row"):
        QuantizedWeight.from_codes(scheme, codes, listed)


@pytest.mark.parametrize(("name", "options"), [("int4", {"symmetric": False}), ("nf4", {})])
def test_a_mask_is_refused_where_the_columns_left_out_would_not_be_zero(name, options):
    scheme, mask = make_format(name, options).scheme, torch.arange(64)[None] % 2 == 0
    qparams = scheme.choose_qparams(mask.float())
    with pytest.raises(wp.WeightpressError, match="code 0 to stand for 0"):
        QuantizedWeight.from_codes(scheme, scheme.quantize(mask.float(), qparams), qparams, mask)


CODES = torch.ones(2, 8, dtype=torch.int8)
QPARAMS = QParams(Spec((2, 8), torch.float32), torch.ones(2, 1))


@pytest.mark.parametrize(
    ("codes", "changes", "message"),
    [
        (CODES.float(), {}, r"codes must be int8 \[2, 8\], got float32"),
        (CODES * 8, {}, r"codes must lie in -8\.\.7"),
        (CODES, {"scales": torch.ones(2)}, r"scales must be float32 \[2, 1\]"),
        (CODES, {"zeros": CODES[:, :1] * -9}, r"zeros must lie in -8\.\.7"),
        (CODES, {"groups": torch.ones(8).long()}, r"groups must lie in 0\.\.0"),
    ],
)
def test_tensors_that_do_not_suit_the_scheme_are_refused(codes, changes, message):
    scheme = make_format("int4", {}).scheme
    with pytest.raises(wp.WeightpressError, match=message):
        QuantizedWeight.from_codes(scheme, codes, QPARAMS._replace(**changes))


@pytest.mark.parametrize("mask", [CODES.bool(), CODES[:, :4].bool(), CODES])
def test_a_mask_must_be_two_of_four(mask):
    with pytest.raises(wp.WeightpressError, match="two of every four"):
        QuantizedWeight.from_codes(make_format("int4", {}).scheme, CODES, QPARAMS, mask)


@pytest.mark.parametrize(
    ("made_for", "stored_as", "changes", "message"),
    [
        ("int4", "nf4", {}, "needs nf4 codes with float scales, got int4"),
        ("int8", "int4", {}, "needs int4 codes with float scales, got int8"),
        ("int4", "int3", {}, r"codes must lie in -4\.\.3"),
        ("int4", "int4", {"zeros": CODES[:, :1]}, "has no zero points"),
        ("int4", "int4", {"global_scale": torch.ones(1)}, "global scale"),
        ("int4", "sparse24+int4", {}, "two zeros in every four"),
        ("int8", "sparse24+int8", {}, "not 2:4 sparse"),
        *(("int8", name, {}, "has no scales") for name in UNQUANTIZED),
    ],
)
def test_a_format_refuses_what_it_would_lose(made_for, stored_as, changes, message):
    scheme = make_format(made_for, {}).scheme
    weight = QuantizedWeight.from_codes(scheme, CODES * 5, QPARAMS._replace(**changes))
    with pytest.raises(wp.WeightpressError, match=message):
        make_format(stored_as, {}).from_quantized(weight)
