"""Which heads and MLPs write a word's subspace, and which read it."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lenstap.interventions.causal.contrast import Contrast
from lenstap.interventions.causal.design import Design
from lenstap.interventions.causal.estimates import pair_means
from lenstap.interventions.causal.runs import WordRuns
from lenstap.interventions.causal.verdicts import DRIVES
from lenstap.interventions.circuits.components import Interchange, components
from lenstap.interventions.circuits.wiring import Wiring
from lenstap.interventions.engine.edits import Outputs
from lenstap.interventions.engine.journal import Journal


def traced_state(wanted: bool | int, verdicts: pd.DataFrame) -> int | None:
    """The user's, or else that with the largest effect, among those that drive if any do."""
    if wanted is not True:
        return wanted
    free = verdicts[~verdicts.by_construction & (verdicts.effect > 0)]
    driving = free[free.verdict == DRIVES]
    rows = driving if len(driving) else free
    return int(rows.state[rows.effect.idxmax()]) if len(rows) else None


def component_table(
    wiring: Wiring,
    runs: WordRuns,
    design: Design,
    contrast: Contrast,
    state: int,
    bases: Tensor,
    journal: Journal,
    subspace: str,
) -> pd.DataFrame:
    """By exact edges into and out of each fold's basis, [folds, rank, d]."""
    fold, key = design.fold[design.recipient], contrast.key

    def readout(outputs: Outputs, pairs: Tensor) -> Tensor:
        ends = fold[pairs], key[design.donor[pairs]], key[design.recipient[pairs]]
        return contrast.toward(contrast.logits(outputs).cpu(), *ends)[:, 0]

    contexts = list(runs.prompts), runs.position, design.recipient, design.donor
    about = [*(part.signature() for part in (runs, design, contrast)), subspace, contrast.seed]
    interchange = Interchange(*contexts, state, bases[fold], readout)
    found = components(wiring, interchange, journal, experiment=about)
    writers, readers = (
        pair_means(values, design, contrast.seed).assign(role=role, component=names, state=state)
        for role, names, values in (
            ("writer", found.writers, found.written),
            ("reader", found.readers, found.read),
        )
    )
    # Weighted by length: the shares of a vector that is nearly zero can be huge.
    states = runs.states[runs.numbers.index(state)]
    delta = states[design.donor] - states[design.recipient]
    weight = torch.einsum("pd,prd->pr", delta, bases[fold]).square().sum(1).double()
    share = (found.share.nan_to_num(0, 0, 0) @ weight / weight.sum()).numpy()
    table = pd.concat([writers.assign(share=share), readers.assign(share=np.nan)])
    return table[["state", "role", "component", "effect", "low", "high", "p", "share"]]
