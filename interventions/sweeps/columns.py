"""Which tokens each cell of a sweep patches: a position, a named span, or all at once."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from lenstap.core.errors import InputError, require_choice, warn
from lenstap.instrument.model.indices import Indices, Positions
from lenstap.instrument.text.prompts import Prompt

Pair = tuple[Prompt, Prompt]
# A column mixes roles when at least this share of its pairs is unlike the rest.
_MIXED = 0.05


class Slot(NamedTuple):
    """One token of a pair, at its position in each prompt."""

    #: A position, or a span's name.
    column: int | str
    clean: int
    corrupt: int
    #: The same for tokens that stand for one another across pairs, as in a mean.
    role: Hashable


@dataclass(frozen=True, eq=False)
class Columns:
    #: "position", "span", or None where a cell patches all of a pair's slots at once.
    axis: str | None
    names: list[Any]
    #: For each pair.
    slots: list[list[Slot]]
    from_end: bool
    #: Whether a cell covers whole runs, and so the leading tokens of an answer too.
    whole: bool
    caveats: list[str]

    @classmethod
    def of(
        cls,
        pairs: Sequence[Pair],
        *,
        apart: bool,
        positions: Any = None,
        align: str | None = None,
        span_tokens: str = "last",
    ) -> "Columns":
        """`apart` gives each position or span a column of its own."""
        require_choice("align", align, (None, "start", "end"))
        require_choice("span_tokens", span_tokens, ("last", "all"))
        whole = positions is None and not apart
        names: list[Any]
        wanted = Positions.of(slice(None) if positions is None else positions)
        spans = _chosen_spans(pairs, wanted.names if positions is not None else None)
        slots: list[list[Slot]] = [[] for _ in pairs]
        axis, names, from_end, caveats = "position", [], True, []
        if wanted.indices is not None and not (spans and positions is None):
            from_end = _aligns_at_end(align, pairs, wanted.indices)
            slots = [list(_position_slots(pair, wanted.indices, from_end)) for pair in pairs]
            found = {int(slot.column) for own in slots for slot in own}
            wanted.indices.all_among(max(min(map(len, pair)) for pair in pairs), "positions")
            names = sorted(found, key=lambda at: (at < 0, at))
            caveats = _mixed_roles(pairs, slots) if apart else []
        if spans:
            # No one token stands for a picture, so it is always patched whole.
            pictures = ["image"] if any(clean.media for clean, _ in pairs) else []
            every = [s for s in spans if whole or span_tokens == "all" or s in pictures]
            slots = [
                [
                    *_span_slots(pair, spans, every, whole),
                    *(s._replace(column=str(s.column)) for s in own),
                ]
                for pair, own in zip(pairs, slots, strict=True)
            ]
            present = {slot.column for own in slots for slot in own}
            axis, names = "span", [name for name in (*spans, *map(str, names)) if name in present]
            caveats += _uneven_spans(pairs, every)
        if not names:
            raise InputError(f"the span {spans[0]!r} is empty in every pair")
        if not apart:
            return cls(None, [None], slots, from_end, whole, caveats)
        return cls(axis, names, slots, from_end, whole, caveats)


def _chosen_spans(pairs: Sequence[Pair], given: Sequence[str] | None) -> list[str]:
    """The spans that get a column, in the prompts' order. By default, the parts of a dict."""
    named = list(dict.fromkeys(name for clean, _ in pairs for name in _spans(clean)))
    if given is None:
        parts = (clean.spans for clean, _ in pairs if clean.in_parts)
        chosen = list(dict.fromkeys(name for spans in parts for name in spans))
    elif unknown := [name for name in given if name not in named]:
        raise InputError(f"no span is called {unknown[0]!r}; the prompts have {named}")
    else:
        chosen = [name for name in named if name in given]
    for number, pair in enumerate(pairs if chosen else (), 1):
        clean, corrupt = (_spans(prompt).keys() & chosen for prompt in pair)
        if clean != corrupt or (given is None and not clean):
            raise InputError(
                f"both prompts of pair {number} must name the same spans; got "
                f"{list(pair[0].spans)} and {list(pair[1].spans)}"
            )
    return chosen


