"""The recorded vectors, each as a format with the peer's tensors."""

import json
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import load_file

import weightpress as wp
from tests.peers import assert_as_the_peer
from tests.support import assert_same, decode, encode
from weightpress.formats.registry import make_format

FOLDER = Path(__file__).parent
_OTHERS = ("gptq", "awq", "nf4", "fp8_scale_inv", "mxfp4_gptoss")
# The other folders have tests of their own.
PATHS = [
    path
    for name in (
        "int4",
        "int8",
        "intn",
        "fp8",
        "mxfp4",
        "mxfp8",
        "nvfp4",
        "sparse_bitmask",
        *_OTHERS,
    )
    for path in sorted((FOLDER / name).glob("*.safetensors"))
]


class Vector(NamedTuple):
    format: object
    weight: torch.Tensor
    tensors: dict
    decoded: torch.Tensor
    encodes: bool  # whether encoding `weight` must give `tensors`


def name(path):
    return f"{path.parent.name}/{path.stem}"


def _other_format(kind, peer):
    if kind == "nf4":
        return make_format(kind, {"block_size": peer["blocksize"]})
    if kind == "fp8_scale_inv":
        return make_format("fp8", {"strategy": "{}x{}".format(*peer["weight_block_size"])})
    if kind == "mxfp4_gptoss":
        return make_format("mxfp4", {})
    options = {"bits": peer["bits"], "group_size": max(peer["group_size"], 0) or None}
    if kind == "gptq":
        options |= {"symmetric": peer["sym"], "version": 1 + ("v2" in peer["checkpoint_format"])}
    return make_format(kind, options)


def load(path):
    with safe_open(path, "pt") as file:
        meta = file.metadata()
    content = load_file(path)

    def under(prefix):
        return {k.removeprefix(prefix): v for k, v in content.items() if k.startswith(prefix)}

    if path.parent.name == "sparse_bitmask":
        tensors = under("out.")
        decoded = tensors.pop("decompressed")
        return Vector(make_format("bitmask", {}), content["in.dense"], tensors, decoded, True)

    peer = json.loads(meta["options"])
    if (kind := path.parent.name) in _OTHERS:
        weight, decoded = (content[key].flatten(0, -2) for key in ("input", "decoded"))
        encodes = meta["check"] == "encode+decode" and kind in _OTHERS[:3]
        encodes = encodes and not peer.get("compress_statistics")
        return Vector(_other_format(kind, peer), weight, under("packed."), decoded, encodes)
    if meta["layout"] == "pack-quantized":
        options = {"group_size": peer.get("group_size"), "symmetric": peer["symmetric"]}
        format = make_format(f"int{peer['num_bits']}", options)
    elif "scale_dtype" in peer:
        format = make_format(path.parent.name, {})
        if siblings := under("sibling."):
            format = format.with_shared_scale([content["input"], *siblings.values()])
    elif peer["type"] == "int":
        format = make_format("int8-plain", {k: peer[k] for k in ("strategy", "symmetric")})
    else:
        format = make_format("fp8", {"strategy": peer["strategy"]})
    # The model_free route stores -0.0 where the oneshot route, which we follow, stores +0.0.
    encodes = meta["check"] == "encode+decode" and meta["route"] == "oneshot"
    return Vector(format, content["input"], under("packed."), content["decoded"], encodes)


def check(path, backend, device):
    format, weight, tensors, decoded, encodes = load(path)
    if encodes and "g_idx" in tensors and tensors["g_idx"].diff().min() < 0:
        # `desc_act` quantizes the columns in another order, and stores them in their own.
        order = tensors["g_idx"].argsort(stable=True)
        packed = encode(format, weight[:, order].to(device), backend)
        for key in ("scales", "qzeros"):
            assert_same(packed.tensors[key], tensors[key], key)
        assert_same(wp.decode(packed.to("cpu")), decoded[:, order])
    elif encodes:
        ours = encode(format, weight.to(device), backend).tensors
        assert_as_the_peer(format, weight, ours, tensors)
    stored = {key: tensor.to(device) for key, tensor in tensors.items()}
    packed = wp.from_tensors(
        format.name, stored, shape=weight.shape, dtype=weight.dtype, **format.options
    )
    assert_same(decode(packed, backend, dtype=decoded.dtype), decoded, "decoded")
