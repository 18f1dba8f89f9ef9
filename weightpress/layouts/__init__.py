"""Compute layouts: weights as the matmul wants them. They are never stored."""
