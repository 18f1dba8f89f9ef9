"""Chooses the configuration that a kernel runs with."""
