"""What a report says about one result. Each module of `pages` builds one from tables alone."""

from dataclasses import dataclass, field

import pandas as pd
from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False)
class Chart:
    #: The stem of the figure's file.
    name: str
    figure: Figure
    caption: str


@dataclass(frozen=True, eq=False)
class Table:
    title: str
    frame: pd.DataFrame
    note: str = ""


@dataclass(frozen=True, eq=False)
class Page:
    """All text is plain, and is escaped where it is shown."""

    title: str
    #: Whole sentences computed from the data, the main one first.
    findings: list[str] = field(default_factory=list)
    figures: list[Chart] = field(default_factory=list)
    #: The terminal shows the first, so it should be short.
    tables: list[Table] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)
