"""Decides what becomes of each tensor of a model, and encodes a weight as was decided."""
