"""Counts packed weights among a model's parameters. They lie in buffers, which libraries skip."""

import functools
import math
from collections.abc import Callable

import torch

from weightpress.nn.embedding import Embedding
from weightpress.nn.experts import GroupedLinear
from weightpress.nn.linear import Linear


def packed_numel(model: torch.nn.Module, embeddings: bool = True) -> int:
    """The elements of the dense weights that the packed modules stand for."""

    def shape(module: torch.nn.Module) -> tuple[int, ...]:
        if isinstance(module, GroupedLinear):
            return module.experts, module.out_features, module.in_features
        if isinstance(module, Linear):
            return module.out_features, module.in_features
        if isinstance(module, Embedding) and embeddings:
            return module.num_embeddings, module.embedding_dim
        return (0,)

    return sum(math.prod(shape(module)) for module in model.modules())


def counting_packed(stock: Callable[..., int]) -> Callable[..., int]:
    """Wraps the `num_parameters` of transformers or diffusers."""

    @functools.wraps(stock)
    def num_parameters(
        model: torch.nn.Module, only_trainable: bool = False, exclude_embeddings: bool = False
    ) -> int:
        packed = 0 if only_trainable else packed_numel(model, not exclude_embeddings)
        return stock(model, only_trainable, exclude_embeddings) + packed

    return num_parameters
