"""One module for each `quant_method`: how it names tensors, and what its config says."""
