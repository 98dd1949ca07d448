"""Causal tracing (Meng et al. 2022): hide a span under noise, and restore one state at a time."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, Unpack

import pandas as pd
import torch
from torch import Tensor, nn
from transformer_lens.utilities.statistics import derive_generator

from lenstap.core.devices import to_device
from lenstap.core.errors import InputError, require_choice, require_count
from lenstap.core.result import table_or_result
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.running import entry_point
from lenstap.instrument.model.sites import block_site
from lenstap.instrument.model.weights import shape_of
from lenstap.interventions.engine.edits import pick
from lenstap.interventions.engine.engine import Engine
from lenstap.interventions.engine.execution import Execution, ExecutionOptions, execution_options
from lenstap.interventions.engine.hooked import has_per_layer_inputs
from lenstap.interventions.engine.task import Task
from lenstap.interventions.sweeps.columns import Columns
from lenstap.interventions.sweeps.grid import Grid, Parts, some_of
from lenstap.interventions.sweeps.running import GridRunner
from lenstap.interventions.sweeps.sweep import SweepResult, conclude, engine_for

SITES = ("resid_post", "resid_pre", "resid_mid", "mlp_out", "attn_out")
_STILL_SEEN = (
    "This model gives every block the tokens again, beside the stream. The noise is only in the "
    "stream, so it hides the span less than in other models."
)


@table_or_result
@execution_options()
@entry_point
def causal_trace(
    model: nn.Module | Anatomy,
    clean: Any,
    *,
    span: str = "subject",
    answers: Any,
    site: str = "resid_post",
    window: int = 1,
    noise: float = 3.0,
    samples: int = 10,
    known_only: bool = False,
    layers: Iterable[int] | slice | None = None,
    positions: Any = None,
    span_tokens: str = "last",
    align: str | None = None,
    details: bool = False,
    tokenizer: Any = None,
    bos: bool | None = None,
    seed: int = 0,
    **options: Unpack[ExecutionOptions],
) -> pd.DataFrame | SweepResult:
    """Add noise to a span's embeddings, restore each cell, and read the answer's probability.

        facts = [{"start": "The", "subject": " Eiffel Tower", "relation": " is in"}]
        table = lt.causal_trace(model, facts, span="subject", answers=[" Paris"])

    The table is a sweep's, with the noised run as the corrupt one. Arguments that are not listed
    here are as in `lt.sweep`.

    Args:
        clean: Prompts with named spans: dicts of parts, chats, or prompts with a picture.
        span: The span to hide, such as "subject", "user" or "image".
        answers: One for each prompt, of any number of tokens.
        site: "resid_post", "resid_pre", "resid_mid", "mlp_out" or "attn_out".
        window: How many blocks, around the cell's own, are restored together.
        noise: In standard deviations of the embeddings of the span's tokens, over all prompts.
        samples: Draws of the noise for each prompt. Their probabilities are averaged.
        known_only: Leave out prompts whose answer does not begin with the model's top token.
        positions: By default each span has a cell, as has the last token of a chat or of a prompt
            with a picture. `slice(None)` gives one to each token.
    """
    require_choice("site", site, SITES)
    for name, count, least in (("window", window, 1), ("samples", samples, 1), ("seed", seed, 0)):
        require_count(name, count, least)
    if not 0 < noise < torch.inf:
        raise InputError(f"noise must be a positive number; got {noise!r}")
    how = Execution(**options)
    task = Task.of(model, clean, None, answers=answers, metric="prob", tokenizer=tokenizer, bos=bos)
    _require_span(task, span)
    if positions is None and not task.prompts[0][0].in_parts:
        # A chat's or a picture's spans leave out the token at which the answer is read.
        positions = [*{name for prompt, _ in task.prompts for name in prompt.spans}, -1]
    layers = some_of("layers", layers, task.anatomy.n_layers)

    def grid_of(task: Task) -> Grid:
        columns = Columns.of(
            task.prompts, apart=True, positions=positions, align=align, span_tokens=span_tokens
        )
        return Grid(task, site, layers, columns, Parts(), denoise=True, window=window)

    with engine_for(grid_of(task), how, samples=samples) as engine:
        scale = noise * _embedding_deviation(engine, task, span)
        known = _known(engine, task)
        kept = known if known_only else list(range(task.n_pairs))
        notes = _unknown_notes(task.n_pairs, len(known), left_out=known_only)
        notes += [_STILL_SEEN] if has_per_layer_inputs(task.anatomy) else []
        task = task.only(kept)
        draw = partial(_draw, task, span, kept, scale, seed)
        runner = GridRunner(engine, grid_of(task), noise=draw, samples=samples)
        settings = {"direction": "denoise", "method": "trace", "span": span, "window": window}
        settings |= {"noise": noise, "samples": samples, "seed": seed}
        spans = [prompt.spans[span] for prompt, _ in task.prompts]
        # Devices round the deviation differently, and must still share a journal.
        values = runner.measure([settings, spans, kept, f"{scale:.4g}"])
        settings |= {"noise_std": scale, "span_tokens": span_tokens}
        result = conclude(runner, values, settings, notes, details=details)
    if isinstance(result, SweepResult):
        result.patching_pairs["pair"] = result.patching_pairs.pair.map(kept.__getitem__)
    return result


def _require_span(task: Task, span: str) -> None:
    for number, (prompt, _) in enumerate(task.prompts, 1):
        if not prompt.spans.get(span):
            raise InputError(
                f"prompt {number} has no tokens in a span called {span!r}; give each prompt as "
                f'named spans, such as {{"start": "The", "{span}": " Louvre", "rest": " is in"}}'
            )


def _embedding_deviation(engine: Engine, task: Task, span: str) -> float:
    anatomy, embedded = task.anatomy, []
    for prompt, _ in task.prompts:
        hidden = torch.tensor(prompt.spans[span])
        if prompt.media:  # The embedding module knows only a picture's placeholders.
            first = block_site("resid_pre", 0)
            embedded.append(pick(engine.read([prompt], [first]).activations[first][0], hidden))
        else:
            token_ids = torch.tensor(prompt.token_ids)[None, hidden]
            embedded.append(anatomy.embedding(to_device(token_ids, anatomy.device))[0])
    return float(torch.cat(embedded).float().std())


def _known(engine: Engine, task: Task) -> list[int]:
    """The prompts after which the model's top token begins the answer."""
    assert task.answers is not None
    prompts, known = [prompt for prompt, _ in task.prompts], []
    for chunk in engine.chunks([len(prompt) for prompt in prompts], 0):
        logits = engine.forward([prompts[pair] for pair in chunk], []).logits()
        top = logits.view(len(chunk), task.tail, -1)[:, -1].argmax(-1).tolist()
        for pair, token_id in zip(chunk, top, strict=True):
            if any(answer[0] == token_id for answer in task.answers[pair][0]):
                known.append(pair)
    return sorted(known)


def _unknown_notes(total: int, known: int, *, left_out: bool) -> list[str]:
    if left_out and not known:
        raise InputError("no answer begins with the model's top token, so no prompt is known")
    if known == total:
        return []
    fate = "They are left out." if left_out else "A trace of a fact that it lacks says little."
    return [
        f"For {total - known} of {total} prompts, the model's top token is not the answer. {fate}"
    ]


def _draw(
    task: Task,
    span: str,
    numbers: list[int],
    scale: float,
    seed: int,
    items: Sequence[tuple[int, int]],
) -> Tensor:
    """The noise of some (run, sample) items. Each has its own generator, so batching is moot."""
    width = shape_of(next(task.anatomy.embedding.parameters()))[1]
    noise = torch.zeros(len(items), max(len(task.clean[run]) for run, _ in items), width)
    for row, (run, sample) in enumerate(items):
        hidden = task.prompts[task.pair[run]][0].spans[span]
        generator = derive_generator(seed, "noise", numbers[task.pair[run]], sample)
        drawn = torch.randn(len(hidden), width, generator=generator)
        noise[row, list(hidden)] = scale * drawn
    return to_device(noise, task.anatomy.device)
