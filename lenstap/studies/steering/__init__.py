"""Directions from labelled texts, and what steering with them does to generated text."""