def _spans(prompt: Prompt) -> dict[Any, Sequence[int]]:
    return {**prompt.spans, "prompt": prompt.spans.get("prompt", range(len(prompt)))}


def _span_slots(pair: Pair, names: list[str], every: list[str], whole: bool) -> Iterator[Slot]:
    """Each span's last token, or all tokens of those in `every`, matched from the end."""
    clean, corrupt = map(_with_special_tokens if whole else _spans, pair)
    for name in clean if whole else names:
        matched = zip(reversed(clean.get(name, ())), reversed(corrupt.get(name, ())), strict=False)
        for back, places in enumerate(matched):
            if whole or name in every or not back:
                yield Slot(name, *places, (name, back))


def _with_special_tokens(prompt: Prompt) -> dict[Any, Sequence[int]]:
    inside = [position for span in prompt.spans.values() for position in span]
    around = {0: range(min(inside)), -1: range(max(inside) + 1, len(prompt))}
    return {**prompt.spans, **around}


def _uneven_spans(pairs: Sequence[Pair], names: list[str]) -> list[str]:
    uneven = sum(
        any(len(_spans(clean).get(n, ())) != len(_spans(corrupt).get(n, ())) for n in names)
        for clean, corrupt in pairs
    )
    caveat = (
        f"In {uneven} pair(s), a span has more tokens in one prompt than in the other. Spans are "
        "matched from their ends, and the tokens left over are not patched."
    )
    return [caveat] if uneven else []


def _aligns_at_end(align: str | None, pairs: Sequence[Pair], chosen: Indices) -> bool:
    if align is not None:
        return align == "end"
    if chosen.most is not None:  # Each position says by its sign where it counts from.
        return all(run.start < 0 for run in chosen.runs)
    for number, (one, other) in enumerate((map(len, pair) for pair in pairs), 1):
        if one != other:
            warn(
                f"the prompts of pair {number} have {one} and {other} tokens, so "
                'positions count back from the end; choose with align="start" or "end"'
            )
            return True
    return False


def _position_slots(pair: Pair, chosen: Indices, from_end: bool) -> Iterator[Slot]:
    clean, corrupt = map(len, pair)
    shared = min(clean, corrupt)
    columns: dict[int, None] = {}
    for run in chosen.runs:
        backwards = run.start < 0 or (from_end and run.most is None)
        columns |= dict.fromkeys((range(-shared, 0) if backwards else range(shared))[slice(*run)])
    return (Slot(at, at % clean, at % corrupt, at) for at in columns)


def _mixed_roles(pairs: Sequence[Pair], slots: list[list[Slot]]) -> list[str]:
    """A token's role, as far as ids can tell: whether it is changed, the first, or the last."""
    roles: dict[int | str, Counter[tuple[bool, ...]]] = defaultdict(Counter)
    for (clean, corrupt), own in zip(pairs, slots, strict=True):
        for slot in own:
            changed = clean.token_ids[slot.clean] != corrupt.token_ids[slot.corrupt]
            roles[slot.column][changed, slot.clean == 0, slot.clean == len(clean) - 1] += 1
    mixed = sorted(at for at, n in roles.items() if max(n.values()) <= (1 - _MIXED) * n.total())
    if not mixed:
        return []
    shown = ", ".join(map(str, mixed[:8])) + (", ..." if len(mixed) > 8 else "")
    return [
        f"Position(s) {shown} mix roles: the token there is the changed one, the first or the last "
        "in some pairs and not in others, so its average blurs unlike effects. Give each prompt "
        'as named spans, such as {"subject": ..., "relation": ...}, or sweep each template alone.'
    ]
