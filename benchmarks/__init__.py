"""Benchmarks of the public interface. Run one as `python -m benchmarks.NAME`."""
