"""Run each module from the repository's root, as ``python -m benchmarks.speed``."""
