"""A circuit: how much of a task a few edges do, and the graph that they form."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.lines import Line2D
from matplotlib.patches import FancyArrowPatch

from lenstap.interventions.circuits.graph import Graph
from lenstap.report.page import Chart, Page, Table, View, view_numbers
from lenstap.report.pages.edges import NAMES, gap_sentence, path_name
from lenstap.report.style import GREY, color, legend_below, new_figure

_MOST_DRAWN = 80
#: The slider's largest size, and how many sizes it has beside the tested ones.
MOST_EDGES, _STOPS = 2000, 24
_INLETS = {"q": "into a query", "k": "into a key", "v": "into a value", "": "into an MLP or logits"}
_SHADES = dict(zip(_INLETS, (color(1), color(2), color(0), GREY), strict=True))
#: Edges between the same two nodes would otherwise hide each other.
_SIDES = {"q": -1, "k": 1}
_SCORES = {
    "learned": "Scores only rank the edges. Estimates are of corrupting an edge.",
    "exact": "Effects are of corrupting the edge.",
    "given": "The scores are those that were given.",
}


def page(tables: Mapping[str, pd.DataFrame], manifest: Mapping[str, Any]) -> Page:
    sizes, edges = tables["faithfulness"], tables["edges"]
    note = "The size counts edges before those that lead nowhere are dropped. Intervals are 95%."
    method = manifest.get("method", "exact")
    tested = "all" if method == "given" else "held-out"
    total = manifest.get("model_edges", len(tables["scores"]))
    shown = [
        Table(f"Faithfulness on {tested} pairs", sizes, note, named=(len(sizes) - 1,)),
        Table("The largest circuit's edges", edges, f"{NAMES} {_SCORES[method]}"),
    ]
    if sizes.faithfulness.isna().any():
        finding = "The metric does not tell the clean prompts from the corrupt ones."
        return Page("Circuit", [finding], tables=shown)
    figures = [*([_graph(edges, manifest)] if len(edges) else []), _curve(sizes)]
    view = _view(sizes, edges, manifest) if len(edges) else None
    return Page("Circuit", _findings(sizes, edges, total, manifest), figures, shown, view=view)


def _findings(
    sizes: pd.DataFrame, edges: pd.DataFrame, total: int, manifest: Mapping[str, Any]
) -> list[str]:
    largest = sizes.iloc[-1]
    interval = f" (95% interval {largest.low:z.0%} to {largest.high:z.0%})"
    beats_random = largest.low > largest.random_high
    doubt = "" if beats_random else ", but that is not clearly more than a random circuit keeps"
    is_given = manifest.get("method") == "given"
    apart = "" if is_given else " that had no part in choosing it"
    findings = [
        f"{'The given' if is_given else 'A'} circuit of {largest.n_edges:,.0f} of the model's "
        f"{total:,} edges keeps "
        f"{largest.faithfulness:z.0%} of the gap{interval if pd.notna(largest.low) else ''}, on "
        f"{manifest['held_out_pairs']:,} pairs of prompts{apart}{doubt}.",
        gap_sentence(manifest),
    ]
    if pd.notna(largest.get("kl_kept")):
        findings.append(
            f"It has {largest.n_heads:,.0f} head(s), and undoes {largest.kl_kept:z.0%} of the KL "
            "divergence that the corrupt prompts cause in the whole output."
        )
    if largest.low > 1:
        findings.append("It passes 100%, so it leaves out edges that work against the answer.")
    if pd.notna(largest.random):
        among = ", drawn among the same heads and MLPs," * ("kl_kept" in sizes)
        findings.append(f"A random circuit of about that size{among} keeps {largest.random:z.0%}.")
    if edges.score.notna().any():
        findings.append(f"Its strongest edge runs {path_name(edges.iloc[0])}.")
    return findings


def _curve(sizes: pd.DataFrame) -> Chart:
    figure, axes = new_figure()
    ax = axes[0, 0]
    for name, shade, columns in (
        ("chosen circuit", color(0), ["n_edges", "faithfulness", "low", "high"]),
        ("random circuit", GREY, ["random_edges", "random", "random_low", "random_high"]),
    ):
        count, share, low, high = (sizes[column] for column in columns)
        ax.plot(count, share, "o-", color=shade, label=name)
        ax.vlines(count, low, high, color=shade, linewidth=1)
    ax.axhline(1, color=GREY, linestyle=":", linewidth=1)
    ax.set(xlabel="edges", ylabel="share of the gap kept")
    legend_below(figure, ax)
    caption = "Every edge outside a circuit is taken from the corrupt run. The whole model is at 1."
    return Chart("faithfulness", figure, caption)


def _graph(edges: pd.DataFrame, manifest: Mapping[str, Any]) -> Chart:
    drawn = _lines(edges, manifest).query(f"edge < {_MOST_DRAWN}")
    strength = drawn.score.abs().fillna(0)
    weight = (strength / (strength.max() or 1)) ** 0.5
    place = _places({*drawn.sender, *drawn.node})
    n_rows = 1 + max(y for _, y in place.values())
    figure, axes = new_figure(width=9, height=1.2 + 0.5 * n_rows)
    ax = axes[0, 0]
    for at in reversed(drawn.index):
        start, end = place[drawn.sender[at]], place[drawn.node[at]]
        # A bend keeps long edges clear of the nodes between their ends.
        bend = 0.12 * (end[1] - start[1] > 1) * (1 if start[0] + end[0] > 1 else -1)
        line = {"color": _SHADES[drawn.inlet[at]], "lw": 0.3 + 4 * weight[at], "alpha": 0.7}
        curve = f"arc3,rad={bend + 0.05 * _SIDES.get(drawn.inlet[at], 0)}"
        ax.add_patch(FancyArrowPatch(start, end, arrowstyle="-", connectionstyle=curve, **line))
    box = {"boxstyle": "round,pad=0.25", "facecolor": "white", "edgecolor": GREY}
    for name, (x, y) in place.items():
        ax.text(x, y, name, ha="center", va="center", size=8, bbox=box, zorder=3)
    ax.set(xlim=(0, 1), ylim=(-0.6, n_rows - 0.4))
    ax.set_axis_off()
    keys = [Line2D([], [], color=_SHADES[inlet], label=name) for inlet, name in _INLETS.items()]
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys))
    caption = (
        f"The circuit's {drawn.edge.nunique()} strongest edges, which run upward. Wider edges have "
        f"larger scores. {NAMES}"
    )
    return Chart("circuit", figure, caption)


def _lines(edges: pd.DataFrame, manifest: Mapping[str, Any]) -> pd.DataFrame:
    """Each edge's number, `node` and `inlet`. One into a KV head reaches each head sharing it."""
    lines = edges.assign(edge=range(len(edges)), end=edges.receiver)
    if "graph" in manifest:
        graph, sending, ends = Graph(**manifest["graph"]), {*edges.sender}, defaultdict(list)
        for end, receiver in graph.exported_receivers.items():
            if end.partition("<")[0] in sending:
                ends[graph.receivers[receiver]].append(end)
        lines = lines.assign(end=[ends[name] or [name] for name in edges.receiver]).explode("end")
    lines = lines.reset_index(drop=True)
    return lines.join(lines.end.str.extract(r"(?P<node>[^<]+)<?(?P<inlet>[qkv]?)"))


