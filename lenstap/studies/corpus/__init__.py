"""Measures over a whole corpus."""
