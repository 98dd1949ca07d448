"""What each state of each token predicts, through the logit lens or a fitted one."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lenstap.core.errors import InputError, warn
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.unembedding import Unembedding
from lenstap.studies.drift.predictions import TOP, through_final_norm
from lenstap.studies.look.attribution import LogitContrast

Speller = Callable[[Sequence[int]], list[str]]
_LOGITS_AT_ONCE = 2**24


class Readings(NamedTuple):
    """Each is [states, tokens, ...], with -1 or NaN at a state for which the lens has no matrix."""

    token_id: Tensor
    prob: Tensor
    #: The probability of the token that the model itself ranks first there.
    output_prob: Tensor
    logit_diff: Tensor


def matrices_of(lens: Any, anatomy: Anatomy) -> dict[int, Tensor] | None:
    """For each state, the matrix J such that J @ state stands for the last block's output."""
    if lens is None:
        return None
    if anatomy.predicts not in ("next", "mask", None):
        raise InputError(f"{anatomy.name} predicts classes and no tokens, so it takes no lens")
    if hasattr(lens, "jacobians"):
        lens = _of_jacobian_lens(lens, anatomy)
    expected = "lens must be a JacobianLens, or a [d_model, d_model] matrix for each state"
    if isinstance(lens, str) or not isinstance(lens, Iterable):
        raise InputError(f"{expected}; got {type(lens).__name__}")
    matrices, states = {}, range(anatomy.n_states)
    for state, given in lens.items() if isinstance(lens, Mapping) else enumerate(lens):
        try:
            matrix = torch.as_tensor(given).detach().to("cpu", torch.float32)
        except (TypeError, ValueError, RuntimeError):
            raise InputError(f"{expected}; state {state} has a {type(given).__name__}") from None
        if matrix.shape != (anatomy.d_model,) * 2 or not matrix.isfinite().all():
            raise InputError(
                f"{expected}, finite and of width {anatomy.d_model}; state {state} has one of "
                f"shape {tuple(matrix.shape)}"
            )
        if state not in states:
            raise InputError(f"the lens has state {state!r}; {anatomy.name} has 0 to {states[-1]}")
        matrices[int(state)] = matrix
    return matrices


def _of_jacobian_lens(lens: Any, anatomy: Anatomy) -> dict[int, Tensor]:
    """TransformerLens counts blocks, and block l's output is state l + 1."""
    last = anatomy.n_layers - 1
    if max(lens.jacobians) >= last or int(lens.metadata.get("target_layer", last)) != last:
        raise InputError(f"this lens does not lead to block {last}, the last of {anatomy.name}")
    fitted = lens.metadata.get("model_name") or anatomy.name
    if fitted.rstrip("/").split("/")[-1] != anatomy.name.rstrip("/").split("/")[-1]:
        warn(f"the lens was fitted on {fitted}, and this model is {anatomy.name}")
    return {layer + 1: matrix for layer, matrix in lens.jacobians.items()}


def read(
    anatomy: Anatomy,
    head: Unembedding,
    states: Tensor,
    matrices: dict[int, Tensor] | None,
    contrast: LogitContrast,
    caveats: list[str],
) -> Readings | None:
    """From [L + 2, tokens, d_model]. The last two states need no matrix."""
    if anatomy.predicts not in ("next", "mask"):
        caveats.append(f"The lens is left out, since {anatomy.name} predicts classes.")
        return None
    grid, top, last = states.shape[:2], min(TOP, len(head.weight)), anatomy.n_states - 1
    found = Readings(
        torch.full((*grid, top), -1),
        *(torch.full(shape, torch.nan) for shape in ((*grid, top), grid, grid)),
    )
    finals = {}
    for number, state in enumerate(states):
        if matrices is not None and number in matrices:
            state = state @ matrices[number].T
        elif matrices is not None and number < last - 1:
            continue
        finals[number] = state if number == last else through_final_norm(anatomy, state).cpu()
    if missing := sorted(set(range(last)) - set(finals)):
        caveats.append(f"The lens has no matrix for state {', '.join(map(str, missing))}.")
    # Unless something edits it, the last block's output reads as the final state does.
    if repeats := torch.equal(finals[last - 1].float(), finals[last]):
        del finals[last - 1]
    numbers, stacked = list(finals), torch.stack([final.float() for final in finals.values()])
    at_once = max(_LOGITS_AT_ONCE // (len(numbers) * len(head.weight)), 1)
    for start in range(0, grid[1], at_once):
        logits = head.logits(stacked[:, start : start + at_once])
        best, difference = logits.topk(top), contrast.difference(logits)
        output = logits.gather(-1, best.indices[-1:, :, :1].expand(len(numbers), -1, 1))
        most = best.values[..., :1]
        total = logits.sub_(most).exp_().sum(-1, keepdim=True)
        probs = ((part - most).exp() / total for part in (best.values, output))
        values = best.indices, next(probs), next(probs)[..., 0], difference
        for column, value in zip(found, values, strict=True):
            column[numbers, start : start + at_once] = value.cpu()
    for column in found if repeats else ():
        column[last - 1] = column[last]
    return found


def tables(
    tokens: pd.DataFrame, readings: Readings | None, names: Speller
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The tokens' table with the lens's columns, and the table of predictions."""
    if readings is None:
        nothing = pd.DataFrame(columns=["position", "state", "rank", "token", "prob"])
        return tokens.assign(top=None, top_prob=np.nan), nothing
    token_id, prob, output_prob, logit_diff = (
        column.transpose(0, 1).flatten(0, 1).numpy() for column in readings
    )
    row, rank = at = (token_id >= 0).nonzero()
    predictions = tokens.loc[row, ["position", "state"]].assign(
        rank=rank + 1, token=names(token_id[at].tolist()), prob=prob[at].astype(float)
    )
    tokens = tokens.assign(
        top=predictions.token[rank == 0],
        top_prob=prob[:, 0].astype(float),
        output_prob=output_prob.astype(float),
        logit_diff=logit_diff.astype(float),
    )
    return tokens, predictions.reset_index(drop=True)
