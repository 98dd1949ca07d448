"""The cells that are refused. Every other cell must be equal. docs/models.md has this table."""

from typing import NamedTuple


class Refusal(NamedTuple):
    entry_points: tuple[str, ...]
    #: Kinds of model or of input.
    kinds: tuple[str, ...]
    #: A pattern for how the error names the cause.
    says: str
    because: str


REFUSALS = ()


def as_table():
    """For docs/models.md: `python -m tests.matrix.refusals` prints it."""
    lines = ["| These | Refuse | Because |", "|---|---|---|"]
    for refusal in REFUSALS:
        names = ", ".join(f"`{name}`" for name in refusal.entry_points)
        lines.append(f"| {names} | {'; '.join(refusal.kinds)} | {refusal.because} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(as_table())
