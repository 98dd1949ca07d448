"""From scored generations to the curve, and to a setting that is chosen and tested apart."""

from typing import Any

import numpy as np
import pandas as pd

from lenstap.core.statistics import ALPHA, ratio_interval, sign_flip_p

WORKS, DAMAGES = "works", "damages the text"
LIKE_RANDOM, NO_EFFECT, TOO_FEW = "no better than random", "no clear effect", "too few prompts"
#: Fewer cannot reach significance by flipping signs.
FEWEST_HELD_OUT = 6
#: A text that keeps less of the unsteered share of different tokens is looping.
LEAST_DISTINCT = 2 / 3

_SETTING, _MEASURES = ["state", "strength"], ["score", "loss", "distinct"]


def by_prompt(generations: pd.DataFrame, unit: pd.Series) -> pd.DataFrame:
    """A row for each setting and distinct prompt, with the random and unsteered texts beside it."""
    table = generations.assign(unit=unit)
    means = table.groupby(["direction", *_SETTING, "unit", "held_out"])[_MEASURES].mean()
    plain = means.loc["none"]
    given, random = (pd.concat([plain, means.loc[name]]) for name in ("given", "random"))
    table = given.join(random.add_prefix("random_")).reset_index()
    beside = plain.droplevel("strength").add_prefix("unsteered_").reset_index()
    return table.merge(beside, on=["state", "unit", "held_out"])


def curve(prompts: pd.DataFrame, max_loss_rise: float, seed: int) -> pd.DataFrame:
    """A row for each setting, over these rows of `by_prompt`."""
    rows = []
    for (state, strength), own in prompts.groupby(_SETTING):
        mean, scores = own.mean(), own.score.to_numpy()
        low, high = ratio_interval(np.nan_to_num(scores), np.isfinite(scores) * 1.0, seed)
        is_fluent = mean.loss <= mean.unsteered_loss + max_loss_rise
        is_varied = mean.distinct >= LEAST_DISTINCT * mean.unsteered_distinct
        rows.append(
            {"state": state, "strength": strength, "score": mean.score}
            | {"low": float(low), "high": float(high), "random_score": mean.random_score}
            | dict(mean[["loss", "distinct", "random_loss", "random_distinct"]])
            | {"damaged": not (is_fluent and is_varied)}
            | {f"unsteered_{name}": mean[f"unsteered_{name}"] for name in _MEASURES}
        )
    return pd.DataFrame(rows)


def choice(prompts: pd.DataFrame, max_loss_rise: float, seed: int) -> pd.DataFrame:
    """The best setting without damage, then any damaging one that beats it, on held-out prompts.

    Only the first can be said to work, so there is one test and nothing to correct for.
    """
    choosing = curve(prompts[~prompts.held_out], max_loss_rise, seed)
    gain = choosing.score - choosing[["random_score", "unsteered_score"]].max(axis=1)
    ranked = choosing.assign(gain=gain, size=choosing.strength.abs()).query("strength != 0")
    ranked = ranked.dropna(subset="gain").sort_values(["gain", "size"], ascending=[False, True])
    picks = pd.concat([ranked[~ranked.damaged].head(1), ranked.head(1)]).drop_duplicates(_SETTING)
    rows = []
    for pick in picks.itertuples() if prompts.held_out.any() else ():
        own = prompts[
            prompts.held_out & (prompts.state == pick.state) & (prompts.strength == pick.strength)
        ]
        row: dict[Any, Any] = curve(own, max_loss_rise, seed).to_dict("records")[0]
        row["damaged"] |= pick.damaged
        rows.append(row | _verdict(own, row["damaged"], seed))
    return pd.DataFrame(rows, columns=[*choosing, "prompts", "p", "random_p", "verdict"])


def _verdict(own: pd.DataFrame, damaged: bool, seed: int) -> dict[str, Any]:
    gains = np.stack([own.score - own.unsteered_score, own.score - own.random_score])
    gains = gains[:, np.isfinite(gains).all(0)]
    if gains.shape[1] < FEWEST_HELD_OUT:
        return {"prompts": gains.shape[1], "p": np.nan, "random_p": np.nan, "verdict": TOO_FEW}
    # Both must hold, so neither is corrected for the other.
    p, random_p = (float(sign_flip_p(gain[None], seed)[0]) for gain in gains)
    beats_unsteered, beats_random = (np.array([p, random_p]) < ALPHA) & (gains.mean(1) > 0)
    verdict = DAMAGES if damaged else WORKS
    verdict = NO_EFFECT if not beats_unsteered else verdict if beats_random else LIKE_RANDOM
    return {"prompts": gains.shape[1], "p": p, "random_p": random_p, "verdict": verdict}
