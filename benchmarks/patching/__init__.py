"""Patching beside TransformerLens and nnsight, on GPT-2."""
