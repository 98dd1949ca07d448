"""What steering does to generated text, and what it costs, over states and strengths."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Unpack

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from transformer_lens.utilities.statistics import derive_generator

from lenstap.core.errors import InputError, first_line, require_count, warn
from lenstap.core.result import Result
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.indices import IndicesLike, Positions
from lenstap.instrument.model.provenance import make_manifest
from lenstap.instrument.model.running import any_shape, entry_point, evaluating, final_state
from lenstap.instrument.text.batching import collate
from lenstap.instrument.text.encoding import spell
from lenstap.instrument.text.prompts import Prompts
from lenstap.instrument.watch.watch import resolve_states
from lenstap.interventions.causal.direction import Direction, checked_strength
from lenstap.interventions.engine.execution import Execution, ExecutionOptions, execution_options
from lenstap.interventions.engine.shortcuts import standing_in
from lenstap.studies.steering import choice
from lenstap.studies.steering.directions import batches_to_read
from lenstap.studies.steering.generation import Push, Row, SteeredGenerator, cheaper_forwards
from lenstap.studies.steering.read_back import read_back

STRENGTHS = (0.25, 0.5, 1.0, 2.0)
_DEFAULT_STATES = 5

#: A state, a strength, and the direction: "given", "random" or "none".
Setting = tuple[int, float, str]
#: New tokens, and what `read_back` gives for them.
Written = tuple[tuple[int, ...], Tensor]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SteeringResult(Result):
    kind = "steering"
    #: Each state and strength, over all prompts.
    curve: pd.DataFrame
    #: The settings that half of the prompts chose, with their figures and verdict on the others.
    choice: pd.DataFrame
    #: Every text, with its setting and score.
    generations: pd.DataFrame
    #: Every generated token, with its loss and its projection on that state's direction.
    tokens: pd.DataFrame

    @property
    def chosen(self) -> tuple[int, float] | None:
        """The state and strength that work without damage, if any do."""
        works = self.choice[self.choice.verdict == choice.WORKS]
        return (int(works.state.iloc[0]), float(works.strength.iloc[0])) if len(works) else None


@execution_options("memory_mb", "checkpoint", "progress", "split_ranks")
@entry_point
def steering_sweep(
    model: Any,
    directions: Any,
    prompts: Any,
    *,
    score: Callable[[str], float],
    toward: str | None = None,
    states: Iterable[int] | None = None,
    strengths: Iterable[float] = STRENGTHS,
    positions: IndicesLike = "generated",
    max_new_tokens: int = 32,
    temperature: float = 0.0,
    max_loss_rise: float = 1.0,
    tokenizer: Any = None,
    bos: bool | None = None,
    seed: int = 0,
    **options: Unpack[ExecutionOptions],
) -> SteeringResult:
    """Generate under each state and strength, and under a random direction of the same length.

        result = lt.steering_sweep(model, directions, prompts, toward="French", score=is_french)
        result.chosen, result.curve

    Args:
        directions: What `lt.directions` gave, one `Direction` or several, a dict from states to
            vectors, or one vector for all of `states`.
        prompts: Texts, chats or a tokenizer's output. A verdict needs twelve different ones.
        score: From one generated text to a number, which is higher for the wanted behaviour.
        states: By default up to five, evenly spread over those that have a direction.
        strengths: As in `lt.steer`. Strength 0 is always run.
        positions: The tokens to push, as in `lt.steer`. None pushes all.
        temperature: 0 is greedy. Above it, a prompt has the same random draws in every setting.
        max_loss_rise: Text is damaged if the unsteered model's loss on it is higher than on its
            own text by more than this, in nats a token.
    """
    how, anatomy = Execution(**options), Anatomy.of(model)
    if not callable(score):
        raise InputError(f"score must be a function from a text to a number; got {score!r}")
    require_count("max_new_tokens", max_new_tokens)
    require_count("seed", seed, least=0)
    for name, value in (("temperature", temperature), ("max_loss_rise", max_loss_rise)):
        if not (isinstance(value, Real) and 0 <= value < math.inf):
            raise InputError(f"{name} must be a finite number, at least 0; got {value!r}")
    reader = Prompts(model, anatomy, tokenizer, bos)
    read = reader.read_all(prompts, "the")
    shown = [prompt.text or reader.tokenizer.decode(prompt.token_ids) for prompt in read]
    by_state = _by_state(anatomy, directions, states)
    settings, pushes = _grid(by_state, toward, strengths, seed)
    where = Positions.of(slice(None) if positions is None else positions)
    generator = SteeredGenerator(
        anatomy, read, pushes, where, tokenizer, max_new_tokens, temperature, seed
    )
    about: dict[str, Any] = {"toward": None if toward is None else str(toward), "seed": int(seed)}
    about |= {"positions": where.as_json()}
    about |= {"max_new_tokens": int(max_new_tokens), "temperature": float(temperature)}
    inputs = [
        [prompt.digest for prompt in read],
        [[n, one.step(toward).tolist(), one.centre.tolist()] for n, one in by_state.items()],
        list(settings),
    ]
    with evaluating(anatomy), any_shape(anatomy), standing_in(cheaper_forwards(anatomy)):
        written = _write(generator, by_state, toward, how, [inputs, about])

    unit = pd.factorize(np.array([hash(prompt) for prompt in read]))[0]
    held_out = np.random.default_rng(seed).permutation(unit.max() + 1)[unit] % 2 == 1
    generations, tokens = _tables(settings, written, shown, reader.tokenizer)
    scores, caveats = _scores(score, generations.text)
    generations = generations.assign(score=scores, held_out=held_out[generations.prompt_id])
    means = choice.by_prompt(generations, generations.prompt_id.map(unit.item))
    caveats.append(
        "Loss is the unsteered model's, so any real change of behaviour raises it somewhat. Read "
        "the texts. One random direction was drawn for each state."
    )
    about |= {"max_loss_rise": max_loss_rise, "bos": reader.added_bos, "prompts": len(read)}
    return SteeringResult(
        curve=choice.curve(means, max_loss_rise, seed).filter(regex="^(?!unsteered_)"),
        choice=choice.choice(means, max_loss_rise, seed),
        generations=generations,
        tokens=tokens,
        caveats=tuple(caveats),
        manifest=make_manifest(anatomy, inputs, **about),
    )


def _by_state(anatomy: Anatomy, given: Any, states: Iterable[int] | None) -> dict[int, Direction]:
    numbers = None if states is None else resolve_states(states, anatomy.n_states)
    given = getattr(given, "directions", [given] if isinstance(given, Direction) else given)
    if isinstance(given, Mapping):
        listed = [Direction.of(one, state) for state, one in given.items()]
    elif isinstance(given, Sequence) and all(isinstance(one, Direction) for one in given):
        listed = list(given)
    else:
        listed = [Direction.of(given, state) for state in numbers or [None]]
    found = {direction.state: direction for direction in listed}
    if not found or len(found) < len(listed):
        raise InputError("directions must hold at least one direction, and one at most for a state")
    if numbers is None:
        usable = sorted(n for n in found if len(found[n].basis)) or sorted(found)
        if len(usable) > _DEFAULT_STATES:  # Then the embedding and the last states are left out.
            inner = usable[:-1] if len(usable) > _DEFAULT_STATES + 2 else usable
            places = np.linspace(0, len(inner) - 1, _DEFAULT_STATES + 2)[1:-1]
            usable = [inner[round(place)] for place in places]
        numbers = tuple(usable)
    for number in numbers:
        if number not in found:
            raise InputError(f"state {number} has no direction; only {sorted(found)} have")
        found[number].require_fit(anatomy)
    return {number: found[number] for number in numbers}


def _grid(
    directions: Mapping[int, Direction], toward: str | None, strengths: Any, seed: int
) -> tuple[dict[Setting, int], list[Push]]:
    """Each setting's place among the pushes. All states share the first, which adds nothing."""
    listed = strengths.tolist() if hasattr(strengths, "tolist") else strengths
    listed = listed if isinstance(listed, Iterable) else [listed]
    if not (sizes := sorted(set(map(checked_strength, listed)) - {0})):
        raise InputError(f"strengths must hold a number other than 0; got {strengths!r}")
    settings: dict[Setting, int] = {}
    pushes = [(state, 0 * one.centre) for state, one in directions.items()][:1]
    for state, direction in directions.items():
        step = direction.step(toward)
        noise = torch.randn(len(step), generator=derive_generator(seed, "random", state))
        settings[state, 0.0, "none"] = 0
        for size in sizes:
            for name, vector in (("given", step), ("random", noise * step.norm() / noise.norm())):
                settings[state, size, name] = len(pushes)
                pushes.append((state, size * vector))
    return settings, pushes


