"""Patching over grids of layers, positions and heads."""
