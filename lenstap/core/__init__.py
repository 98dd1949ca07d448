"""Plumbing that knows no model."""
