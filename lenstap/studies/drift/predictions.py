"""From trajectory to output: the next tokens after each word, and the logit lens."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from tqdm.auto import tqdm

from lenstap.core.errors import InputError
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.unembedding import Unembedding
from lenstap.instrument.model.weights import device_of
from lenstap.instrument.text.encoding import spell
from lenstap.probes.formulas import top_next_tokens
from lenstap.studies.drift.trajectories import Trajectories

TOP = 5
_ROWS_AT_ONCE = 128


def prediction_tables(
    anatomy: Anatomy, tokenizer: Any, paths: Trajectories, detailed: Sequence[int], progress: bool
) -> tuple[dict[str, pd.DataFrame], list[str]]:
    """The next-token and lens tables, or else a caveat that says why they are absent."""
    try:
        if anatomy.predicts not in ("next", None):
            raise InputError(f"{anatomy.name} does not predict the next token")
        head = Unembedding.of(anatomy)
    except InputError as error:
        return {}, [f"Next tokens and the logit lens are left out, since {error}."]
    tables = {"next_tokens": _next_tokens_table(head, tokenizer, paths)}
    if detailed:
        tables["lens"] = _lens_table(anatomy, head, tokenizer, paths, detailed, progress)
    return tables, []


def _next_tokens_table(head: Unembedding, tokenizer: Any, paths: Trajectories) -> pd.DataFrame:
    labels, n, top = paths.labels(), len(paths.targets), min(TOP, len(head.weight))
    # Filled in place: small results kept between the freed logits stop the heap from reusing them.
    probability, token_id = torch.empty(n, top), torch.empty(n, top, dtype=torch.long)
    for start in range(0, n, _ROWS_AT_ONCE):
        part = slice(start, start + _ROWS_AT_ONCE)
        probability[part], token_id[part] = top_next_tokens(head, paths.at_last[-1, part], top)
    return (
        labels.loc[labels.index.repeat(top)]
        .reset_index(drop=True)
        .assign(
            rank=np.tile(np.arange(1, top + 1), n),
            token=spell(tokenizer, token_id.flatten()),
            token_id=token_id.flatten().numpy(),
            probability=probability.flatten().double().numpy(),
        )
    )


def _lens_table(
    anatomy: Anatomy,
    head: Unembedding,
    tokenizer: Any,
    paths: Trajectories,
    indices: Sequence[int],
    progress: bool,
) -> pd.DataFrame:
    batches = torch.tensor(indices).split(_ROWS_AT_ONCE)
    parts = [
        logit_lens(anatomy, head, paths.at_last[:, batch])
        for batch in tqdm(batches, desc="Logit lens", unit="batch", disable=not progress)
    ]
    lens = Lens(*(torch.cat(column, 1) for column in zip(*parts, strict=True)))
    table = paths.by_state(paths.labels(indices), **lens._asdict())
    tokens = spell(tokenizer, lens.token_id.T.flatten())
    table.insert(table.columns.get_loc("token_id"), "token", tokens)
    return table


class Lens(NamedTuple):
    """What each state predicts. Each field is [states, n]."""

    token_id: Tensor
    probability: Tensor
    #: In nats, as is `kl`, the divergence KL(the model's output || this state's prediction).
    entropy: Tensor
    kl: Tensor
    #: Where the model's own top token stands in this state's prediction, from 1.
    output_rank: Tensor


def logit_lens(anatomy: Anatomy, head: Unembedding, states: Tensor) -> Lens:
    """Unembed [L + 2, n, d] states, each through the final norm unless it is the last."""
    output = head.logits(states[-1]).log_softmax(-1)
    answer, weights = output.argmax(-1, keepdim=True), output.exp()
    columns = torch.empty(len(Lens._fields), *states.shape[:2], dtype=torch.float64)
    for number, state in enumerate(states[:-1]):
        logits = head.logits(through_final_norm(anatomy, state))
        columns[:, number] = _read(logits.log_softmax(-1), output, weights, answer)
    columns[:, -1] = _read(output, output, weights, answer)
    token_id, probability, entropy, kl, output_rank = columns
    return Lens(token_id.long(), probability, entropy, kl, output_rank.long())


def through_final_norm(anatomy: Anatomy, state: Tensor) -> Tensor:
    """[n, d], as if it had left the last block."""
    if anatomy.final_norm is None:
        return state
    placed = state[None].to(device_of(anatomy.blocks[-1].module), anatomy.dtype)
    normalised: Tensor = anatomy.final_norm.forward(placed)[0]
    return normalised


def _read(log_p: Tensor, output: Tensor, weights: Tensor, answer: Tensor) -> Tensor:
    best, token_id = log_p.max(-1)
    entropy = -log_p.exp().mul_(log_p).sum(-1)
    kl = (output - log_p).mul_(weights).sum(-1).clamp(min=0)
    rank = 1 + (log_p > log_p.gather(1, answer)).count_nonzero(-1)
    return torch.stack(
        [column.cpu().double() for column in (token_id, best.exp(), entropy, kl, rank)]
    )
