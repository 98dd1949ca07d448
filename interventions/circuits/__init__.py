"""Edges between heads and MLPs, and the circuits that they form."""
