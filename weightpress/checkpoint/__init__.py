"""Compresses, restores, lists and verifies Hugging Face checkpoints."""