def _write(
    generator: SteeredGenerator,
    directions: Mapping[int, Direction],
    toward: str | None,
    how: Execution,
    about: object,
) -> dict[Row, Written]:
    """Generate every row, and then read each different text once. Both are journalled."""
    anatomy, prompts = generator.anatomy, generator.prompts
    journal = how.journal(anatomy, lambda: final_state(anatomy, **collate(anatomy, prompts[:1])))
    budget = how.device_bytes(anatomy.device)
    about = [about, anatomy.model.generation_config.to_json_string()]
    batches = generator.batches(budget)
    outputs = journal.map(generator.generate, batches, experiment=about, label="Generating")
    new = {
        row: tuple(tokens)
        for batch, output in zip(batches, outputs, strict=True)
        for row, tokens in zip(batch, output, strict=True)
    }
    texts = sorted({(number, tokens) for (number, _), tokens in new.items()})
    lengths = [len(prompts[number]) + len(tokens) for number, tokens in texts]
    batches_read = batches_to_read(anatomy, lengths, len(directions) + 2, budget // 2)
    units = [[texts[index] for index in batch] for batch in batches_read]

    def read(unit: list[tuple[int, tuple[int, ...]]]) -> Tensor:
        whole = [(prompts[number], tokens) for number, tokens in unit]
        return read_back(anatomy, whole, directions, toward, budget // 2)

    parts = journal.map(read, units, experiment=about, label="Reading")
    values = {
        text: own
        for unit, part in zip(units, parts, strict=True)
        for text, own in zip(unit, part.split([len(tokens) for _, tokens in unit]), strict=True)
    }
    return {row: (tokens, values[row[0], tokens]) for row, tokens in new.items()}


def _tables(
    settings: Mapping[Setting, int],
    written: Mapping[Row, Written],
    prompts: Sequence[str],
    tokenizer: Any,
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The generations, still without scores, and their tokens."""
    states = sorted({state for state, *_ in settings})
    rows, ids, values = list[dict[str, Any]](), list[int](), list[Tensor]()
    for (state, strength, direction), push in settings.items():
        for number, prompt in enumerate(prompts):
            new, own = written[number, push]
            rows.append(
                {"generation": len(rows), "state": state, "strength": strength}
                | {"direction": direction, "prompt_id": number, "prompt": prompt}
                | {"text": tokenizer.decode(new, skip_special_tokens=True), "n_tokens": len(new)}
                | {"loss": float(own[:, 0].mean()), "distinct": len(set(new)) / len(new)}
            )
            ids.extend(new)
            values.append(own[:, [0, 1 + states.index(state)]])
    generations, (loss, projection) = pd.DataFrame(rows), torch.cat(values).T.numpy()
    tokens = pd.DataFrame({"generation": generations.generation.repeat(generations.n_tokens)})
    tokens = tokens.reset_index(drop=True)
    return generations, tokens.assign(
        step=tokens.groupby("generation").cumcount(),
        token_id=ids,
        token=spell(tokenizer, ids),
        loss=loss,
        projection=projection,
    )


def _scores(score: Callable[[str], float], texts: pd.Series) -> tuple[pd.Series, list[str]]:
    """NaN where the user's function fails, so that it costs no text."""
    known, problems = {}, []
    for text in dict.fromkeys(texts):
        try:
            if not math.isfinite(value := float(score(text))):
                raise ValueError(f"it gave {value}")
            known[text] = value
        except Exception as error:
            problems.append(f"{text!r:.60} ({type(error).__name__}: {first_line(error)})")
    scores = texts.map(known).astype(float)
    if not problems:
        return scores, []
    caveat = (
        f"The score failed on {scores.isna().sum()} of {len(texts)} texts, first on {problems[0]}. "
        "They are in the generations without a score, and are left out of the mean scores."
    )
    warn(caveat)
    return scores, [caveat]
