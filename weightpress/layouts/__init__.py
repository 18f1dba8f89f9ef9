"""Compute layouts: weights repacked as a device's matmul wants them. They are never stored."""
