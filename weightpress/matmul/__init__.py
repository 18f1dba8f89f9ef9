"""The products of activations and prepared weights."""

from weightpress.matmul.grouped import grouped_linear
from weightpress.matmul.operator import linear

__all__ = ["grouped_linear", "linear"]
