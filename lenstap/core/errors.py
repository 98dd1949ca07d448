"""The errors and the warning that lenstap raises."""

import warnings


class LenstapError(Exception):
    """Something that lenstap could not do. The message names the cause."""


class InputError(LenstapError, ValueError):
    """A file, text, model or argument that cannot be used as given."""


class LenstapWarning(UserWarning):
    """The work goes on, but the result is not quite what was asked for."""


def warn(message: str) -> None:
    warnings.warn(message, LenstapWarning, stacklevel=3)


def require_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")


def require_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < least:
        raise InputError(f"{name} must be a whole number, at least {least}; got {value!r}")
    if value.__index__() >= 2**63:
        raise InputError(f"{name} is too large: it must be below 2**63")


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote inside one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
