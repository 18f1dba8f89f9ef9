"""Inputs, recorded vectors and a plain oracle for the pruning tests."""

import json
import math

import torch
from safetensors import safe_open
from safetensors.torch import load_file

from tests.vectors import FOLDER

DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float64]


def vectors(folder):
    paths = sorted((FOLDER / folder).glob("*.safetensors"))
    assert paths
    return paths


def load(path):
    with safe_open(path, "pt") as file:
        return load_file(path), json.loads(file.metadata()["params"])


def hard(shape, dtype, seed=0):
    """Mostly ties and near ties, with rows of subnormals, overflows, infinities and NaNs."""
    generator = torch.Generator().manual_seed(seed)
    info = torch.finfo(dtype)

    def pick(*values):
        index = torch.randint(len(values), shape, generator=generator)
        return torch.tensor(values, dtype=torch.float64)[index]

    data = pick(-2, -1, -0.0, 0, 1, 2, 3) * pick(1, 1, 1 + info.eps, 1 + 300 * info.eps)
    data[1::7] = torch.randn(shape, generator=generator, dtype=torch.float64)[1::7]
    data[2::7] *= info.smallest_normal * info.eps
    data[3::7] *= math.sqrt(info.smallest_normal) / 2
    data[4::14] *= info.max / 4
    data[5::14] = pick(math.nan, -math.nan, math.inf, -math.inf, 1)[5::14]
    data = data.to(dtype)
    if dtype != torch.bfloat16:  # NaNs with other payloads must tie too
        bits = data.view(getattr(torch, f"int{info.bits}"))
        bits[:, ::2] |= data[:, ::2].isnan()
    return data


def oracle(data, level, block, zeros, norm):
    """Block-norm pruning as the manual states it, a block at a time."""
    (N, K), (h, w) = data.shape, block
    sizes = data.abs() if norm == "L1" else data * data
    sizes = sizes.to(torch.promote_types(data.dtype, torch.float32))
    corners = [(n, k) for n in range(0, N, h) for k in range(0, K, w)]

    def lowest(values, count):
        order = [(math.isnan(v), 0 if math.isnan(v) else v, i) for i, v in enumerate(values)]
        return [i for *_, i in sorted(order)[:count]]

    def score(n, k):
        elements = sizes[n : n + h, k : k + w].flatten()
        return (sum(elements) / len(elements)).to(data.dtype).item()

    padded = torch.nn.functional.pad(sizes, (0, w, 0, h), value=math.nan)
    mask = torch.ones(padded.shape, dtype=torch.int8)
    for i in lowest([score(*corner) for corner in corners], round(level * len(corners))):
        n, k = corners[i]
        for slot in lowest(padded[n : n + h, k : k + w].flatten().tolist(), zeros):
            mask[n + slot // w, k + slot % w] = 0
    return mask[:N, :K]
