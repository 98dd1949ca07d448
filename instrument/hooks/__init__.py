"""Hooks and taps on an unchanged model."""
