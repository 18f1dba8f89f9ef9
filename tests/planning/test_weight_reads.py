"""A layer stays dense if another module's forward pass uses its weight."""

import torch

import weightpress as wp
from weightpress.planning.weight_reads import read_by_parents


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        for name in ("called", "direct", "in_helper", "from_above", "typed", "initialised"):
            self.add_module(name, torch.nn.Linear(128, 128))
        self.reset()

    def reset(self):
        torch.nn.init.normal_(self.initialised.weight, std=0.05)

    def helper(self, x):
        return sum(x @ self.in_helper.weight[:, part].T for part in [slice(None)])

    def forward(self, x):
        if isinstance(self.typed.weight, torch.Tensor):
            x = self.typed(x.to(self.typed.weight.dtype))
        return self.initialised(self.called(self.helper(x))) / self.direct.weight.norm()


class Tower(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.ModuleList([Block()])
        self.direct = torch.nn.Linear(128, 128)

    def forward(self, x):
        for block in self.blocks:
            x = block(x) @ block.from_above.weight
        return self.direct(x)


def test_only_the_weights_that_forward_reaches_stay_dense():
    torch.manual_seed(0)
    model, x = Tower(), torch.randn(2, 128)
    read = {name for name, module in model.named_modules() if module in read_by_parents(model)}
    assert read == {f"blocks.0.{name}" for name in ("direct", "in_helper", "from_above")}
    expected = model(x)
    assert (wp.pack_model(model, "int8")(x) - expected).norm() < 0.03 * expected.norm()
    assert sum(isinstance(module, wp.Linear) for module in model.modules()) == 4
