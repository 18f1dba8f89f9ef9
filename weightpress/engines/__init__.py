"""Runs packed weights inside other libraries' models."""
