"""Streaming metrics over the residual stream."""
