"""Checks on what lenstap reads from a model."""

import math

import torch

from lenstap.studies.check.trial import SLOTS, Outcome, Seen, Trial, difference

_PADS = 3
# A causal effect of interest is about a tenth of a logit.
_COARSE_STEP = 0.01


def states(trial: Trial) -> Outcome:
    anatomy, plain, last = trial.anatomy, trial.plain, trial.anatomy.n_layers
    if not all(hidden.isfinite().all() for hidden in plain.states.values()):
        return Outcome("failed", "Some states are infinite or NaN. Try float32.")
    unwatched = trial.logits(trial.tokens)
    if difference(plain.output.logits, unwatched) > trial.tolerance:
        return Outcome("failed", "Two forwards of the same tokens give different logits.")
    norm = anatomy.final_norm or torch.nn.Identity()
    leaving = trial.state(last).to(trial.state(last + 1))
    errors = [difference(norm(leaving), trial.state(last + 1))]
    # transformers leaves out state L or, for recurrent models, state 0.
    own = getattr(plain.output, "hidden_states", None) or ()
    numberings = ([*range(last), last + 1], range(1, last + 2), range(last + 2))
    matches = [
        max(difference(trial.state(state), h) for state, h in zip(numbers, own, strict=True))
        for numbers in numberings
        if len(numbers) == len(own)
    ]
    if not matches and errors[0] <= trial.tolerance:
        detail = f"All {last + 2} states arrive, but transformers has none to compare them with."
        return Outcome("limited", detail, errors[0])
    return trial.judge(
        max(*errors, min(matches, default=0.0)),
        f"All {last + 2} states arrive, and equal transformers' own.",
        "The states differ from transformers' hidden_states.",
    )


def padding(trial: Trial) -> Outcome:
    """lenstap pads on the right. A user's left padding must at least be left out."""
    tokens, kept = trial.tokens, SLOTS - _PADS
    mask = torch.ones_like(tokens)
    mask[0, kept:] = 0
    left = trial.watched(tokens, attention_mask=mask.flip(1))
    position = (
        left.batch.position if left.batch.keep is None else left.batch.position[left.batch.keep]
    )
    if position.tolist() != [*range(kept), *range(SLOTS)]:
        return Outcome(
            "failed", "The model drops its attention mask, so padding is counted as tokens."
        )
    padded = trial.watched(tokens, attention_mask=mask)
    alone = trial.watched(tokens[:1, :kept])
    # Without a mask, so that a model which reads to its right shows it.
    beside_others = trial.watched(torch.where(mask == 1, tokens, tokens.flip(0)))

    def error(one: Seen, other: Seen) -> float:
        return max(difference(one.states[s][:kept], other.states[s][:kept]) for s in one.states)

    leak, reshaped = error(beside_others, trial.plain), error(padded, alone)
    if leak <= trial.tolerance < reshaped and trial.anatomy.dtype.itemsize < 4:
        detail = f"Rounding moves a text's states by {reshaped:.1%} with the shape of its batch."
        return Outcome("limited", detail, reshaped)
    return trial.judge(
        max(leak, reshaped),
        "Padding is left out, and a text has the same states alone as in a batch.",
        "A token's states depend on what stands to its right or on the rest of the batch.",
    )


def precision(trial: Trial) -> Outcome:
    dtype, largest = trial.anatomy.dtype, float(trial.plain.output.logits.abs().max())

    def step(kind: torch.dtype) -> float:
        return math.ldexp(torch.finfo(kind).eps, math.frexp(largest)[1] - 1)

    name = str(dtype).removeprefix("torch.")
    detail = f"Logits reach {largest:.3g}, which {name} rounds to steps of {step(dtype):.2g}"
    if step(dtype) > _COARSE_STEP:
        return Outcome("limited", f"{detail}: small effects are lost. Use float32 for analysis.")
    if dtype.itemsize >= 4:
        detail += f" (bfloat16 would to {step(torch.bfloat16):.2g})"
    if max(hidden.abs().max().item() for hidden in trial.plain.states.values()) > 65504:
        return Outcome("limited", f"{detail}. The states are too large to store as float16.")
    return Outcome("passed", f"{detail}.")
