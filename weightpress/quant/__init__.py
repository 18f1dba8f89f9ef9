"""Quantized weights apart from any arrangement of their bytes, and the schemes that make them."""
