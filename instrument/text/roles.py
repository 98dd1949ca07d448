"""Who speaks each token of a chat of which only the token ids are known."""

import re
from collections.abc import Collection, Sequence
from itertools import accumulate, pairwise
from typing import Any

from lenstap.core.errors import InputError
from lenstap.instrument.text.chat import Chat, render, without_date

ROLES = ("system", "user", "assistant")
#: Each of the tokenizer's markers is spelled as one character for private use, from here on, so
#: ordinary tokens that spell a marker are not taken for it.
_FIRST_MARKER, _IMAGE, _MARKER = 0xF0001, "\U000f0000", "[\U000f0000-\U0010fffd]"
_CONTENT = re.compile("xq(system|user|assistant)qx")
_PICTURE = re.compile(f"(?<!{_MARKER})(?:(?!{_IMAGE}){_MARKER})*{_IMAGE}{_MARKER}*")


class RoleReader:
    """Finds the turns in token ids, by what the tokenizer's template writes between turns.

    That is learned from a few made-up chats. White space is ignored, since templates trim it.
    """

    def __init__(self, tokenizer: Any, wanted: Collection[str], image_ids: Collection[int]) -> None:
        self._tokenizer, self._wanted = getattr(tokenizer, "tokenizer", tokenizer), wanted
        added = sorted(self._tokenizer.added_tokens_decoder.items())
        markers = [token_id for token_id, token in added if token.content.strip()]
        self._spelled = {token_id: chr(_FIRST_MARKER + n) for n, token_id in enumerate(markers)}
        self._spelled |= dict.fromkeys(image_ids, _IMAGE)
        self._anchor = self._tokenizer.encode("a", add_special_tokens=False)
        #: By the role that has spoken (None at the start): what follows, and who speaks then.
        self._next: dict[str | None, dict[str, str]] = {role: {} for role in (None, *ROLES)}
        self._endings: set[str] = set()
        #: If the system's message goes into a turn of the user: what joins them, and which turn.
        self._folded: tuple[str, int] | None = None
        failures = []
        for system in (("system",), ()):
            for count in range(1, 5):
                try:
                    self._learn(tokenizer, (*system, *(ROLES[1:] * 2)[:count]))
                except InputError as error:
                    failures.append(error)
        if not self._next[None] or not self._next["user"]:
            raise self._refusal(str(failures[-1]) if failures else "its template has no turns")
        if "system" in wanted and not self._next["system"] and "user" not in wanted:
            raise self._refusal("this chat template gives the system no turn of its own")
        between = {text for role in ROLES for text in self._next[role]}
        known = map(re.escape, _longest_first(between))
        self._between = re.compile("|".join([*known, *_other_turns(between, self._next[None])]))
        self._tails = _longest_first(
            {text[:n] for text in between | self._endings for n in range(1, len(text) + 1)
             if re.match(_MARKER, text)} | self._endings - {""}
        )  # fmt: skip
        self._openings = [
            (re.compile(f"{_MARKER}*?{without_date(tokenizer, text)}"), self._next[None][text])
            for text in _longest_first(self._next[None])
        ]

    def chosen(self, token_ids: Sequence[int]) -> list[bool]:
        """For each token of one chat, whether it is in the content of a wanted role's turn."""
        pieces = [self._spell(token_id) for token_id in token_ids]
        squeezed = ["".join(piece.split()) for piece in pieces]
        text, edges = "".join(squeezed), [0, *accumulate(map(len, squeezed))]
        turns, chosen = self._turns(text, pieces[-1][-1:].isspace()), [False] * len(pieces)
        users = [start for role, start, _ in turns if role == "user"]
        slot = 0
        for role, start, stop in turns:
            while slot < len(pieces) and edges[slot + 1] <= start:
                slot += 1
            first = slot
            # An open turn may go on, so the white space at its end is still inside it.
            while slot < len(pieces) and (edges[slot] < stop or stop == len(text)):
                slot += 1
            if role not in self._wanted or start == stop:
                continue
            chosen[first:slot] = [True] * (slot - first)
            if self._folded and role == "user" and "system" not in self._wanted:
                joint, turn = self._folded
                if start == users[turn] and joint in "".join(pieces[first:slot]).strip():
                    raise self._refusal(
                        f"this template puts the system's message into a turn of the user, before "
                        f"{joint!r}, and that turn has one; ask for ['system', 'user']"
                    )
        if _IMAGE in text:  # With the markers that a processor puts around and inside it.
            for found in _PICTURE.finditer(text):
                for slot, (left, right) in enumerate(pairwise(edges)):
                    chosen[slot] &= not found.start() <= left <= right <= found.end()
        return chosen

    def _turns(self, text: str, ends_in_space: bool) -> list[tuple[str, int, int]]:
        opened = next(((m, r) for start, r in self._openings if (m := start.match(text))), None)
        if opened is None:
            raise self._refusal("a row does not begin as the chat template begins a chat")
        start, role, turns = opened[0].end(), opened[1], []
        for found in self._between.finditer(text, start):
            if found[0] not in self._next[role]:
                if text[found.start() :] in set(self._tails) - set().union(*self._next.values()):
                    break
                raise self._refusal(
                    f"the {role}'s turn is not followed as in a chat of user and assistant; a row "
                    "may hold a tool's turn, several chats, or a message with markers in it"
                )
            turns.append((role, start, found.start()))
            start, role = found.end(), self._next[role][found[0]]
        # The last turn is closed, cut short inside the template's text, or followed by filler.
        last = text[start:]
        tail = next((tail for tail in self._tails if last.endswith(tail)), "")
        last = last.removesuffix(tail)
        # A template may close a turn with white space. Filler has none, so then there is no filler.
        if not (ends_in_space and tail):
            last = last.rstrip("".join(re.findall(_MARKER, self._closers)))
        return [*turns, (role, start, start + len(last))]

    @property
    def _closers(self) -> str:
        ends = (self._tokenizer.eos_token_id, self._tokenizer.pad_token_id)
        return "".join([*self._endings, *(self._spelled.get(token_id, "") for token_id in ends)])

    def _learn(self, tokenizer: Any, roles: tuple[str, ...]) -> None:
        chat = Chat(tuple((role, f"xq{role}qx") for role in roles))
        text = render(tokenizer, chat, ask=roles[-1] == "user")
        token_ids = self._tokenizer.encode(text, add_special_tokens=False)
        if token_ids[:1] == [self._tokenizer.bos_token_id] and len(token_ids) > 1:
            # A row may lack it. Where it opens every turn, it is matched as a leading marker.
            token_ids = token_ids[1:]
        parts = _CONTENT.split("".join(map(self._spell, token_ids)))
        gaps, spoke = ["".join(gap.split()) for gap in parts[::2]], parts[1::2]
        if "system" in spoke and not gaps[(at := spoke.index("system")) + 1]:
            if len(roles) > 3:
                self._folded = parts[2 * at + 2], -1 if at else 0
        elif tuple(spoke) == roles:
            if roles[-1] == "user":
                spoke.append("assistant")
            else:
                self._endings.add(gaps.pop())
            for before, gap, after in zip([None, *spoke], gaps, spoke, strict=False):
                if gap:
                    self._next[before][gap] = after

    def _spell(self, token_id: int) -> str:
        if token_id not in self._spelled:
            # After another token, or SentencePiece would drop the space that begins a word.
            both, alone = (
                self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)
                for ids in ([*self._anchor, token_id], self._anchor)
            )
            self._spelled[token_id] = both[len(alone) :]
        return self._spelled[token_id]

    def _refusal(self, cause: str) -> InputError:
        names = ", ".join(map(repr, self._wanted))
        return InputError(f"positions names {names}, which the token ids do not show: {cause}")


def _other_turns(between: Collection[str], openings: Collection[str]) -> list[str]:
    """A pattern for one turn closing and another opening, if the template has markers for both."""
    pairs = [text[:2] for text in between if re.match(_MARKER * 2, text)]
    closing = "".join(pair[0] for pair in pairs)
    opening = "".join(text[0] for text in openings if re.match(_MARKER, text))
    opening += "".join(pair[1] for pair in pairs)
    return [f"[{closing}](?:(?![{closing}]){_MARKER})*[{opening}]"] if pairs else []


def _longest_first(texts: Collection[str]) -> list[str]:
    return sorted(texts, key=len, reverse=True)