def _view(sizes: pd.DataFrame, edges: pd.DataFrame, manifest: Mapping[str, Any]) -> View | None:
    """Each edge `enters` at the first of the slider's sizes at which it lies on a path."""
    tested, enters = sizes["size"].tolist(), edges["size"].to_numpy().copy()
    stops = set(tested)
    if "rank" in edges:  # Early results have only their tested sizes.
        graph = Graph(**manifest["graph"])
        numbered = graph.index(edges)
        stops |= set(
            np.geomspace(1, min(max(tested), MOST_EDGES), _STOPS).round().astype(int).tolist()
        )
        for size in stops:
            top = np.flatnonzero(edges["rank"] <= size)
            alive = top[graph.on_a_path(numbered[top])]
            enters[alive] = np.minimum(enters[alive], size)
    if not (offered := sorted(size for size in stops if enters.min() <= size <= MOST_EDGES)):
        return None
    drawn = _lines(edges.assign(enters=enters), manifest)
    # Of the heads that share a key, some join the circuit later than others.
    joins = drawn.node.map(drawn.groupby("sender").enters.min()).fillna(0).astype(int)
    drawn = drawn[["edge", "sender", "receiver", "node", "inlet"]].assign(
        enters=np.maximum(drawn.enters, joins), weight=view_numbers((drawn.edge + 1) ** -0.4)
    )
    drawn = drawn[drawn.enters <= MOST_EDGES]
    data = {
        "sizes": offered,
        "first": next((at for at, size in enumerate(offered) if size in tested), 0),
        "edges": drawn.to_dict("records"),
        "rows": _rows({*drawn.sender, *drawn.node}),
        "inlets": {
            inlet: [name, _SHADES[inlet], _SIDES.get(inlet, 0)] for inlet, name in _INLETS.items()
        },
        "kept": {
            size: f"It keeps {share:z.0%} of the gap."
            for size, share in zip(tested, sizes.faithfulness, strict=True)
        },
    }
    note = f"Edges run upward, and wider ones have larger scores. {NAMES}"
    if max(tested) > MOST_EDGES:
        note += f" The slider stops at {MOST_EDGES:,} edges; the tables have all."
    return View("circuit", data, note, height=170 + 44 * len(data["rows"]))


def _rows(nodes: set[str]) -> list[list[str]]:
    """One row for each block's heads and one for its MLP, from the input up to the logits."""
    rows: dict[tuple[float, str], list[str]] = {}
    for name in sorted(nodes, key=lambda name: (len(name), name)):
        block = re.match(r"[am](\d+)", name)
        depth = int(block[1]) if block else -1 if name == "input" else float("inf")
        rows.setdefault((depth, name[0]), []).append(name)
    return [row for _, row in sorted(rows.items())]


def _places(nodes: set[str]) -> dict[str, tuple[float, int]]:
    rows, place = _rows(nodes), dict[str, tuple[float, int]]()
    for y, row in enumerate(rows):
        # Lone nodes take turns at each side, or their edges would all lie on one line.
        shift = (0.12 if y % 2 else -0.12) * (len(row) == 1 and 0 < y < len(rows) - 1)
        place |= {name: ((at + 1) / (len(row) + 1) + shift, y) for at, name in enumerate(row)}
    return place
