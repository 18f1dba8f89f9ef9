"""Calibration: choose each layer's codes by their effect on its output for some samples.

run         a whole model, block by block
samples     its inputs, from the user's `documents` or its `own_text`
streams     stops the model's own `forward` before each block
block       one block: a `probe` finds its layers, and `smoothing` rescales them
statistics  what a layer's inputs add up to; `experts` is the same for fused experts
solver/     one layer: pruning, scales, and codes
"""
