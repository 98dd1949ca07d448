"""Patched runs, by replay or by ordinary forwards."""
