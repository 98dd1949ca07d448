"""The tables of the causal test: those of one word, and the one across words."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import rankdata
from torch import Tensor

from lenstap.instrument.model.sites import state_sites
from lenstap.interventions.causal.contrast import Contrast
from lenstap.interventions.causal.estimates import ROUNDING, Estimates
from lenstap.interventions.causal.patcher import READOUTS, PairEffects
from lenstap.interventions.causal.verdicts import Evidence, Interval, verdict
from lenstap.studies.causal.words import Word

_NO_PATH = "zero by construction: no attention is left to carry it to the readout"
_AT_OUTPUT = "high by construction: this state feeds the unembedding directly"
_NEAR_OUTPUT = "high by construction: the contrast was learned from these very states' logits"
_NO_GAP = "no recovery: the donor-recipient gap cannot be told from zero"
_WRONG_SIGN = "no recovery: the donor-recipient gap has the wrong sign"
_NOT_FINITE = "some runs gave logits that are not finite; if they overflow, use float32"
_FEWEST_WORDS = 4
_PERMUTATIONS = 9999


def judged(
    word: Word, found: Estimates, geometry: pd.DataFrame, contrast: Contrast, n_layers: int
) -> dict[str, pd.DataFrame]:
    """The verdicts and what they rest on. `geometry` has each state's separation and accuracy."""
    design, source = word.design, contrast.source
    table = found.effects.assign(site=np.array(state_sites(n_layers))[found.effects.state])
    table["note"] = _notes(table, found.gaps, source, n_layers)
    effects = table[table.strength == 1].drop(columns="strength")
    dose = table[table.intervention == "sense"].drop(columns="intervention")
    rows = {(row.state, row.intervention, row.readout): row for row in effects.itertuples()}
    gap, verdicts = next(found.gaps.itertuples()), []
    for apart, specificity_p in zip(geometry.itertuples(), found.specificity_p, strict=True):
        sense, full, random, shuffled = (
            rows[apart.state, name, "contrast"] for name in ("sense", "full", "random", "shuffled")
        )
        evidence = Evidence(
            sets=design.n_units,
            readout_source=source,
            separation_p=apart.p,
            has_path=_NO_PATH not in sense.note,
            gap=gap.gap,
            gap_is_clear=gap.clear,
            sense=Interval(sense.effect, sense.low, sense.high),
            recovery=Interval(sense.recovery, sense.recovery_low, sense.recovery_high),
            p=sense.p,
            specificity_p=specificity_p,
            full=Interval(full.effect, full.low, full.high),
            full_p=full.p,
            controls=(random.effect, shuffled.effect),
            labels=design.n_senses,
            can_be_copied=contrast.can_be_copied,
            advice=word.advice,
        )
        kl = rows.get((apart.state, "sense", "kl"))
        verdicts.append(_verdict_row(evidence, apart, sense, kl.recovery if kl else np.nan))
    sizes = {"contexts": len(design.sense), "sets": design.n_units, "pairs": len(design.donor)}
    return {
        "verdicts": pd.DataFrame(verdicts),
        "effects": effects,
        "dose": dose.sort_values(["state", "readout", "strength"]),
        "gaps": found.gaps.assign(**sizes, advice=word.advice),
        "replicates": found.replicates,
    }


def _notes(table: pd.DataFrame, gaps: pd.DataFrame, source: str, n_layers: int) -> list[str]:
    # Where the model's own head runs again, as an encoder's does, no effect is exactly zero.
    moved = (~(table.effect.abs() < ROUNDING)).groupby(table.state).transform("any")
    is_late, is_contrast = table.state >= n_layers, table.readout == "contrast"
    at_word = (is_late & moved).any()
    is_circular = (source == "model" and at_word) & is_contrast & (table.state >= n_layers - 1)
    is_reversed = table.readout.isin(gaps.readout[gaps.clear & (gaps.gap < 0)])
    marks = {
        _NO_PATH: is_late & ~moved,
        _NEAR_OUTPUT: is_circular,
        _AT_OUTPUT: is_late & moved & ~is_circular,
        _NO_GAP: table.recovery.isna() & np.isfinite(table.effect) & ~is_reversed,
        _WRONG_SIGN: is_reversed,
        _NOT_FINITE: ~np.isfinite(table.effect),
    }
    return [
        "; ".join(note for note, applies in zip(marks, row, strict=True) if applies)
        for row in zip(*marks.values(), strict=True)
    ]


