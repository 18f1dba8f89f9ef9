"""`linear`: the product of activations and a prepared weight."""

from weightpress.matmul.operator import linear

__all__ = ["linear"]
