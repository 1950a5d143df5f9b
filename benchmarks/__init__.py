"""Measurements against other implementations. Run each as `python -m benchmarks.NAME`."""
