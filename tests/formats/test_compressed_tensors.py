"""The references against the installed compressed-tensors."""

import pytest
import torch

import weightpress as wp
from tests.peers import assert_as_the_peer
from tests.support import FLOATS, SCALED, assert_same, awkward, decode, encode, label
from weightpress.checkpoint.dialects.compressed_tensors import config_groups as ct
from weightpress.checkpoint.dialects.compressed_tensors.formats import NAMES

pytest.importorskip("compressed_tensors")
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams


def extremes(weight, args):
    """What llm-compressor's min/max observer hands to compressed-tensors."""
    if args.strategy == "tensor":
        return weight.min()[None], weight.max()[None]
    height, width = args.block_structure or (1, args.group_size or weight.shape[1])
    cells = [band.split(width, 1) for band in weight.split(height)]
    return [
        torch.stack([torch.stack([reduce(cell) for cell in band]) for band in cells])
        for reduce in (torch.min, torch.max)
    ]


@pytest.mark.parametrize("dtype", FLOATS, ids=label)
@pytest.mark.parametrize("format", SCALED, ids=label)
def test_same_bytes(format, dtype):
    scheme = QuantizationScheme(targets=["Linear"], **ct.describe_group(format, {}))
    weight = awkward(format, (141, 384), dtype)
    scale, zero = calculate_qparams(*extremes(weight, scheme.weights), scheme.weights)
    peer = BaseCompressor.get_value_from_registry(NAMES[format.name])
    state = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}
    expected = peer.compress(state, scheme)

    assert_as_the_peer(format, weight, encode(format, weight, "torch").tensors, expected)
    packed = wp.from_tensors(
        format.name, expected, shape=weight.shape, dtype=dtype, **format.options
    )
    assert_same(decode(packed, "torch"), peer.decompress(expected, scheme)["weight"], "decoded")
