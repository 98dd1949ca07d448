"""A model's parts and sites, and loading, running and identifying it."""
