"""The causal test, from contexts to tables."""
