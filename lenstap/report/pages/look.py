"""One prompt: what each token's states predict, where heads look, and what makes the answer."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from lenstap.report.page import Page, Table, View, view_numbers
from lenstap.report.text import component_name, printable, running_text

MOST_TOKENS = 256
_MOST_COMPONENTS = 10
#: Each column's label, and its scale of colours.
_MEASURES = {
    "top_prob": ("top token", "share"),
    "output_prob": ("prob. of the output", "share"),
    "logit_diff": ("logit difference", ""),
    "identity": ("identity", ""),
    "norm": ("norm", "log"),
}


def page(tables: Mapping[str, pd.DataFrame], manifest: Mapping[str, Any]) -> Page:
    tokens, shares = tables["tokens"], tables["attribution"]
    shares = shares.iloc[np.argsort(-shares.logit.abs().to_numpy(float), kind="stable")]
    read = manifest["read"] if manifest["read"] in tokens.position.array else tokens.position.max()
    path, last = tokens[tokens.position == read], tokens[tokens.state == tokens.state.max()]
    shown = [
        Table(f"Position {read}, through depth", _known(path.drop(columns=["position", "token"]))),
        Table(
            "Each token's last state",
            _known(last.drop(columns=["state", "output_prob"], errors="ignore")),
        ),
    ]
    if len(shares):
        note = "a9.h6 is head 6 of block 9, and m3 is block 3's MLP. The largest come first."
        shown.append(Table("Direct attribution", shares[["component", "logit"]], note))
    findings = list(_findings(path, shares, manifest))
    return Page("One prompt", findings, tables=shown, view=_view(tables, shares, manifest))


def _known(table: pd.DataFrame) -> pd.DataFrame:
    return table.dropna(axis="columns", how="all")


def _quoted(token: str) -> str:
    return f"“{printable(token)}”"


def _question(manifest: Mapping[str, Any]) -> str:
    right, wrong = (", ".join(map(_quoted, side)) for side in manifest["answers"])
    return f"{right} over {wrong}" if wrong else right


def _findings(
    path: pd.DataFrame, shares: pd.DataFrame, manifest: Mapping[str, Any]
) -> Iterator[str]:
    end = path.iloc[-1]
    where = f"At {_quoted(end.token)} (position {end.position})"
    if pd.notna(end.top_prob):
        settled = path.state[(path.top == end.top)[::-1].cummin()[::-1]].min()
        yield (
            f"{where} the model predicts {_quoted(end.top)} with {end.top_prob:.1%}, and the lens "
            f"ranks it first from state {settled} on."
        )
    elif pd.notna(end.identity):
        yield f"{where}, identity goes from {path.identity.iloc[0]:.2f} to {end.identity:.2f}."
    if "answers" in manifest:
        sentence = (
            f"At position {manifest['read']}, the logit of {_question(manifest)} is "
            f"{manifest['logit_diff']:.2f}."
        )
        parts = shares[shares.layer.notna()]
        sides = {"adds": parts[parts.logit > 0], "removes": parts[parts.logit < 0]}
        most = " and ".join(
            f"{component_name(name)} {verb} most ({abs(logit):.2f})"
            for verb, some in sides.items()
            for name, logit in some[["component", "logit"]].head(1).to_numpy()
        )
        yield f"{sentence} Of the heads and MLPs, {most}." if most else sentence


def _view(
    tables: Mapping[str, pd.DataFrame], shares: pd.DataFrame, manifest: Mapping[str, Any]
) -> View:
    tokens, text = tables["tokens"], tables["text"]
    every = sorted(set(tokens.position))
    positions, last = every[-MOST_TOKENS:], int(tokens.state.max())
    projections = {c: (c.replace("_", " ", 1), "") for c in tokens if c.startswith("projection")}
    measures = [
        {"name": name, "label": printable(label), "scale": scale}
        | {
            "values": view_numbers(
                tokens.pivot(index="position", columns="state", values=name).loc[positions]
            )
        }
        for name, (label, scale) in (_MEASURES | projections).items()
        if name in tokens and tokens[name].notna().any()
    ]
    best = tables["predictions"][tables["predictions"].position.isin(positions)]
    word, words = pd.factorize(best.token)
    predictions: dict[int, list[list[Any]]] = {p: [[] for _ in range(last + 1)] for p in positions}
    for position, state, *pair in zip(
        best.position, best.state, word.tolist(), view_numbers(best.prob), strict=True
    ):
        predictions[position][state].append(pair)
    shown = text.token.mask(text.span == "image", "▪")
    data = {
        "text": list(map(printable, shown)),
        "running": running_text(shown),
        "generated": text.position[text.span == "generated"].tolist(),
        "positions": positions,
        "read": manifest["read"],
        "states": ["embed 0", *map(str, range(1, last)), f"final {last}"],
        "measures": measures,
        "words": list(map(printable, words)),
        "predictions": list(predictions.values()),
        "attention": _attention(tables["attention"], positions),
        "attribution": _largest(shares),
    }
    if len(shares):
        where = f"{_question(manifest)} at position {manifest['read']}"
        data["question"] = f"{where}: {shares.logit.sum():.2f} in all."
    note = "Click a cell or a token, or move with Tab and the arrow keys."
    if data["generated"]:
        note += " Generated tokens are in italics."
    if len(positions) < len(every):
        note += (
            f" The grid has the last {len(positions)} of {len(every)} tokens; the tables have all, "
            "and positions= chooses others."
        )
    return View("look", data, note, height=760 + 20 * last)


def _largest(shares: pd.DataFrame) -> list[dict[str, Any]]:
    rows = shares.head(_MOST_COMPONENTS).astype(object)
    listed: list[dict[str, Any]] = rows.where(rows.notna(), None).to_dict("records")
    if len(rest := shares.logit.iloc[_MOST_COMPONENTS:]):
        listed.append(
            {"component": f"{len(rest)} more", "logit": rest.sum(), "layer": None, "head": None}
        )
    return listed


def _attention(table: pd.DataFrame, positions: list[int]) -> dict[int, list[dict[int, list[int]]]]:
    """By block, head and position: each key, followed by its weight in thousandths."""
    heads = table.groupby("layer")["head"].max()
    found: dict[int, Any] = {layer: [{} for _ in range(most + 1)] for layer, most in heads.items()}
    table = table[table.position.isin(positions) & (table.weight > 0.0005)]
    pairs = np.stack([table.key, (1000 * table.weight).round()], 1).astype(int)
    for (layer, head, position), at in table.groupby(["layer", "head", "position"]).indices.items():
        found[layer][head][int(position)] = pairs[at].ravel().tolist()
    return found
