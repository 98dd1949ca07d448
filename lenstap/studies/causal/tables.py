"""The tables of the causal test: those of one word, and the one across words."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy.stats import rankdata

from lenstap.instrument.model.sites import state_sites
from lenstap.interventions.causal.estimates import estimates, verdict
from lenstap.interventions.causal.experiment import READOUTS, Experiment, Measurements
from lenstap.probes.significance import separation_with_interval
from lenstap.studies.causal.words import Word

_NO_PATH = "zero by construction: no attention is left to carry it to the readout"
_NEAR_OUTPUT = "high by construction: the contrast was learned from these very states' logits"
_NO_GAP = "no recovery: the donor-recipient gap cannot be told from zero"
_NOT_FINITE = "some runs gave logits that are not finite; if they overflow, use float32"
_FEWEST_WORDS = 4
_PERMUTATIONS = 9999


def word_tables(
    word: Word,
    experiment: Experiment,
    measured: Measurements,
    *,
    spell: Callable[[int], str],
    learned: bool,
    has_suffix: bool,
    seed: int,
) -> dict[str, pd.DataFrame]:
    design, n_layers = word.design, len(experiment.states) - 2
    table, gaps = estimates(design, measured, seed)
    marks = {
        _NO_PATH: has_suffix & (table.state >= n_layers),
        _NEAR_OUTPUT: (learned and not has_suffix)
        & (table.state >= n_layers - 1)
        & (table.readout == "contrast"),
        _NO_GAP: table.recovery.isna() & np.isfinite(table.effect),
        _NOT_FINITE: ~np.isfinite(table.effect),
    }
    table["site"] = np.array(state_sites(n_layers))[table.state]
    table["note"] = [
        "; ".join(note for note, applies in zip(marks, row, strict=True) if applies)
        for row in zip(*marks.values(), strict=True)
    ]
    effects = table[table.strength == 1].drop(columns="strength")
    dose = table[table.intervention == "sense"].drop(columns="intervention")
    separation = separation_with_interval(
        experiment.states, design.sense.tolist(), word.group.tolist(), seed=seed
    )
    ids = np.array([use.context.id for use in word.uses])
    tokens = [
        (fold if learned else None, sense, token_id, spell(token_id))
        for fold, chosen in enumerate(experiment.contrast.chosen[: None if learned else 1])
        for sense, token_ids in zip(word.senses, chosen, strict=True)
        for token_id in token_ids
    ]
    recipient, donor = design.recipient.numpy(), design.donor.numpy()
    tables = {
        "verdicts": _verdicts(effects, separation, design.n_units),
        "effects": effects,
        "dose": dose.sort_values(["state", "readout", "strength"]),
        "gaps": gaps.assign(contexts=len(ids), sets=design.n_units, pairs=len(donor)),
        "contrast_tokens": pd.DataFrame(tokens, columns=["fold", "sense", "token_id", "token"]),
        "causal_pairs": pd.DataFrame(
            {
                "recipient": ids[recipient],
                "donor": ids[donor],
                "set": design.unit.numpy()[recipient],
                "fold": design.fold.numpy()[recipient],
            }
            | {
                f"{name}_gap": gap
                for name, gap in zip(READOUTS, measured.gaps.T.numpy(), strict=True)
            }
        ),
    }
    return {name: t.assign(word=word.name)[["word", *t.columns]] for name, t in tables.items()}


def _verdicts(effects: pd.DataFrame, separation: pd.DataFrame, n_units: int) -> pd.DataFrame:
    rows = []
    for apart in separation.itertuples():
        here = effects[effects.state == apart.state]
        by_name = {(row.intervention, row.readout): row for row in here.itertuples()}
        said, reason = verdict(n_units, apart.p, by_name)
        sense = by_name["sense", "contrast"]
        rows.append(
            {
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
                "kl_recovery": by_name["sense", "kl"].recovery,
                "by_construction": _NO_PATH in sense.note or _NEAR_OUTPUT in sense.note,
                "reason": reason,
                "note": sense.note,
            }
        )
    return pd.DataFrame(rows)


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
