"""Checks on what lenstap reads from a model."""

import math

import torch

from lenstap.core.errors import InputError
from lenstap.core.units import dtype_name
from lenstap.instrument.model.rounding import relative_error
from lenstap.instrument.model.sites import block_site
from lenstap.instrument.model.unembedding import Unembedding
from lenstap.studies.check.trial import SLOTS, CheckOutcome, ModelTrial, WatchedForward

_PADS = 3
# A causal effect of interest is about a tenth of a logit.
_COARSE_STEP = 0.01


def states(trial: ModelTrial) -> CheckOutcome:
    anatomy, plain, last = trial.anatomy, trial.plain, trial.anatomy.n_layers
    if not all(hidden.isfinite().all() for hidden in plain.states.values()):
        return CheckOutcome("failed", "Some states are infinite or NaN. Try float32.")
    if relative_error(trial.outputs(), trial.expected) > trial.tolerance:
        return CheckOutcome("failed", "Two forwards of the same tokens give different logits.")
    norm = anatomy.final_norm or torch.nn.Identity()
    leaving = trial.state(last).to(trial.state(last + 1))
    errors = [relative_error(norm(leaving), trial.state(last + 1))]
    if anatomy.adapted:
        entering = [trial.sites[block_site("resid_pre", layer)] for layer in range(last)]
        return trial.judge(
            max(*errors, *(relative_error(h, trial.state(n)) for n, h in enumerate(entering))),
            f"All {last + 2} states arrive, and each block reads what the one before it gave.",
            "The stream changes between the blocks that were listed, or before the final norm.",
        )
    # transformers leaves out state L or, for recurrent models, state 0.
    own = getattr(plain.output, "hidden_states", None) or ()
    numberings = ([*range(last), last + 1], range(1, last + 2), range(last + 2))
    matches = [
        max(relative_error(trial.state(state), h) for state, h in zip(numbers, own, strict=True))
        for numbers in numberings
        if len(numbers) == len(own)
    ]
    if not matches and errors[0] <= trial.tolerance:
        detail = f"All {last + 2} states arrive, but transformers has none to compare them with."
        return CheckOutcome("limited", detail, errors[0])
    return trial.judge(
        max(*errors, min(matches, default=0.0)),
        f"All {last + 2} states arrive, and equal transformers' own.",
        "The states differ from transformers' hidden_states.",
    )


def padding(trial: ModelTrial) -> CheckOutcome:
    """lenstap pads on the right. A user's left padding must at least be left out."""
    tokens, kept = trial.tokens, SLOTS - _PADS
    mask = torch.ones_like(tokens)
    mask[0, kept:] = 0
    left = trial.watched(tokens, mask.flip(1)).batch
    position = left.position if left.keep is None else left.position[left.keep]
    if position.tolist() != [*range(kept), *range(SLOTS)]:
        detail = "The model drops its attention mask, so padding is counted as tokens."
        return CheckOutcome("failed", detail)
    padded, alone = trial.watched(tokens, mask), trial.watched(tokens[:1, :kept])
    others = torch.where(mask == 1, tokens, tokens.flip(0))
    # Without a mask, so that a causal model which reads to its right shows it.
    hidden, like = (None, trial.plain) if trial.anatomy.causal else (mask, padded)

    def error(one: WatchedForward, other: WatchedForward) -> float:
        return max(relative_error(one.states[s][:kept], other.states[s][:kept]) for s in one.states)

    leak, reshaped = error(trial.watched(others, hidden), like), error(padded, alone)
    if leak <= trial.tolerance < reshaped and (
        trial.anatomy.dtype.itemsize < 4 or trial.anatomy.depends_on_batch
    ):
        detail = f"Rounding moves a text's states by {reshaped:.1%} with the shape of its batch."
        return CheckOutcome("limited", detail, reshaped)
    return trial.judge(
        max(leak, reshaped),
        "Padding is left out, and a text has the same states alone as in a batch.",
        "A token's states depend on what stands to its right or on the rest of the batch.",
    )


def logits(trial: ModelTrial) -> CheckOutcome:
    try:
        Unembedding.of(trial.anatomy)
    except InputError as error:
        return CheckOutcome("limited", f"There is no lens, and no next tokens: {error}.")
    return CheckOutcome("passed", "The head turns the final state into the model's own logits.")


def precision(trial: ModelTrial) -> CheckOutcome:
    dtype, largest = trial.anatomy.dtype, float(trial.expected.abs().max())

    def step(kind: torch.dtype) -> float:
        return math.ldexp(torch.finfo(kind).eps, math.frexp(largest)[1] - 1)

    name = dtype_name(dtype)
    what = "Logits" if trial.anatomy.predicts else "Outputs"
    detail = f"{what} reach {largest:.3g}, which {name} rounds to steps of {step(dtype):.2g}"
    if step(dtype) > _COARSE_STEP:
        return CheckOutcome(
            "limited", f"{detail}: small effects are lost. Use float32 for analysis."
        )
    if dtype.itemsize >= 4:
        detail += f" (bfloat16 would to {step(torch.bfloat16):.2g})"
    if max(hidden.abs().max().item() for hidden in trial.plain.states.values()) > 65504:
        return CheckOutcome("limited", f"{detail}. The states are too large to store as float16.")
    return CheckOutcome("passed", f"{detail}.")
