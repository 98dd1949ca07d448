"""A user's answers as token ids, and the continuations that a prompt needs to score them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any
from unicodedata import east_asian_width

import torch
from torch import Tensor

from lenstap.core.errors import InputError, warn
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.text.prompts import Prompt, Prompts

Answer = tuple[int, ...]
#: The right answers and the wrong ones.
Sides = tuple[list[Answer], list[Answer]]


def read_answers(
    anatomy: Anatomy, reader: Prompts, given: Any, prompts: Sequence[Prompt], *, paired: bool
) -> list[Sides]:
    """For each prompt, a (right, wrong) pair or, if not `paired`, the right side alone.

    A list of one serves every prompt.
    """
    listed, shape = _plain(given), "a (right, wrong) pair" if paired else "an answer"
    if not isinstance(listed, list) and (paired or not _is_one(listed)):
        raise InputError(f"answers must be {shape} for each prompt; got {given!r}")
    if _is_one(listed) or (paired and len(listed) == 2 and all(map(_is_one, listed))):
        listed = [listed]
    if len(listed) == 1:
        listed = listed * len(prompts)
    if len(listed) != len(prompts):
        raise InputError(f"got {len(listed)} answers for {len(prompts)} prompts")
    sides = []
    for number, (prompt, item) in enumerate(zip(prompts, listed, strict=True), 1):
        if paired and not (isinstance(item, list) and len(item) == 2):
            raise InputError(f"answer {number} must be {shape}; got {item!r}")
        read = partial(read_side, anatomy, reader, prompt, name=f"an answer of prompt {number}")
        sides.append((read(item[0]), read(item[1])) if paired else (read(item), []))
    for number, (prompt, item) in enumerate(zip(prompts, listed, strict=True), 1):
        if anatomy.predicts == "next" and _lacks_space(prompt.text, item):
            warn(
                f"pair {number}: an answer has no leading space, so it continues the prompt's "
                "last word"
            )
            break
    return sides


def read_side(
    anatomy: Anatomy, reader: Prompts, prompt: Prompt, side: Any, *, name: str
) -> list[Answer]:
    """The tokens, or the class, of each answer on one side.

    A side is a text, a token id, or a list of answers, each a text, an id or a list of ids.
    """
    members = side if isinstance(side, list) else [side]
    if not members:
        raise InputError(f"{name} is an empty set")
    if has_classes(anatomy):
        answers: list[Answer] = [(answer_class(anatomy, one, name),) for one in members]
    elif anatomy.predicts == "mask":
        answers = [(reader.token(one, name, after=prompt),) for one in members]
    else:
        answers = [tuple(reader.answer(prompt, one, name)) for one in members]
    return list(dict.fromkeys(answers))


def has_classes(anatomy: Anatomy) -> bool:
    return anatomy.predicts in ("classes", "tags")


def has_sigmoid(anatomy: Anatomy) -> bool:
    """Whether each class has a probability of its own, as in transformers' pipelines."""
    if not has_classes(anatomy):
        return False
    config = anatomy.model.config
    return bool(config.num_labels == 1 or config.problem_type == "multi_label_classification")


def answer_class(anatomy: Anatomy, given: Any, name: str) -> int:
    """A whole number is a class's number. A text is its label or, failing that, its number."""
    labels: dict[int, str] = anatomy.model.config.id2label
    numbers = {str(number): number for number in labels}
    named = {str(label): number for number, label in reversed(labels.items())}
    if isinstance(given, str) and given in numbers | named:
        return (numbers | named)[given]
    if not (isinstance(given, Real) and given in labels):
        raise InputError(f"{name} must be one of the classes {labels}; got {given!r}")
    number = int(float(given))
    if named.get(str(number), number) != number:
        warn(
            f"the answer {number} is class number {number}, whose label is {labels[number]!r}; "
            f'for the class labelled "{number}", give it as text'
        )
    return number


def _lacks_space(before: str | None, answer: Any) -> bool:
    """Whether a text answer is glued to a word. Digits after digits are one number."""
    if isinstance(answer, list):
        return any(_lacks_space(before, one) for one in answer)
    if not (before and isinstance(answer, str) and " " in before):  # Some scripts have no spaces.
        return False
    seam = before[-1] + answer[:1]
    is_wide = any(east_asian_width(character) == "W" for character in seam)
    return seam.isalnum() and not seam.isdigit() and not is_wide


def _is_one(answer: Any) -> bool:
    return isinstance(answer, str | int)


def _plain(given: Any) -> Any:
    given = given.to_numpy() if hasattr(given, "to_numpy") else given
    if hasattr(given, "tolist"):
        given = given.tolist()
    if isinstance(given, set | frozenset):
        given = sorted(given, key=repr)
    is_list = isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping)
    return [_plain(item) for item in given] if is_list else given


@dataclass(frozen=True)
class Continuation:
    """Tokens that follow a prompt, and the answers that one run of the two can score."""

    tokens: Answer
    #: Each answer with its weight in the metric.
    answers: list[tuple[Answer, float]]


def continuations(sides: Sides, *, mean: bool) -> list[Continuation]:
    """The fewest that hold every answer but for its last token. With single tokens, one empty."""
    weighted = [
        (answer, sign / (len(side) if mean else 1))
        for side, sign in zip(sides, (1, -1), strict=True)
        for answer in side
    ]
    found: list[Continuation] = []
    for answer, weight in sorted(weighted, key=lambda item: -len(item[0])):
        stem = answer[:-1]
        home = next((one for one in found if one.tokens[: len(stem)] == stem), None)
        if home is None:
            found.append(home := Continuation(stem, []))
        home.answers.append((answer, weight))
    return found


def answer_table(runs: Sequence[Continuation], tail: int) -> tuple[Tensor, Tensor]:
    """Token ids [run, tail, answer] under the tokens that predict them, or -1; and the weights."""
    most = max(len(run.answers) for run in runs)
    token_ids = [[[-1] * most for _ in range(tail)] for _ in runs]
    weights = [[0.0] * most for _ in runs]
    for number, run in enumerate(runs):
        for column, (answer, weight) in enumerate(run.answers):
            weights[number][column] = weight
            for slot, token_id in enumerate(answer, tail - 1 - len(run.tokens)):
                token_ids[number][slot][column] = token_id
    return torch.tensor(token_ids), torch.tensor(weights)
