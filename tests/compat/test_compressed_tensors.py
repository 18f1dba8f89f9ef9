"""`compat.compressed_tensors` against what compressed-tensors 0.14 and 0.8 wrote."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import assert_same, run_python
from tests.vectors import FOLDER
from weightpress.compat import compressed_tensors as ct
from weightpress.errors import InputError

CHECKPOINTS = FOLDER / "sparse_checkpoints"
COMPRESSORS = [ct.BitmaskCompressor, ct.Sparse24BitMaskCompressor]
WEIGHT = torch.tensor([[9.0, 0, 0, 0, 0, 3, 0, -4], [0, 0, 1, 2, 0, 0, 0, 0]])


def vectors(folder):
    paths = sorted((FOLDER / folder).glob("*.safetensors"))
    assert paths
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.stem)


def under(prefix, tensors):
    return {key.removeprefix(prefix): x for key, x in tensors.items() if key.startswith(prefix)}


def read(path):
    vector = load_file(path)
    stored = under("out.", vector)
    return vector["in.dense"], stored.pop("decompressed"), stored


@vectors("sparse_bitmask")
def test_bitmask(path):
    dense, decoded, stored = read(path)
    tensor = ct.BitmaskTensor.from_dense(dense)
    assert tensor.shape == ct.BitmaskTensor(**stored).shape == list(dense.shape)
    assert_same(under("m.", tensor.dict("m")), stored)
    assert (
        tensor.curr_memory_size_bytes() == sum(x.nbytes for x in stored.values()) - 8 * dense.ndim
    )
    assert_same(ct.BitmaskTensor(**stored).decompress(), decoded)
    values, mask, _ = ct.bitmask_compress(dense)
    assert_same(ct.bitmask_decompress(values, mask, dense.shape), decoded)
    assert_same(ct.pack_bitmasks(dense.double() != 0), stored["bitmask"])
    assert_same(ct.unpack_bitmasks(stored["bitmask"], dense.shape), dense.double() != 0)


@vectors("sparse_24_bitmask")
def test_sparse24(path):
    dense, decoded, stored = read(path)
    assert_same(ct.Sparse24BitMaskTensor.from_compressed_data(**stored).decompress(), decoded)
    flat = stored["compressed"].flatten()
    assert_same(ct.sparse24_bitmask_decompress(flat, stored["bitmask"], dense.shape), decoded)

    tensor, kept = ct.Sparse24BitMaskTensor.from_dense(dense), ct.get_24_bytemasks(dense)
    assert tensor.shape == list(dense.shape)
    assert tensor.curr_memory_size_bytes() == flat.nbytes + stored["bitmask"].nbytes
    assert_same(ct.pack_bitmasks(kept), tensor.bitmask)
    if dense.itemsize > 1:
        assert_same(under("m.", tensor.dict("m.weight")), stored)
        return
    # The peer misranks int8's -128 and fp8's negative numbers. Other groups must agree.
    groups = dense.view(torch.int8).view(-1, 4)
    fair = (groups > (-128 if dense.dtype == torch.int8 else -1)).all(1)
    theirs = ct.unpack_bitmasks(stored["bitmask"], dense.shape)
    assert fair.any()
    assert_same(kept.view(-1, 4)[fair], theirs.view(-1, 4)[fair])
    assert_same(tensor.compressed.view(torch.int8).flatten(), groups[kept.view(-1, 4)])


def test_sparse24_keeps_the_largest_magnitudes():
    codes = torch.tensor([[-128, 0, 0, 5]], dtype=torch.int8)
    assert_same(ct.Sparse24BitMaskTensor.from_dense(codes).decompress(), codes)
    fp8 = torch.tensor([-448, -0.5, 1, 2]).to(torch.float8_e4m3fn)
    assert ct.get_24_bytemasks(fp8).tolist() == [True, False, False, True]


@pytest.mark.parametrize("shape", [(0, 4), (2, 0), (6, 10), (3, 16)])
def test_sparse24_plans_on_the_meta_device(shape):
    compressor = ct.Sparse24BitMaskCompressor(config=ct.Sparse24BitMaskConfig())
    real = compressor.compress({"m.weight": torch.zeros(shape)})
    planned = compressor.compress({"m.weight": torch.zeros(shape, device="meta")})
    assert all(x.is_meta for x in planned.values())
    assert {k: (x.shape, x.dtype) for k, x in planned.items()} == {
        k: (x.shape, x.dtype) for k, x in real.items()
    }
    assert_same(dict(compressor.decompress_from_state_dict(real))["m.weight"], torch.zeros(shape))


@pytest.mark.parametrize("name", ["bitmask_bf16", "bitmask_bf16_legacy"])
def test_reads_bitmask_checkpoints(name):
    folder, compressor = CHECKPOINTS / name, ct.BitmaskCompressor()
    expected = load_file(folder / "expected/decompressed.safetensors")
    assert_same(dict(compressor.decompress(str(folder))), expected)
    stored = load_file(folder / "model.safetensors")
    assert_same(dict(compressor.decompress_from_state_dict(stored)), expected)


@pytest.mark.parametrize("name", ["bitmask24_fp8", "bitmask24_int8"])
def test_reads_sparse24_checkpoints(name):
    folder, compressor = CHECKPOINTS / name, ct.Sparse24BitMaskCompressor()
    codes = under("out.", load_file(folder / "expected/codes.safetensors"))
    stored = load_file(folder / "model.safetensors")
    others = {key: x for key, x in stored.items() if "weight" in key}
    decoded = dict(compressor.decompress(folder))
    assert_same(decoded, codes | others)
    assert set(list(decoded)[: len(codes)]) == set(codes)
    unscaled = dict(compressor.decompress(folder, params_to_skip_load=("weight_scale",)))
    assert set(decoded) - set(unscaled) == {f"{key}_scale" for key in codes}


def test_writes_the_peers_checkpoint():
    folder = CHECKPOINTS / "bitmask_bf16"
    stored = load_file(folder / "model.safetensors")
    targets = {key.removesuffix(".bitmask") for key in stored if key.endswith(".bitmask")}
    dense = load_file(folder / "expected/decompressed.safetensors")
    assert_same(ct.BitmaskCompressor(config=ct.BitmaskConfig()).compress(dense, targets), stored)


@pytest.mark.parametrize("cls", COMPRESSORS)
def test_round_trip_through_shards(cls, tmp_path, capsys):
    state = {"a.weight": torch.nn.Parameter(WEIGHT), "a.bias": WEIGHT[0].clone()}
    state |= {"b.weight": WEIGHT.half(), "c.shape": torch.tensor([1])}
    stored = cls().compress(state, show_progress=True)
    assert "Compressing" in capsys.readouterr().err
    assert stored["a.bias"] is state["a.bias"]
    assert set(under("b.", stored)) == set(cls().compression_param_names)
    homes = {key: f"{i % 2}.safetensors" for i, key in enumerate(stored)}
    for home in set(homes.values()):
        save_file({key: x for key, x in stored.items() if homes[key] == home}, tmp_path / home)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    assert_same(dict(cls().decompress(tmp_path)), state)
    assert cls().compress(state, set()).keys() == state.keys()


def test_old_names_of_tensors_that_are_no_weights(tmp_path):
    state = {"m.weight": WEIGHT, "m.bias": WEIGHT[0], "m.inv_freq": WEIGHT[1]}
    stored = {}
    for name, tensor in state.items():
        stored |= ct.BitmaskTensor.from_dense(tensor).dict(name)
    save_file(stored, tmp_path / "old.safetensors")
    assert_same(dict(ct.BitmaskCompressor().decompress(tmp_path / "old.safetensors")), state)


@pytest.mark.parametrize(
    ("cls", "name"),
    [(ct.BitmaskConfig, "bitmask_bf16"), (ct.Sparse24BitMaskConfig, "bitmask24_fp8")],
)
def test_configs(cls, name):
    config = json.loads((CHECKPOINTS / name / "config.json").read_text())
    fields = config["quantization_config"]["sparsity_config"]
    assert cls(**fields).model_dump() == fields
    assert cls.model_validate({**fields, "unknown": 1}) == cls(**fields)
    assert (cls().format, cls().targets, cls().global_sparsity) == (fields["format"], None, 0.0)


def restore(cls, **changes):
    stored = cls().compress({"m.weight": WEIGHT}) | {f"m.{k}": x for k, x in changes.items()}
    return dict(
        cls().decompress_from_state_dict({k: x for k, x in stored.items() if x is not None})
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: restore(COMPRESSORS[0], bitmask=None), "needs tensor m.bitmask"),
        (lambda: restore(COMPRESSORS[0], compressed=torch.ones(2)), "m: .* marks 5 values"),
        (lambda: restore(COMPRESSORS[0], row_offsets=torch.tensor([0, 2])), "row_offsets disagree"),
        (lambda: restore(COMPRESSORS[0], shape=torch.tensor([2.0, 8])), "non-negative integers"),
        (lambda: restore(COMPRESSORS[1], compressed=torch.ones(2)), "needs 8 values"),
        (lambda: restore(COMPRESSORS[1], bitmask=torch.ones(2, 1).byte()), "two of every four"),
        (lambda: COMPRESSORS[0]().compress({"m.weight": WEIGHT, "m.shape": WEIGHT}), "as m.shape"),
        (lambda: COMPRESSORS[1]().compress({"norm.weight": WEIGHT[0]}), r"norm.weight: .* \[8\]"),
        (lambda: COMPRESSORS[1](ct.BitmaskConfig()).compress({"m.weight": WEIGHT}), "be '2:4'"),
        (lambda: next(COMPRESSORS[0]().decompress("no-such/folder")), "does not exist"),
        (lambda: ct.sparse24_bitmask_compress(torch.ones(4, 3)), "K even"),
        (lambda: ct.get_24_bytemasks(torch.ones(6)), "multiple of 4"),
        (lambda: ct.bitmask_compress(torch.tensor(1)), "rank 1 or more"),
        (lambda: ct.pack_bitmasks(torch.tensor(True)), "rank 1 or more"),
        (lambda: ct.unpack_bitmasks(torch.ones(2, 1).byte(), (2, 9)), r"uint8 \[2, 2\]"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_imports_no_peer():
    code = (
        "import sys, weightpress.compat.compressed_tensors, weightpress.compat.xformers\n"
        "print({'compressed_tensors', 'pydantic', 'triton', 'xformers'} & set(sys.modules))"
    )
    assert run_python("-c", code).stdout.strip() == "set()"
