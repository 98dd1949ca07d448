"""A drift study's tables, and the words in which its report speaks of them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd
from matplotlib.axes import Axes

from lenstap.report.style import color, state_axis

#: Beyond this many words, a figure shows their mean, or only the first of them.
MOST_WORDS = 4
UNLABELLED = "not given"


@dataclass(frozen=True, eq=False)
class DriftView:
    tables: Mapping[str, pd.DataFrame]
    manifest: Mapping[str, Any]

    @property
    def n_layers(self) -> int:
        return int(self.manifest["n_layers"])

    @property
    def marked(self) -> bool:
        return bool(self.manifest.get("marked", True))

    @property
    def sense(self) -> str:
        """Only a marked word has senses."""
        return "sense" if self.marked else "label"

    @property
    def word(self) -> str:
        """What is read in each text."""
        return "the word" if self.marked else "the last token"

    @property
    def cosine(self) -> pd.DataFrame:
        return self.tables["separation"].query("metric == 'cosine'").dropna(subset="separation")

    def depth_axis(self, ax: Axes) -> None:
        state_axis(ax, self.n_layers)

    def named(self, ids: list[str]) -> list[str]:
        """Contexts by their sense, and then their id."""
        senses = self.tables["summary"].set_index("id")["sense"][ids]
        return [
            str(name) if pd.isna(sense) else f"{sense}: {name}" for name, sense in senses.items()
        ]


def senses_of(table: pd.DataFrame) -> "pd.Series[str]":
    return table["sense"].astype(object).fillna(UNLABELLED)


def sense_colors(summary: pd.DataFrame, word: str) -> dict[str, str]:
    """The same in every figure."""
    senses = senses_of(summary[summary["word"] == word]).unique()
    return {sense: color(index) for index, sense in enumerate(senses)}


def featured_words(table: pd.DataFrame) -> list[str]:
    """Those with the most rows, and among equals the first."""
    sizes = table.groupby("word", sort=False).size()
    return list(sizes.sort_values(ascending=False, kind="stable").index[:MOST_WORDS])


def which_words(table: pd.DataFrame) -> str:
    count = table["word"].nunique()
    return f" {MOST_WORDS} of the {count} words are shown." if count > MOST_WORDS else ""
