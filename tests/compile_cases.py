"""The jobs that `compile_only` builds. Their arguments arrive as JSON."""

import torch

from weightpress.formats.base import Spec
from weightpress.formats.registry import make_format
from weightpress.kernels import block_norm, embedding_bag, paddle_arrange, rowwise


def codec(name, options, shape, dtype):
    format = make_format(name, options)
    weight = format.example(Spec(tuple(shape), getattr(torch, dtype)), torch.manual_seed(0))
    return format.encoder(weight), format.decoder(format.encode(weight), weight.clone())


def mask(dtype, shape, block, zeros, square):
    data = torch.zeros(shape, dtype=getattr(torch, dtype))
    return [block_norm.masker(data, tuple(block), 2, zeros, square)]


def embedding(dtype, mode):
    table = torch.ones(4, 320, dtype=getattr(torch, dtype))
    tensors, indices = make_format("rowwise", {}).encode(table), torch.arange(4)
    weights = table[0, :4] if mode == "sum" else None
    bags = embedding_bag.job(tensors, indices, indices, weights, mode, table)
    return bags, rowwise.decoder(tensors, table, indices)


def rearrange(name):
    pairs = torch.zeros(64, 64, dtype=torch.int8).T
    return [paddle_arrange.arranger(make_format(name, {}).scheme(), pairs)]
