"""Labelled texts as one model reads them: their prompts, words, labels, answers and groups.

Every study of contexts starts from a `ContextReader`.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array, csr_array
from scipy.sparse.csgraph import connected_components
from sklearn.feature_extraction.text import HashingVectorizer

from lenstap.core.errors import InputError
from lenstap.core.values import as_python
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.running import reads_whole_prompt
from lenstap.instrument.text.batching import rotary_switch
from lenstap.instrument.text.encoding import decode_each, special_tokens
from lenstap.instrument.text.prompts import Prompt, Prompts
from lenstap.instrument.text.words import WordInContext, locate
from lenstap.interventions.engine.answers import answer_class, has_classes
from lenstap.readers.contexts import Contexts
from lenstap.readers.rows import parse_rows

Indices = NDArray[np.int64]

# Scripts from Thai upward mostly put no space between words, so there each character counts as one.
_FIRST_UNSPACED = "\u0e00"
_WORD = rf"[^\W{_FIRST_UNSPACED}-\U0010ffff]+|\S"
# Two passages nearly repeat each other if they share this many pairs of neighbouring words, and
# those are this share of all the pairs in either.
_FEWEST_SHARED, _LEAST_SHARE = 4, 0.5
_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class Target:
    """A context's prompt, and the positions of the first and last token that spell its word.

    Without a word, both are the text's last token. Two are equal if a model cannot tell them apart.
    """

    context: WordInContext = field(compare=False)
    prompt: Prompt
    first: int
    last: int
    #: The prompt as text, up to the end of the word. Empty if it was given as token ids.
    text_through_word: str = field(default="", compare=False)
    #: How many special tokens were added at either end.
    opening: int = field(default=0, compare=False)
    closing: int = field(default=0, compare=False)

    @property
    def token_ids(self) -> tuple[int, ...]:
        return self.prompt.token_ids

    @property
    def through_word(self) -> tuple[int, ...]:
        return self.token_ids[: self.last + 1]

    def cut(self) -> "Target":
        """All that a causal model has read at the word. A prompt with a later image stays whole."""
        if max(self.prompt.spans.get("image", ()), default=0) > self.last and self.prompt.media:
            return self
        return replace(self, prompt=self.prompt.cut(self.last + 1))


def as_read(anatomy: Anatomy, targets: Sequence[Target]) -> list[Target]:
    """Drop the tokens after each word, unless they can change its states."""
    if not anatomy.causal or reads_whole_prompt(anatomy):
        return list(targets)
    switch = rotary_switch(anatomy)
    return [target if len(target.prompt) > switch else target.cut() for target in targets]


class ContextReader:
    """Turns contexts, and the answers and labels that go with them, into one model's tokens."""

    def __init__(self, model: Any, anatomy: Anatomy, tokenizer: Any, bos: bool | None) -> None:
        self.anatomy, self.prompts = anatomy, Prompts(model, anatomy, tokenizer, bos)
        #: Whether BOS was put before any text.
        self.added_bos = False

    def locate_all(
        self, contexts: Contexts, *, skip_bad_rows: bool = False
    ) -> tuple[Contexts, list[Target]]:
        """The contexts that fit this model, and their targets. Failures are reported together."""

        def find(index: int) -> tuple[int, Target]:
            target = self.locate(contexts[index])
            self.require_fit(target.context, target.prompt, "the text")
            return index, target

        indices, name = range(len(contexts)), contexts.name
        found, skipped = parse_rows(indices, find, name=name, skip_bad_rows=skip_bad_rows)
        kept = contexts.subset(index for index, _ in found)
        return replace(kept, skipped=kept.skipped + skipped), [target for _, target in found]

    def locate(self, context: WordInContext) -> Target:
        """A text or a chat may be longer than the model takes, for a caller that cuts it."""
        given = context.chat or (context.text if context.inputs is None else context.inputs)
        try:
            prompt, encoded = self.prompts.encode(given, "the text")
        except InputError as error:
            raise (error if isinstance(given, str) else context.error(str(error))) from None
        self.added_bos |= bool(encoded.opening)
        if context.inputs is not None and not self.anatomy.causal:
            ids = encoded.token_ids
            before, after = special_tokens(self.prompts.tokenizer, None, bidirectional=True)
            encoded = replace(
                encoded,
                opening=len(before) * (ids[: len(before)] == before),
                closing=len(after) * (ids[len(ids) - len(after) :] == after),
            )
        first, last, end = locate(
            context, encoded, context.chat and self.prompts.template(context.chat)
        )
        ends = encoded.opening, encoded.closing
        return Target(context, prompt, first, last, encoded.text[:end], *ends)

    def require_fit(self, context: WordInContext, prompt: Prompt, name: str) -> None:
        try:
            self.prompts.checked(prompt.token_ids, name)
        except InputError as error:
            raise context.error(str(error)) from None

    def label_outputs(
        self, given: Mapping[Any, Any] | None, labels: Sequence[str], after: str
    ) -> dict[str, list[int]] | None:
        """Each label's tokens or classes. Classes that are named as the labels need none given."""
        if given is None:
            if not (has_classes(self.anatomy) and set(labels) <= set(self._classes.values())):
                return None
            given = {label: label for label in labels}
        has_one_score = has_classes(self.anatomy) and len(self._classes) == 1
        outputs = {}
        for label, own in given.items():
            own = as_python(own)
            listed = list(own) if isinstance(own, list | tuple | set | range) else [own]
            listed = [one for one in listed if not (has_one_score and one == "")]
            if not (listed or has_one_score):
                raise InputError(f"the contrast has no token for the sense {label!r}")
            name = f"each contrast token of {label!r}"
            outputs[str(label)] = list(dict.fromkeys(self._output(o, name, after) for o in listed))
        if len(set(map(frozenset, outputs.values()))) == 1:
            hint = "; give the model's one score to one label, and [] to the other" * has_one_score
            raise InputError(
                f"the contrast gives every sense the same tokens, so it is always zero{hint}"
            )
        return outputs

    def answers(
        self, contexts: Sequence[WordInContext], prompts: Sequence[Prompt]
    ) -> tuple[list[tuple[int, ...]], list[str]]:
        """Each context's answer as it follows that prompt, and what a reader must know of them."""
        texts, caveats = [context.answer or "" for context in contexts], []
        if has_classes(self.anatomy):
            classes = [answer_class(self.anatomy, text.strip(), "each answer") for text in texts]
            if any(
                t.strip().isdecimal() and int(t) != n for t, n in zip(texts, classes, strict=True)
            ):
                caveats.append(
                    "The answers were read as the classes' labels, not as their numbers."
                )
            return [(number,) for number in classes], caveats
        if not any(text[0].isspace() for text in texts):
            spaced = [
                " " * self._lacks_space(p, t) + t for p, t in zip(prompts, texts, strict=True)
            ]
            caveats += ["A space was put before each answer."] * (spaced != texts)
            texts = spaced
        return [
            tuple(self.prompts.answer(prompt, text, f"the answer of {context.id}"))
            for context, prompt, text in zip(contexts, prompts, texts, strict=True)
        ], caveats

    def spell(self, output: int) -> str:
        """A token's text, or a class's label."""
        return self._classes[output] if has_classes(self.anatomy) else self.prompts.spell(output)

    @property
    def _classes(self) -> dict[int, str]:
        return dict(self.anatomy.model.config.id2label)

    def _output(self, given: Any, name: str, after: str) -> int:
        if has_classes(self.anatomy):
            return answer_class(self.anatomy, given, name)
        return self.prompts.token(given, name, after)

    def _lacks_space(self, prompt: Prompt, answer: str) -> bool:
        """A spreadsheet hides a leading space, so people leave it out."""
        before = prompt.text or decode_each(self.prompts.tokenizer, prompt.token_ids[-1:])[0]
        return not before[-1:].isspace() and answer[0].isalnum() and answer[0] < _FIRST_UNSPACED


