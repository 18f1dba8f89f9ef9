"""Runs a long job over a checkpoint: on threads and ranks, atomically, and resumably."""
