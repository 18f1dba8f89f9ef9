"""Decides what happens to each tensor of a model, before anything is encoded or written."""