def _verdict_row(found: Evidence, apart: Any, sense: Any, kl_recovery: float) -> dict[str, Any]:
    said, reason = verdict(found)
    return {
        "state": apart.state,
        "site": sense.site,
        "verdict": said,
        "separation": apart.separation,
        "separation_low": apart.low,
        "separation_high": apart.high,
        "separation_chance": apart.chance,
        "separation_p": apart.p,
        "recovery": sense.recovery,
        "p": sense.p,
        "kl_recovery": kl_recovery,
        "by_construction": "by construction" in sense.note,
        "reason": reason,
        "note": sense.note,
        "readout_source": found.readout_source,
        "accuracy": apart.accuracy,
        "accuracy_chance": apart.accuracy_chance,
        "share_of_full": sense.effect / found.full.value if found.full_is_positive else np.nan,
        "specificity_p": found.specificity_p,
        "gap": found.gap,
        **{
            n: getattr(sense, n) for n in ("effect", "low", "high", "recovery_low", "recovery_high")
        },
    }


def described(
    word: Word, contrast: Contrast, measured: PairEffects, spell: Callable[[int], str]
) -> dict[str, pd.DataFrame]:
    """Which tokens were read, and who was patched into whom."""
    design, ids = word.design, np.array([use.context.id for use in word.uses])
    keys = sorted(set(zip(design.sense.tolist(), contrast.key.tolist(), strict=True)))
    tokens = [
        (fold if contrast.is_learned else None, word.senses[sense], token_id, spell(token_id))
        for fold in range(design.n_folds if contrast.is_learned else 1)
        for sense, key in keys
        for token_id in contrast.chosen(fold, key)
    ]
    recipient, donor = design.recipient.numpy(), design.donor.numpy()
    pairs = {
        "recipient": ids[recipient],
        "donor": ids[donor],
        "set": design.unit.numpy()[recipient],
        "fold": design.fold.numpy()[recipient],
    }
    gaps = zip(measured.readouts, measured.gaps.T.numpy(), strict=True)
    return {
        "contrast_tokens": pd.DataFrame(tokens, columns=["fold", "sense", "token_id", "token"]),
        "causal_pairs": pd.DataFrame(pairs | {f"{name}_gap": gap for name, gap in gaps}),
    }


def with_placebos(
    verdicts: pd.DataFrame, states: Sequence[int], effects: Mapping[str, Tensor]
) -> dict[str, pd.DataFrame]:
    """Rank 1 means that the word's own effect is larger than every placebo's."""
    grid = np.stack([values.numpy() for values in effects.values()], axis=1)
    placebos = {
        "state": np.repeat(states, len(effects)),
        "placebo": list(effects) * len(grid),
        "effect": grid.ravel(),
    }
    own = verdicts.set_index("state").effect[list(states)].to_numpy()
    ranks = {
        "placebo_rank": 1 + (~(grid < own[:, None])).sum(1),
        "placebo_effect": np.median(grid, 1),
    }
    return {
        "verdicts": verdicts.join(pd.DataFrame(ranks, index=states), on="state"),
        "placebos": pd.DataFrame(placebos),
    }


def separation_against_effect(verdicts: pd.DataFrame, seed: int) -> pd.DataFrame | None:
    """Spearman's correlation over words at each state, with an uncorrected permutation p."""
    rng, rows = np.random.default_rng(seed), []
    for readout, column in zip(READOUTS, ("recovery", "kl_recovery"), strict=True):
        for state, words in verdicts.dropna(subset=["separation", column]).groupby("state"):
            ranks = rankdata(words[["separation", column]].to_numpy().T, axis=1)
            if len(words) < _FEWEST_WORDS or not ranks.std(1).all():
                continue
            x, y = (ranks - ranks.mean(1, keepdims=True)) / ranks.std(1, keepdims=True)
            null = rng.permuted(np.tile(y, (_PERMUTATIONS, 1)), axis=1) @ x
            p = (1 + (np.abs(null) >= abs(x @ y) - 1e-9).sum()) / (1 + _PERMUTATIONS)
            rows.append((state, readout, len(words), x @ y / len(words), p))
    columns = ["state", "readout", "words", "spearman", "p"]
    return pd.DataFrame(rows, columns=columns) if rows else None
