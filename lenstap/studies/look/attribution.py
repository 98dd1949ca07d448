"""What each head and MLP adds directly to a logit difference, at one position."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from lenstap.core.errors import InputError
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.rounding import tolerance
from lenstap.instrument.model.sites import Site
from lenstap.instrument.model.unembedding import Unembedding
from lenstap.instrument.model.weights import device_of
from lenstap.instrument.text.prompts import Prompt, Prompts
from lenstap.interventions.engine.answers import has_classes, read_answers
from lenstap.probes.last_step import AffineNorm
from lenstap.studies.drift.components import Writes, written_by

COLUMNS = ["component", "logit", "layer", "head"]
#: The sites that it needs.
KINDS = ("head", "attn_out", "mlp_out")
_NAMES = {"head": "a{}.h{}", "attention": "a{}", "mlp": "m{}"}


@dataclass(frozen=True, eq=False)
class LogitContrast:
    """The mean logit of some tokens or classes, less that of others."""

    right: list[int]
    #: Empty for a model with one logit.
    wrong: list[int]
    #: The model's own, at the position that is read.
    logits: Tensor

    @classmethod
    def of(
        cls, anatomy: Anatomy, reader: Prompts, prompt: Prompt, answers: Any, logits: Tensor
    ) -> "LogitContrast":
        right, wrong = [int(logits.argmax())], []
        if answers is not None:
            answers = answers.tolist() if hasattr(answers, "tolist") else answers
            while isinstance(answers, list | tuple) and len(answers) == 1:
                answers = answers[0]
            paired = isinstance(answers, list | tuple)
            [sides] = read_answers(anatomy, reader, [answers], [prompt], paired=paired)
            for answer in (*sides[0], *sides[1]):
                if len(answer) > 1:
                    raise InputError(
                        "each answer must be one token, but one is "
                        f"{[reader.spell(token_id) for token_id in answer]}; give its first"
                    )
            right, wrong = ([answer[0] for answer in side] for side in sides)
        ranked = logits.topk(min(len(right) + 1, len(logits))).indices.tolist()
        return cls(right, wrong or [rival for rival in ranked if rival not in right][:1], logits)

    def difference(self, values: Tensor) -> Tensor:
        """[..., logits] to [...]."""
        return self.between(lambda ids: values[..., ids].movedim(-1, 0))

    def between(self, rows: Callable[[list[int]], Tensor]) -> Tensor:
        return rows(self.right).mean(0) - (rows(self.wrong).mean(0) if self.wrong else 0)

    def described(
        self, anatomy: Anatomy, names: Callable[[Sequence[int]], list[str]]
    ) -> dict[str, Any]:
        labels = anatomy.model.config.id2label if has_classes(anatomy) else None
        sides = [
            [labels[number] for number in side] if labels else names(side)
            for side in (self.right, self.wrong)
        ]
        return {"answers": sides, "logit_diff": float(self.difference(self.logits))}


def table(
    anatomy: Anatomy,
    head: Unembedding,
    contrast: LogitContrast,
    states: Tensor,
    writes: dict[Site, Tensor],
    caveats: list[str],
) -> pd.DataFrame:
    """From [L + 2, d_model] states. The final norm keeps the scale of the whole state."""
    like = states[-2].to(device_of(anatomy.blocks[-1].module), anatomy.dtype)
    norm = AffineNorm.of(anatomy.final_norm, like)
    if why := _obstacle(anatomy, head, norm):
        caveats.append(f"The attribution is left out, since {anatomy.name} {why}.")
        return pd.DataFrame(columns=COLUMNS)
    states, bias = states.double(), head.bias
    reader = head.scale * contrast.between(
        lambda ids: head.weight[torch.tensor(ids, device=head.weight.device)].double().cpu()
    )
    offset = 0.0 if bias is None else head.scale * float(contrast.difference(bias.double()))

    def logit(vector: Tensor) -> float:
        normalised = vector if norm is None else norm.normalise(vector, states[-2]) * norm.gain
        return float(normalised @ reader)

    values = {(site.kind, site.layer): value for site, value in writes.items()}
    devices, first = {key: value.device for key, value in values.items()}, torch.tensor([0])
    kept = Writes(first, torch.ones(1), {k: v.cpu() for k, v in values.items()}, devices, {})
    rows: list[tuple[str, float, int | None, int | None]] = []
    biases, uneven = offset + (0.0 if norm is None else float(norm.bias @ reader)), []
    for layer in range(anatomy.n_layers):
        parts = written_by(anatomy, layer, kept, first)
        for (kind, number), vector in parts.items():
            if kind in _NAMES:
                rows.append((_NAMES[kind].format(layer, number), logit(vector[0]), layer, number))
            else:
                biases += logit(vector[0])
        rest = states[layer + 1] - states[layer] - sum(vector[0] for vector in parts.values())
        if rest.norm() > tolerance(anatomy) * states[layer + 1].norm():
            uneven.append(layer)
    rows = [("embedding", logit(states[0]), None, None), *rows, ("biases", biases, None, None)]
    total = float(states[-1] @ reader) + offset
    other = total - sum(row[1] for row in rows)
    if abs(other) > 1e-4 * sum(abs(row[1]) for row in rows):
        rows.append(("other", other, None, None))
        cause = "rounding, or an edit of the final state"
        if uneven:
            blocks = ", ".join(map(str, uneven))
            cause = f"what block {blocks} does to the stream beside adding its heads and MLP"
        caveats.append(f"In the attribution, 'other' is {cause}.")
    if head.soft_cap:
        caveats.append(
            f"{anatomy.name} soft-caps its logits at {head.soft_cap:g}. The attribution adds up to "
            f"the difference before the cap, {total:.3f}; after it, that is "
            f"{float(contrast.difference(contrast.logits)):.3f}."
        )
    return pd.DataFrame(rows, columns=COLUMNS).astype({"layer": "Int64", "head": "Int64"})


def _obstacle(anatomy: Anatomy, head: Unembedding, norm: AffineNorm | None) -> str | None:
    if anatomy.post_norm:
        return "normalises the stream itself, so that its last state is no sum of parts"
    if head.transform is not None:
        return "has a head that is more than a linear map"
    if norm is None and anatomy.final_norm is not None:
        return "has a final norm that is neither a LayerNorm nor an RMSNorm"
    return None
