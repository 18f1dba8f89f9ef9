"""Storage formats: options, tensors, validation and the pure-torch references."""
