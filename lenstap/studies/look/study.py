"""Every state of every token of one prompt, with its attention and direct attribution."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lenstap.core.errors import InputError, require_count
from lenstap.core.identity import identity_of
from lenstap.core.result import Result
from lenstap.instrument.hooks.patterns import NotFormedError
from lenstap.instrument.hooks.reading import read_sites
from lenstap.instrument.model import running
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.indices import Indices, IndicesLike, Positions
from lenstap.instrument.model.provenance import make_manifest
from lenstap.instrument.model.sites import EMBED, Site, find_sites, sites_of_kind
from lenstap.instrument.model.unembedding import Unembedding
from lenstap.instrument.text.batching import collate
from lenstap.instrument.text.encoding import spell
from lenstap.instrument.text.prompts import Prompt, Prompts
from lenstap.interventions.causal.direction import Direction
from lenstap.probes import formulas
from lenstap.studies.look import attribution
from lenstap.studies.look import lens as lenses
from lenstap.studies.steering.generation import SteeredGenerator

#: The attention table stays within so many rows, and has room for so many keys of each query.
MOST_WEIGHTS, FEWEST_KEYS = 320_000, 8
_ATTENTION = {"layer": int, "head": int, "position": int, "key": int, "weight": float}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LookResult(Result):
    kind = "look"
    #: position, token, state, identity, norm, top, top_prob, output_prob, logit_diff, projections
    tokens: pd.DataFrame
    #: The lens's five likeliest tokens: position, state, rank, token, prob
    predictions: pd.DataFrame
    #: component, logit, layer, head. The logits add up to the answers' logit difference.
    attribution: pd.DataFrame
    #: layer, head, position, key, weight. Weights of zero are left out.
    attention: pd.DataFrame
    #: The whole prompt: position, token, token_id, span
    text: pd.DataFrame

    def _repr_html_(self) -> str:
        from lenstap.report.notebook import show

        return show(self)._repr_html_()


@running.entry_point
def look(
    model: Any,
    prompt: Any,
    *,
    answers: Any = None,
    directions: Any = None,
    lens: Any = None,
    max_new_tokens: int = 0,
    positions: IndicesLike = None,
    read: int | None = None,
    tokenizer: Any = None,
    bos: bool | None = None,
) -> LookResult:
    """Follow each token of one prompt through the model. End a notebook's cell with the result.

        view = lt.look(model, "When Mary and John left, John waved to", answers=(" Mary", " John"))
        view.tokens, view.attribution

    Args:
        prompt: A text, a chat, token ids, or the output of a tokenizer or processor.
        answers: The (right, wrong) tokens or classes whose logit difference is attributed. One
            answer is set against its strongest rival. By default, the model's first two choices.
        directions: What `lt.directions` gave, a `Direction`, a vector for every state, or a dict
            from names to any of these.
        lens: A TransformerLens `JacobianLens`, or a matrix for each state, as a dict or in order.
            By default, the logit lens.
        max_new_tokens: First continue the prompt greedily by up to so many tokens.
        positions: Only these tokens: numbers, slices, or spans such as "user" and "generated".
        read: The position whose logits are attributed. By default the prompt's last, or first mask.
    """
    require_count("max_new_tokens", max_new_tokens, least=0)
    anatomy = Anatomy.of(model)
    reader = Prompts(model, anatomy, tokenizer, bos)
    given = _one_prompt(reader, prompt)
    matrices, by_column = lenses.matrices_of(lens, anatomy), _by_column(directions, anatomy)
    where = Positions.of(slice(None) if positions is None else positions)
    names, caveats = _speller(reader), list[str]()
    with running.evaluating(anatomy):
        whole = _continued(anatomy, given, max_new_tokens, tokenizer)
        if not (chosen := where.among(len(whole), whole.spans)):
            raise InputError(f"the prompt has no token at position {where}")
        slot = _read_position(anatomy, reader, given, len(whole), read)
        states, embedding, writes, attention = _run(anatomy, whole, chosen, slot, caveats)
        head = contrast = None
        try:
            head = Unembedding.of(anatomy)
        except InputError as error:
            if answers is not None or matrices is not None:
                raise
            caveats.append(f"The lens and the attribution are left out, since {error}.")
        shares, readings = pd.DataFrame(columns=attribution.COLUMNS), None
        if head is not None:
            asked = given if slot == len(given) - 1 or not anatomy.causal else whole.cut(slot + 1)
            logits = head.logits(states[-1, -1:])[0]
            contrast = attribution.LogitContrast.of(anatomy, reader, asked, answers, logits)
            shares = attribution.table(anatomy, head, contrast, states[:, -1], writes, caveats)
            readings = lenses.read(anatomy, head, states[:, :-1], matrices, contrast, caveats)

    text = _text(whole, names)
    tokens = _tokens(text.iloc[chosen], states[:, :-1], embedding, caveats)
    tokens, predictions = lenses.tables(tokens, readings, names)
    for column, by_state in by_column.items():
        along = torch.full((anatomy.n_states, len(chosen)), torch.nan)
        for state, direction in by_state.items():
            along[state] = direction.project(states[state, :-1])
        tokens[column] = along.T.flatten().double().numpy()
    about: dict[str, Any] = {"bos": reader.added_bos, "lens": "logit" if lens is None else "given"}
    about |= {"positions": where.as_json(), "read": slot, "max_new_tokens": int(max_new_tokens)}
    about |= contrast.described(anatomy, names) if contrast else {}
    steps = [[d.basis, d.centre] for own in by_column.values() for d in own.values()]
    inputs = [whole.digest, identity_of([list((matrices or {}).items()), steps])]
    return LookResult(
        tokens=tokens,
        predictions=predictions,
        attribution=shares,
        attention=attention,
        text=text,
        caveats=tuple(caveats),
        manifest=make_manifest(anatomy, inputs, **about),
    )


def _one_prompt(reader: Prompts, given: Any) -> Prompt:
    first, *others = reader.read_all(given, "the")
    if others:
        raise InputError(f"look takes one prompt, and got {1 + len(others)}; call it for each")
    return first


def _speller(reader: Prompts) -> lenses.Speller:
    """Token ids need no tokenizer, and without one they are shown as numbers."""
    try:
        return partial(spell, reader.tokenizer)
    except InputError:
        return lambda token_ids: [f"<{token_id}>" for token_id in token_ids]


def _continued(anatomy: Anatomy, prompt: Prompt, most: int, tokenizer: Any) -> Prompt:
    if not most:
        return prompt
    no_push, everywhere = [(0, torch.zeros(anatomy.d_model))], Positions.of(slice(None))
    writer = SteeredGenerator(anatomy, [prompt], no_push, everywhere, tokenizer, most, 0.0, 0)
    whole = prompt.extended(writer.generate([(0, 0)])[0])
    spans = {**whole.spans, "generated": tuple(range(len(prompt), len(whole)))}
    return Prompt(whole.token_ids, whole.per_token, whole.media, spans)


def _read_position(
    anatomy: Anatomy, reader: Prompts, prompt: Prompt, length: int, read: int | None
) -> int:
    if read is not None:
        slots = Indices.of(read, "read").all_among(length, "read")
        if len(slots) > 1:
            raise InputError(f"read must be one position; got {read!r}")
        return slots[0]
    if anatomy.predicts == "classes":
        return running.read_position(anatomy, prompt.token_ids)
    mask_id = reader.tokenizer.mask_token_id if anatomy.predicts == "mask" else None
    return prompt.token_ids.index(mask_id) if mask_id in prompt.token_ids else len(prompt) - 1


def _by_column(given: Any, anatomy: Anatomy) -> dict[str, dict[int, Direction]]:
    """For each column of projections, the direction at each state that has one."""
    if given is None:
        return {}
    if isinstance(given, Mapping) and given and all(isinstance(name, str) for name in given):
        return {
            f"{column}_{name}": own
            for name, one in given.items()
            for column, own in _by_column(one, anatomy).items()
        }
    given = getattr(given, "directions", [given] if isinstance(given, Direction) else given)
    if isinstance(given, Mapping):
        listed = [Direction.of(one, state) for state, one in given.items()]
    elif isinstance(given, Sequence) and all(isinstance(one, Direction) for one in given):
        listed = list(given)
    else:
        listed = [Direction.of(given, state) for state in range(anatomy.n_states)]
    several, columns = len({one.word for one in listed}) > 1, dict[str, dict[int, Direction]]()
    # Where the labels do not differ, as often at state 0, a direction is empty.
    for one in [one for one in listed if len(one.basis)] or listed:
        one.require_fit(anatomy)
        own = columns.setdefault(f"projection_{one.word}" if several else "projection", {})
        if own.setdefault(one.state, one) is not one:
            raise InputError(f"two directions are of state {one.state}; name them in a dict")
    return columns


def _run(
    anatomy: Anatomy, prompt: Prompt, chosen: list[int], slot: int, caveats: list[str]
) -> tuple[Tensor, Tensor, dict[Site, Tensor], pd.DataFrame]:
    """One forward: the states at `chosen` and then `slot`, the embedding at `chosen`, what heads
    and MLPs write at `slot`, and the attention table."""
    stream = find_sites(anatomy, [EMBED, *range(anatomy.n_states)])
    parts = [site for kind in attribution.KINDS for site in sites_of_kind(anatomy, kind)]
    patterns = sites_of_kind(anatomy, "pattern")
    heads = max(sum(site.heads for site in patterns), 1)
    queries = chosen[-max(MOST_WEIGHTS // (heads * min(FEWEST_KEYS, len(prompt))), 1) :]
    forward = partial(running.run_trunk, anatomy, **collate(anatomy, [prompt], len(prompt)))
    found: dict[str, Tensor] = {}

    def reading(sites: Iterable[Site], slots: list[int], inner: Callable[[], object]) -> None:
        at = torch.zeros(len(slots), dtype=torch.long), torch.tensor(slots)
        found.update(read_sites(anatomy, sites, inner, at, missing_ok=sites is not stream))

    run = partial(reading, stream, [*chosen, slot], partial(reading, parts, [slot], forward))
    why = f"lenstap finds no attention heads in {anatomy.name}"
    try:
        reading(patterns, queries, run)
    except NotFormedError as error:
        why = str(error)
        run()
    formed = {site.layer: found.pop(site.name) for site in patterns if site.name in found}
    if not formed:
        caveats.append(f"Attention is left out, since {why}.")
    elif len(queries) < len(chosen):
        caveats.append(
            f"Attention is kept for the last {len(queries)} of {len(chosen)} tokens; positions= "
            "chooses others."
        )
    embedding, *states = (found[site.name].cpu() for site in stream)
    writes = {site: found[site.name] for site in parts if site.name in found}
    if not (stacked := torch.stack([state.float() for state in states])).isfinite().all():
        state, at, _ = (~stacked.isfinite()).nonzero()[0].tolist()
        raise InputError(
            f"{anatomy.name} gives states that are not finite in {anatomy.dtype}, first at state "
            f"{state} of position {[*chosen, slot][at]}"
        )
    return stacked, embedding[:-1], writes, _attention(formed, queries, caveats)


def _attention(patterns: dict[int, Tensor], queries: list[int], caveats: list[str]) -> pd.DataFrame:
    """From [queries, heads, keys] for each block. Past the limit, each query's strongest keys."""
    weights = sum(int(pattern.count_nonzero()) for pattern in patterns.values())
    most, parts = None, [pd.DataFrame(columns=list(_ATTENTION)).astype(_ATTENTION)]
    if weights > MOST_WEIGHTS:
        most = max(MOST_WEIGHTS // sum(p.shape[:2].numel() for p in patterns.values()), 1)
        caveats.append(f"For each head and token, the {most} largest attention weights are kept.")
    for layer, pattern in patterns.items():
        pattern = pattern.transpose(0, 1).float().cpu()
        if most is not None:
            top = pattern.topk(min(most, pattern.shape[-1]))
            pattern = torch.zeros_like(pattern).scatter_(-1, top.indices, top.values)
        head, query, key = at = pattern.numpy().nonzero()
        columns = layer, head, np.array(queries)[query], key, pattern.numpy()[at].astype(float)
        parts.append(pd.DataFrame(dict(zip(_ATTENTION, columns, strict=True))))
    return pd.concat(parts, ignore_index=True)


def _text(prompt: Prompt, names: lenses.Speller) -> pd.DataFrame:
    # An image lies inside a turn, and so comes last.
    named = sorted(prompt.spans.items(), key=lambda item: item[0] == "image")
    span, slots = {slot: name for name, own in named for slot in own}, range(len(prompt))
    columns = {"position": slots, "token": names(prompt.token_ids), "token_id": prompt.token_ids}
    return pd.DataFrame(columns | {"span": [span.get(slot, "") for slot in slots]})


def _tokens(
    text: pd.DataFrame, states: Tensor, embedding: Tensor, caveats: list[str]
) -> pd.DataFrame:
    """A row for each token and state, from [states, tokens, d_model]."""
    identity = torch.full(states.shape[:2], torch.nan)
    if embedding.shape == states.shape[1:]:
        identity = formulas.identity(states, embedding)
        identity[:, (text.span == "image").tolist()] = torch.nan  # No row of the table is theirs.
    else:
        caveats.append("Identity is undefined, since embeddings and states differ in width.")
    rows = text.loc[text.index.repeat(len(states)), ["position", "token"]]
    return rows.reset_index(drop=True).assign(
        state=np.tile(np.arange(len(states)), len(text)),
        identity=identity.T.flatten().double().numpy(),
        norm=formulas.length(states).T.flatten().double().numpy(),
    )
