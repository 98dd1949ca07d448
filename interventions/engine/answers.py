"""A user's answers as token ids, and the continuations that a prompt needs to score them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lenstap.core.errors import InputError
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.text.speller import Prompt, Speller

Answer = tuple[int, ...]
#: The right answers and the wrong ones.
Sides = tuple[list[Answer], list[Answer]]


def read_answers(
    anatomy: Anatomy, speller: Speller, given: Any, prompts: Sequence[Prompt], *, paired: bool
) -> list[Sides]:
    """For each prompt, a (right, wrong) pair or, if not `paired`, the right side alone.

    A side is a text, a token id, or a list of answers, each a text, an id or a list of ids.
    """
    listed, shape = _plain(given), "a (right, wrong) pair" if paired else "an answer"
    if not paired and _is_one(listed):
        listed = [listed] * len(prompts)
    if not isinstance(listed, list):
        raise InputError(f"answers must be {shape} for each prompt; got {given!r}")
    if paired and len(listed) == 2 and all(map(_is_one, listed)):
        listed = [listed] * len(prompts)
    if len(listed) != len(prompts):
        raise InputError(f"got {len(listed)} answers for {len(prompts)} prompts")
    sides = []
    for number, (prompt, item) in enumerate(zip(prompts, listed, strict=True), 1):
        if paired and not (isinstance(item, list) and len(item) == 2):
            raise InputError(f"answer {number} must be {shape}; got {item!r}")
        read = partial(read_side, anatomy, speller, prompt, name=f"an answer of prompt {number}")
        sides.append((read(item[0]), read(item[1])) if paired else (read(item), []))
    return sides


def read_side(
    anatomy: Anatomy, speller: Speller, prompt: Prompt, side: Any, *, name: str
) -> list[Answer]:
    members = side if isinstance(side, list) else [side]
    if not members:
        raise InputError(f"{name} is an empty set")
    if has_classes(anatomy):
        answers: list[Answer] = [(_class(anatomy, one, name),) for one in members]
    elif anatomy.predicts == "mask":
        answers = [(speller.token(one, name, after=prompt),) for one in members]
    else:
        answers = [tuple(speller.answer(prompt, one, name)) for one in members]
    return list(dict.fromkeys(answers))


def has_classes(anatomy: Anatomy) -> bool:
    return anatomy.predicts in ("classes", "tags")


def _class(anatomy: Anatomy, given: Any, name: str) -> int:
    labels: dict[int, str] = anatomy.model.config.id2label
    for number, label in labels.items():
        if given in (number, label):
            return number
    raise InputError(f"{name} must be one of the classes {labels}; got {given!r}")


def _is_one(answer: Any) -> bool:
    return isinstance(answer, str | int)


def _plain(given: Any) -> Any:
    if hasattr(given, "tolist"):
        given = given.tolist()
    if isinstance(given, set | frozenset):
        given = sorted(given, key=repr)
    return [_plain(item) for item in given] if isinstance(given, list | tuple | range) else given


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
