"""Kernels that look up rows of a compressed embedding table."""
