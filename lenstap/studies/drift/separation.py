"""How far each word's senses lie apart: by state, and within the last step."""

from functools import partial

import pandas as pd
import torch
from tqdm.auto import tqdm

from lenstap.probes.baseline import Baseline
from lenstap.probes.formulas import adjusted_separation
from lenstap.probes.last_step import STEPS, culprit
from lenstap.probes.separations import METRICS, cosine_separation
from lenstap.probes.significance import separation_with_interval
from lenstap.studies.drift.settings import Settings
from lenstap.studies.drift.trajectories import Trajectories, labelled_words

_ESTIMATES = {"separation": "", "low": "_low", "high": "_high"}
_SEPARATION = [
    *("word", "state", "metric", "within", "between", "separation", "low", "high", "p"),
    *("adjusted", "adjusted_low", "adjusted_high"),
    *("z_scored", "z_scored_low", "z_scored_high", "z_scored_p", "n", "exact"),
]
_LAST_STEP = ["word", "step", "within", "between", "separation", "change", "norm", "culprit"]


def separation_table(
    paths: Trajectories, baseline: Baseline, chosen: Settings, progress: bool
) -> pd.DataFrame:
    """Each word's separation by state and metric. Cosine rows also have the corrected forms."""
    tables, words = [], list(labelled_words(paths.contexts))
    for word, indices, senses in tqdm(
        words, desc="Separation", unit="word", disable=not (progress and words)
    ):
        test = partial(
            separation_with_interval,
            senses=senses,
            groups=paths.groups[indices],
            permutations=chosen.permutations,
            seed=chosen.seed,
        )
        vectors = paths.states[:, indices]
        found = {metric: test(vectors, metric=metric) for metric in METRICS}
        if not baseline.anisotropy.isnan().any():
            # In place: `vectors` is a copy, and may be large.
            for state, rows in enumerate(vectors):
                rows.copy_(baseline.z_scored(state, rows))
            cosine, z_scored = found["cosine"], test(vectors)
            for column, suffix in _ESTIMATES.items():
                raw = torch.tensor(cosine[column].to_numpy())
                cosine[f"adjusted{suffix}"] = adjusted_separation(raw, baseline.anisotropy).numpy()
                cosine[f"z_scored{suffix}"] = z_scored[column]
            cosine["z_scored_p"] = z_scored["p"]
        tables += [t.assign(word=word, metric=m, n=len(indices)) for m, t in found.items()]
    table = pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()
    return paths.name_sites(table.reindex(columns=_SEPARATION))


def last_step_table(paths: Trajectories) -> pd.DataFrame:
    """Cosine separation after each operation between state L - 1 and state L + 1."""
    rows = []
    for word, indices, senses in labelled_words(paths.contexts):
        before, block, final = paths.states[-3:, indices]
        stages = {"before": before, "block": block, "final_norm": final}
        if paths.final_norm is not None and paths.normalised is not None:
            normalised = paths.normalised[indices]
            gained = normalised * paths.final_norm.gain
            stages = dict(zip(STEPS, (before, block, normalised, gained, final), strict=True))
        groups = paths.groups[indices]
        gaps = {step: cosine_separation(each, senses, groups) for step, each in stages.items()}
        blamed = culprit({step: gap.separation for step, gap in gaps.items()})
        previous = float("nan")
        for step, (within, between, separation, *_) in gaps.items():
            norm = float(stages[step].norm(dim=-1).mean())
            change, previous = separation - previous, separation
            rows.append((word, step, within, between, separation, change, norm, step == blamed))
    return pd.DataFrame(rows, columns=_LAST_STEP)
