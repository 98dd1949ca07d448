"""Moved to `lenstap.core.statistics`."""

from lenstap.core.statistics import ALPHA, Array, ratio_interval, recovery, sign_flip_p

__all__ = ["ALPHA", "Array", "ratio_interval", "recovery", "sign_flip_p"]
