"""Reads and writes the files of a checkpoint, whatever their tensors mean."""
