"""Checks on what lenstap changes in a model."""

from typing import Any

import torch
from torch import Tensor

from lenstap.core.errors import InputError
from lenstap.instrument.hooks.taps import Taps
from lenstap.instrument.model.sites import block_site, find_site
from lenstap.interventions.patch import patch
from lenstap.interventions.sweeps.sweep import sweep
from lenstap.studies.check.trial import SLOTS, Outcome, Trial, difference, logit_difference

_PARTS = ("attn_out", "mlp_out", "head")


def self_patch(trial: Trial) -> Outcome:
    errors = [
        logit_difference(_patched(trial, state, trial.state(state)), trial.plain.output.logits)
        for state in {0, trial.anatomy.n_layers // 2, *_last_two(trial)}
    ]
    return trial.judge(
        max(errors),
        "Patching a state with its own value changes nothing.",
        "Patching a state with its own value changes the logits.",
    )


def full_patch(trial: Trial) -> Outcome:
    """Each row gets the other's states."""

    def error(state: int) -> float:
        patched = _patched(trial, state, trial.state(state).flip(0))
        return logit_difference(patched, trial.plain.output.logits.flip(0))

    outcome = trial.judge(
        max(map(error, _last_two(trial))),
        "A whole state from a donor gives the donor's logits, at the first and the last block.",
        "The donor's last state does not give the donor's logits.",
    )
    if outcome.status == "passed" and (early := error(1)) > trial.tolerance:
        detail = (
            "The last state gives the donor's logits, but an early one does not: later blocks "
            "also read something beside the residual stream."
        )
        return Outcome("limited", detail, early)
    return outcome


def sublayers(trial: Trial) -> Outcome:
    """Sweeps over parts of a block need their sites, and attribution needs them to add up."""
    anatomy, layers = trial.anatomy, range(trial.anatomy.n_layers)
    lacking = [kind for kind in _PARTS if not all(_has(trial, kind, layer) for layer in layers)]
    if lacking:
        return Outcome("limited", f"Some blocks have no site for {', '.join(lacking)}.")
    seen: dict[str, Tensor] = {}

    def keep(tensor: Tensor, hook: Any) -> None:
        seen[hook.name] = tensor.clone()

    names = [block_site(kind, layer) for kind in _PARTS for layer in layers]
    with Taps(anatomy, names) as taps:
        for point in taps.hook_dict.values():
            point.add_hook(keep)
        trial.logits(trial.tokens)
    if unused := [name for name in names if name not in seen]:
        return Outcome("limited", f"The forward does not pass through {unused[0]}.")
    errors = []
    for layer in layers:
        before, after = trial.state(layer), trial.state(layer + 1)
        written = [seen[block_site(kind, layer)].to(after) for kind in ("attn_out", "mlp_out")]
        errors.append(difference(before.to(after) + written[0] + written[1], after))
    if max(errors) > trial.tolerance:
        detail = "Attention and MLP outputs are there, but the block scales or normalises them."
        return Outcome("limited", detail, max(errors))
    return Outcome(
        "passed", "Attention and MLP outputs add up to each block's change.", max(errors)
    )


def fast_replay(trial: Trial) -> Outcome:
    """A sweep, against one patched forward for each of its cells."""
    clean, corrupt = trial.tokens[:1], trial.tokens[1:]
    layer, right, wrong = trial.anatomy.n_layers // 2, int(clean[0, 0]), int(corrupt[0, 0])
    result = sweep(
        trial.anatomy.model,
        clean.tolist(),
        corrupt.tolist(),
        answers=[(right, wrong)],
        layers=[layer],
        details=True,
    )
    positions, donor = torch.arange(SLOTS), trial.state(layer)[0]
    with patch(trial.anatomy.model, layer, donor, position=positions):
        logits = trial.logits(corrupt.expand(SLOTS, -1))[:, -1].float().cpu()
    swept = torch.tensor(result.patching.sort_values("position").patched.to_numpy(copy=True))
    # Our oracle's logits are rounded to the model's dtype, and the sweep's are not.
    rounding = 4 * torch.finfo(trial.anatomy.dtype).eps * logits.abs().max()
    gap = (swept - (logits[:, right] - logits[:, wrong])).abs().max()
    error = float((gap - rounding).clamp(min=0) / logits.std(-1).mean())
    outcome = trial.judge(
        error,
        "Sweeps replay only what a patch can change, and equal ordinary patched forwards.",
        "A sweep differs from ordinary patched forwards.",
    )
    if outcome.status == "passed" and result.manifest["engine"] != "replay":
        reason = result.caveats[0].partition("same results: ")[2] or result.caveats[0]
        return Outcome("limited", f"Sweeps are right, but not fast: {reason}", error)
    return outcome


def _last_two(trial: Trial) -> tuple[int, int]:
    return trial.anatomy.n_layers, trial.anatomy.n_layers + 1


def _patched(trial: Trial, state: int, value: Tensor) -> Tensor:
    with patch(trial.anatomy.model, state, value):
        return trial.logits(trial.tokens)


def _has(trial: Trial, kind: str, layer: int) -> bool:
    try:
        find_site(trial.anatomy, block_site(kind, layer))
    except InputError:
        return False
    return True
