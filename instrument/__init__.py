"""Attaching to a model: sites, hooks, targets in text, the store and memory profiling."""
