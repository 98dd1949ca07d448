"""Dtypes and sizes in bytes, as people write them. Imports no torch."""

import math
import re

from lenstap.core.errors import InputError

DTYPES = ("float32", "bfloat16", "float16", "float64")


_BINARY = ("B", "KiB", "MiB", "GiB", "TiB")
_FACTORS = {unit.lower(): 1024**power for power, unit in enumerate(_BINARY)} | {
    unit: 1000**power for power, unit in enumerate(("b", "kb", "mb", "gb", "tb"))
}


def dtype_name(dtype: object) -> str:
    """Such as "float32", from that text or from torch.float32."""
    return str(dtype).removeprefix("torch.")


def parse_size(name: str, size: str | float) -> int:
    """A number of bytes, or a text with a unit. A text without one is refused as a likely slip."""
    value = math.nan
    if isinstance(size, str):
        match = re.fullmatch(r"(\d+\.?\d*)\s*([a-z]+)", size.strip().lower())
        if match and match[2] in _FACTORS:
            value = float(match[1]) * _FACTORS[match[2]]
    elif isinstance(size, int | float) and not isinstance(size, bool):
        value = size
    if not 1 <= value < 2**63:
        raise InputError(
            f"{name} must be a size with its unit, such as 24GiB or 80GB; got {size!r}"
        )
    return int(value)


def unit_for(nbytes: float) -> tuple[str, int]:
    """The largest unit of which there is at least one, and its size."""
    power = min(max(int(abs(nbytes)).bit_length() - 1, 0) // 10, len(_BINARY) - 1)
    return _BINARY[power], 1024**power


def format_size(nbytes: float) -> str:
    unit, factor = unit_for(nbytes)
    return f"{nbytes:.0f} B" if factor == 1 else f"{nbytes / factor:.4g} {unit}"