def independent_groups(
    contexts: Sequence[WordInContext], seen: Sequence[Hashable], *, near: bool = True
) -> Indices:
    """Each context's group, numbered from 0: the user's, joined wherever contexts repeat.

    Contexts repeat if `seen`, which is what the model has read at the word, is equal. With `near`,
    so do near-duplicates among the contexts that have no group.
    """
    first: dict[Hashable, int] = {}
    links = [
        (index, first.setdefault(key, index))
        for index, (context, own) in enumerate(zip(contexts, seen, strict=True))
        for key in (("seen", own), ("group", context.group))
        if key[1] is not None
    ]
    if near and (free := [n for n, context in enumerate(contexts) if context.group is None]):
        links += [(free[a], free[b]) for a, b in _near_duplicates([contexts[n] for n in free])]
    return _components(np.array(links, dtype=np.int64).reshape(-1, 2), len(contexts))


def _near_duplicates(contexts: Sequence[WordInContext]) -> Iterator[tuple[int, int]]:
    """Links between texts that are alike up to the word, after it, or as a whole.

    Alike texts with several labels share a template, and so do all the texts of one label. Neither
    kind is a set of copies.
    """
    labels = np.array([str(context.sense) for context in contexts])
    sizes, ends = Counter(labels), [(c.text, c.span()[1]) for c in contexts]
    passages = [text for text, _ in ends], [t[:at] for t, at in ends], [t[at:] for t, at in ends]
    for texts in passages if contexts[0].marked else passages[:1]:
        cluster = _alike(texts)
        for number in np.flatnonzero(np.bincount(cluster) > 1):
            first, *others = members = np.flatnonzero(cluster == number).tolist()
            if len(set(labels[members])) == 1 and len(members) < sizes[labels[first]]:
                yield from ((first, other) for other in others)


def _alike(texts: Sequence[str]) -> Indices:
    """Clusters of near-duplicates. What half of the texts share counts for nothing."""
    reader = HashingVectorizer(token_pattern=_WORD, ngram_range=(2, 2), binary=True, norm=None)
    holds = csr_array(reader.transform(texts))
    held, column, counts = np.unique(holds.indices, return_inverse=True, return_counts=True)
    holds = csr_array((holds.data, column, holds.indptr), shape=(len(texts), len(held)))
    holds = holds[:, counts < len(texts) / 2]
    sizes, links = holds.sum(1), []
    for start in range(0, len(texts), _ROWS_AT_ONCE):
        shared = (holds[start : start + _ROWS_AT_ONCE] @ holds.T).tocoo()
        ends = np.stack([shared.row + start, shared.col], axis=1)
        least = np.maximum(_FEWEST_SHARED, _LEAST_SHARE * (sizes[ends].sum(1) - shared.data))
        links.append(ends[shared.data >= least])
    return _components(np.concatenate(links), len(texts))


def _components(links: Indices, count: int) -> Indices:
    graph = coo_array((np.ones(len(links)), tuple(links.T)), shape=(count, count))
    numbers: Indices = connected_components(graph, directed=False)[1].astype(np.int64)
    return numbers
