"""Memory, layer by layer."""
