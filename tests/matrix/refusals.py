"""The cells that are refused. Every other cell must be equal. docs/models.md has this table."""

from typing import NamedTuple


class Refusal(NamedTuple):
    entry_points: tuple[str, ...]
    #: Kinds of model or of input.
    kinds: tuple[str, ...]
    #: A pattern for how the error names the cause.
    says: str
    because: str


_CORPORA = ("capture_corpus", "corpus", "compare")
_WORDS = ("drift", "DriftTracker", "causal")
_GRAPHS = ("edges", "circuit")
_PADDED = ("ids padded on the right", "ids padded on the left")
_CHATS = ("open chats", "chats that end in the assistant")
_CLASSIFIERS = ("one label", "several labels", "many labels at once")

REFUSALS = (
    Refusal(
        (
            "cache",
            "look",
            "features",
            *_CORPORA,
            "drift",
            "causal",
            "sweep",
            "causal_trace",
            *_GRAPHS,
            "directions",
            "steering_sweep",
            "decide",
            "check",
        ),
        ("prompt tuning", "prefix tuning"),
        "uses (prompt|prefix) tuning",
        "Its learned tokens take positions that no prompt has",
    ),
    Refusal(
        _GRAPHS,
        ("hybrid", "shared keys"),
        "has no [qk] site",
        "Some blocks have no queries or keys of their own",
    ),
    Refusal(
        _GRAPHS,
        ("encoder", "one label", "many labels at once"),
        "reads text in both directions",
        "These are encoders, which normalise the stream itself",
    ),
    Refusal(
        _GRAPHS,
        ("activated LoRA",),
        "active only at some tokens",
        "Its projections differ from token to token",
    ),
    Refusal(
        _GRAPHS,
        ("tensor parallelism",),
        "tensor parallelism splits the weights",
        "An edge passes through weights of which a rank holds only a part",
    ),
    Refusal(
        ("causal_trace",),
        (*_PADDED, "sentence pairs"),
        "no tokens in a span",
        "A tokenizer's output names no span to add noise to",
    ),
    Refusal(
        _CORPORA,
        ("sentence pairs", "pictures"),
        "(token_type_ids|pixel_values), which a corpus cannot carry",
        "A corpus is cut into rows of tokens; use `lt.watch` around your own calls",
    ),
    Refusal(
        ("steering_sweep", "decide"),
        ("encoder", *_CLASSIFIERS),
        "does not predict a next token",
        "They cannot write a text",
    ),
    Refusal(
        ("steering_sweep",),
        ("`lt.adapt`",),
        "has no generate",
        "A hand-written model has no `generate`; use `lt.steer` around your own loop",
    ),
    Refusal(
        ("decide",),
        (*_PADDED, "sentence pairs", *_CHATS, "pictures"),
        "where text was expected",
        "It writes its own prompt around a message's text",
    ),
)


def as_table():
    """For docs/models.md: `python -m tests.matrix.refusals` prints it."""
    lines = ["| These | Refuse | Because |", "|---|---|---|"]
    for refusal in REFUSALS:
        names = ", ".join(f"`{name}`" for name in refusal.entry_points)
        lines.append(f"| {names} | {'; '.join(refusal.kinds)} | {refusal.because} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(as_table())
