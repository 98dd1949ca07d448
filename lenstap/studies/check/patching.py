"""Checks on what lenstap changes in a model."""

import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from lenstap.instrument.model.running import read_position
from lenstap.interventions.patch import patch
from lenstap.interventions.sweeps.sweep import sweep
from lenstap.studies.check.trial import SLOTS, CheckOutcome, ModelTrial


def self_patch(trial: ModelTrial) -> CheckOutcome:
    errors = [
        trial.output_error(_patched(trial, state, trial.state(state)), trial.expected)
        for state in {0, trial.anatomy.n_layers // 2, *_last_two(trial)}
    ]
    return trial.judge(
        max(errors),
        "Patching a state with its own value changes nothing.",
        "Patching a state with its own value changes the logits.",
    )


def full_patch(trial: ModelTrial) -> CheckOutcome:
    """Each row gets the other's states."""

    def error(state: int) -> float:
        patched = _patched(trial, state, trial.state(state).flip(0))
        return trial.output_error(patched, trial.expected.flip(0))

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
        return CheckOutcome("limited", detail, early)
    return outcome


def fast_replay(trial: ModelTrial) -> CheckOutcome:
    """A sweep, against one patched forward for each of its cells."""
    anatomy = trial.anatomy
    if anatomy.predicts is None:
        return CheckOutcome("limited", "Without a head there are no logits to sweep.")
    layer, donor = anatomy.n_layers // 2, trial.state(anatomy.n_layers // 2)[0]
    clean, corrupt = trial.tokens[0].tolist(), trial.tokens[1].tolist()
    masked = anatomy.predicts == "mask"
    if masked:
        corrupt[SLOTS // 2] = clean[SLOTS // 2]
    with patch(anatomy, layer, donor, position=torch.arange(SLOTS)):
        logits = trial.outputs(trial.tokens.new_tensor([corrupt] * SLOTS)).float().cpu()
    if logits.ndim == 3:
        logits = logits[:, read_position(anatomy, corrupt, clean[SLOTS // 2]) - SLOTS]
    # A difference of two logits, or a reward model's only one.
    weights = torch.zeros(logits.shape[1])
    weights[corrupt[0] % len(weights)], weights[clean[0] % len(weights)] = -1, 1
    result = sweep(
        anatomy,
        [clean],
        [corrupt],
        metric=lambda scores, _: scores @ weights.to(scores.device),
        layers=[layer],
        tokenizer=_naming_mask(clean[SLOTS // 2], anatomy.vocab_size) if masked else None,
        details=True,
    )
    swept = torch.tensor(result.patching.sort_values("position").patched.to_numpy(copy=True))
    # Our oracle's logits are rounded to the model's dtype, and the sweep's are not.
    rounding = 4 * torch.finfo(trial.anatomy.dtype).eps * logits.abs().max()
    gap = (swept - logits @ weights).abs().max()
    spread = logits.std(-1).mean() if len(weights) > 64 else logits.abs().max()
    error = float((gap - rounding).clamp(min=0) / spread)
    outcome = trial.judge(
        error,
        "Sweeps replay only what a patch can change, and equal ordinary patched forwards.",
        "A sweep differs from ordinary patched forwards.",
    )
    if outcome.status == "passed" and result.manifest["engine"] != "replay":
        reasons = [caveat.partition("same results: ")[2] for caveat in result.caveats]
        reason = next(filter(None, reasons), "they run an ordinary forward for each cell.")
        return CheckOutcome("limited", f"Sweeps are right, but not fast: {reason}", error)
    return outcome


def _last_two(trial: ModelTrial) -> tuple[int, int]:
    return trial.anatomy.n_layers, trial.anatomy.n_layers + 1


def _patched(trial: ModelTrial, state: int, value: Tensor) -> Tensor:
    with patch(trial.anatomy, state, value):
        return trial.outputs()


def _naming_mask(token_id: int, size: int) -> PreTrainedTokenizerFast:
    """A tokenizer that spells each id as its number, and takes this one for the mask."""
    numbers = Tokenizer(WordLevel({str(number): number for number in range(size)}, "0"))
    return PreTrainedTokenizerFast(tokenizer_object=numbers, mask_token=str(token_id))
