"""Checkpoints that an earlier version wrote. They must open for good, so never write them anew."""

import pytest

import weightpress as wp
from tests import vectors
from tests.checkpoint.models import load
from tests.engines.live import assert_close, logits, stock
from tests.support import assert_same


@pytest.mark.parametrize("name", ["lossless", "sparse24+int4"])
def test_a_frozen_checkpoint_opens(name, out):
    folder = vectors.FOLDER / "frozen" / name
    wp.decompress(folder / "packed", out)
    assert_same(load(out)[0], load(folder / "dense")[0])
    assert_close(logits(wp.load_model(folder / "packed")), logits(stock(folder / "dense")))
