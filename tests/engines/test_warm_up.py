"""After the warm-up that the vLLM plugin runs as it loads, no request needs a new kernel."""

import torch

import weightpress as wp
from tests.matmul.cases import packed, random
from weightpress.engines._warm_up import warm_up
from weightpress.matmul import dispatch


def test_every_batch_up_to_the_largest_has_its_plan(device, monkeypatch):
    monkeypatch.setattr(dispatch, "_plans", {})
    monkeypatch.setattr(dispatch, "runners", {})
    layer = wp.Linear(packed("int4", (16, 128)).to(device), backend="triton")
    warm_up(layer, 128, torch.empty(0, dtype=torch.bfloat16, device=device), 70, "triton")
    planned = set(dispatch._plans)
    for M in (1, 3, 17, 33, 64, 65, 70):
        layer(random(M, 128).to(device))
    assert set(dispatch._plans) == planned
    assert len(planned) == 8
