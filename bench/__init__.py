"""Benchmarks. Run them through gpu_run.sh."""
