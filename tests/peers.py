"""Compares an encoding with a peer's, which binds everywhere but in the groups that it may lose."""

import torch

from tests.support import assert_same
from weightpress.bits import same_tensors
from weightpress.specs import Spec


def _at_risk(format, weight):
    """The table of the groups that the peer's arithmetic may wipe or clip."""
    lo, hi = format.scheme.granularity.min_max(weight)
    largest = torch.maximum(-lo, hi)
    if format.name == "nvfp4" and largest.max() < 0.041:
        return largest >= 0
    one_sign = ((lo > 0) | (hi < 0)) & (format.name == "awq")
    return one_sign | (largest > 0) & (largest < 2.0**-12)


def assert_as_the_peer(format, weight, actual, expected):
    """The same codes, scales and zero points; but in groups at risk, a smaller error."""
    weight, actual = weight.cpu(), {name: tensor.cpu() for name, tensor in actual.items()}
    expected = {name: tensor.cpu() for name, tensor in expected.items()}
    if weight.dtype != torch.float16 or same_tensors(actual, expected):
        assert_same(actual, expected)
        return
    assert actual.keys() == expected.keys()
    assert all(Spec.of(actual[name]) == Spec.of(expected[name]) for name in actual)
    (N, K), scheme, packer = weight.shape, format.scheme, format.packer(Spec.of(weight))
    groups = _at_risk(format, weight)
    weights = scheme.granularity.look_up(groups, slice(0, N), slice(0, K, 1), K).expand(N, K)

    def split(tensors):
        codes = packer.read_codes(tensors, slice(0, N), slice(0, K))
        qparams = packer.read_qparams(tensors)
        bound = {"codes": codes.view(torch.uint8)[~weights], "scales": qparams.scales[~groups]}
        if qparams.zeros is not None:
            bound["zeros"] = qparams.zeros[~groups]
        return bound, (scheme.dequantize(codes, qparams) - weight)[weights].double().norm()

    (ours, our_error), (theirs, their_error) = split(actual), split(expected)
    assert_same(ours, theirs)
    assert our_error < their_error
