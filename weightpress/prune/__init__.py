"""Pruning: drop-ins for torch's data sparsifier, its scheduler and `_rowwise_prune`."""
