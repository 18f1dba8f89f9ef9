"""The kernels of Paddle's weight-only formats."""
