"""Pruning: drop-ins for torch's data sparsifier, its scheduler and `_rowwise_prune`."""

from weightpress.prune._rowwise import rowwise_prune
from weightpress.prune._scheduler import BaseDataScheduler, CubicScheduler
from weightpress.prune._sparsifier import DataNormSparsifier

__all__ = ["BaseDataScheduler", "CubicScheduler", "DataNormSparsifier", "rowwise_prune"]
