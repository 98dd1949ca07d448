"""Whole analyses: a model and texts in, tables out."""
