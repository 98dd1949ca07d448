"""Patches, the replay engine, sweeps and the causal test."""
