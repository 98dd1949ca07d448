"""Each head's and MLP's share of the drift, and the tokens that the main heads draw on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from tqdm.auto import tqdm

from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.running import reads_whole_prompt
from lenstap.instrument.model.sites import block_site, find_site, sites_of_kind
from lenstap.instrument.model.weights import project
from lenstap.instrument.text.encoding import spell
from lenstap.probes import formulas
from lenstap.probes.attribution import head_writes, identity_reader, separation_reader
from lenstap.probes.last_step import AffineNorm
from lenstap.probes.separations import cosine_separation
from lenstap.readers.contexts import Contexts
from lenstap.studies.contexts import Target
from lenstap.studies.drift.trajectories import Trajectories, labelled_words
from lenstap.studies.drift.word_batch import word_batches

#: Sources are listed for this many heads of each word and measure, and this many tokens of each.
TOP_HEADS, TOP_SOURCES = 3, 8
_TOKENS_AT_ONCE = 64
_KINDS = ("head", "attn_out", "mlp_out", "pattern")
_ATTRIBUTION = ["word", "state", "layer", "component", "head", "identity", "separation", "n"]
_SOURCES = ["id", "word", "sense", "measure", "layer", "head", "position", "token", "attention"]
Component = tuple[str, int | None]


@dataclass(frozen=True, eq=False)
class Writes:
    """What heads and MLPs write at each pooled token, as far as the architecture exposes it."""

    #: The target that each token belongs to, and its weight in the pooling.
    owner: Tensor
    weight: Tensor
    #: By (kind of site, layer), in the model's dtype on the CPU.
    values: dict[tuple[str, int], Tensor]
    #: The device that each of those was on.
    devices: dict[tuple[str, int], torch.device]
    #: By (target, layer): the word's attention to each position, [heads, length].
    patterns: dict[tuple[int, int], Tensor]


def _read_writes(
    anatomy: Anatomy, targets: Sequence[Target], pooling: str, progress: bool
) -> Writes:
    kinds = (*_KINDS, "resid_pre", "resid_mid") if anatomy.post_norm else _KINDS
    sites = {site.name: site for kind in kinds for site in sites_of_kind(anatomy, kind)}
    batches = list(word_batches(anatomy, targets, pooling))
    parts: dict[tuple[str, int], list[Tensor]] = {}
    devices, patterns = {}, {}
    for batch in tqdm(batches, desc="Heads and MLPs", unit="batch", disable=not progress):
        for name, tokens in batch.read(sites, missing_ok=True).items():
            kind, layer = key = sites[name].kind, sites[name].layer
            if kind != "pattern":
                parts.setdefault(key, []).append(tokens.cpu())
                devices[key] = tokens.device
                continue
            pooled = batch.pool(tokens.flatten(1)).unflatten(1, tokens.shape[1:])
            for index, pattern in zip(batch.indices, pooled, strict=True):
                patterns[index, layer] = pattern[:, : len(targets[index].token_ids)]
    return Writes(
        torch.cat([torch.tensor(batch.indices)[batch.row] for batch in batches]),
        torch.cat([batch.weight for batch in batches]),
        {key: torch.cat(tensors) for key, tensors in parts.items() if len(tensors) == len(batches)},
        devices,
        patterns,
    )


def component_tables(
    anatomy: Anatomy,
    tokenizer: Any,
    paths: Trajectories,
    indices: Sequence[int],
    pooling: str,
    progress: bool,
) -> dict[str, pd.DataFrame]:
    if not indices:
        return {}
    writes = _read_writes(anatomy, [paths.targets[index] for index in indices], pooling, progress)
    shares = _attribution_table(anatomy, paths, indices, writes)
    return {
        "attribution": shares,
        "sources": _sources_table(tokenizer, paths, indices, writes, shares),
    }


def _attribution_table(
    anatomy: Anatomy, paths: Trajectories, indices: Sequence[int], writes: Writes
) -> pd.DataFrame:
    """Each component's share of the change in a word's identity and separation, by state."""
    contexts, groups = paths.contexts.subset(indices), paths.groups[indices]
    rows: list[tuple[object, ...]] = []
    embedding, words = paths.embedding[indices], contexts.by_word()
    for layer in range(anatomy.n_layers):
        before, after = paths.states[layer : layer + 2, indices].double()
        readers = _readers(contexts, groups, before, after, embedding)
        components, shares = _shares(anatomy, layer, writes, readers)
        whole = (readers * (after - before)).sum(-1, keepdim=True)
        shares = torch.cat([shares, whole - shares.sum(-1, keepdim=True)], -1)
        for word, members in words.items():
            identity, separation = shares[0, members].mean(0), shares[1, members].sum(0)
            rows += [
                (word, layer + 1, layer, *component, float(a), float(b), len(members))
                for component, a, b in zip(
                    [*components, ("other", None)], identity, separation, strict=True
                )
            ]
    ends = paths.states[-2:, indices].double()
    identities = formulas.identity(ends, embedding).diff(dim=0)[0]
    changes = {
        word: cosine_separation(ends[1, members], senses, groups[members]).separation
        - cosine_separation(ends[0, members], senses, groups[members]).separation
        for word, members, senses in labelled_words(contexts)
    }
    for word, members in words.items():
        change = (float(identities[members].mean()), changes.get(word, torch.nan))
        rows.append((word, paths.n_states - 1, None, "final_norm", None, *change, len(members)))
    table = pd.DataFrame(rows, columns=_ATTRIBUTION).astype({"layer": "Int64", "head": "Int64"})
    order = table["word"].map({word: number for number, word in enumerate(words)})
    return paths.name_sites(table.iloc[order.argsort(kind="stable")].reset_index(drop=True))


def _sources_table(
    tokenizer: Any,
    paths: Trajectories,
    indices: Sequence[int],
    writes: Writes,
    attribution: pd.DataFrame,
) -> pd.DataFrame:
    """The tokens attended to by the heads that add most separation, or remove most identity."""
    heads, rows = attribution[attribution["component"] == "head"], []
    contexts = paths.contexts.subset(indices)
    words = contexts.by_word()
    for word, own in heads.groupby("word", sort=False):
        main = {
            "separation": own[own["separation"] > 0].nlargest(TOP_HEADS, "separation"),
            "identity": own[own["identity"] < 0].nsmallest(TOP_HEADS, "identity"),
        }
        chosen = [
            (measure, int(layer), int(head))
            for measure, top in main.items()
            for layer, head in top[["layer", "head"]].to_numpy()
        ]
        for member in words[word]:
            context, target = contexts[member], paths.targets[indices[member]]
            for measure, layer, head in chosen:
                if (pattern := writes.patterns.get((member, layer))) is not None:
                    top = pattern[head].topk(min(TOP_SOURCES, pattern.shape[1]))
                    about = (context.id, word, context.sense, measure, layer, head)
                    rows += [
                        (*about, position, target.token_ids[position], weight)
                        for position, weight in sorted(
                            zip(top.indices.tolist(), top.values.tolist(), strict=True)
                        )
                    ]
    table = pd.DataFrame(rows, columns=_SOURCES)
    spans = {paths.contexts[i].id: paths.targets[i] for i in indices}
    places = zip(table["id"], table["position"], strict=True)
    in_word = [spans[name].first <= position <= spans[name].last for name, position in places]
    return table.assign(
        token=spell(tokenizer, table["token"]),
        in_word=np.array(in_word, bool),
        n_positions=np.array([len(spans[name].token_ids) for name in table["id"]], int),
    )


def _readers(
    contexts: Contexts, groups: Tensor, before: Tensor, after: Tensor, embedding: Tensor
) -> Tensor:
    """[2, n, d]: vectors whose product with a write is its share of identity, and of separation."""
    separation, words = torch.full_like(before, torch.nan), contexts.by_word()
    for word, members, senses in labelled_words(contexts):
        separation[words[word]] = 0  # Unlabelled contexts take no part.
        separation[members] = separation_reader(
            before[members], after[members], senses, groups[members]
        )
    return torch.stack([identity_reader(before, after, embedding), separation])


def _shares(
    anatomy: Anatomy, layer: int, writes: Writes, readers: Tensor
) -> tuple[list[Component], Tensor]:
    """The block's components, and their shares as [2, n, components]."""
    parts, components = [], []
    for tokens in torch.arange(len(writes.owner)).split(_TOKENS_AT_ONCE):
        written = written_by(anatomy, layer, writes, tokens)
        if not written:
            return [], readers[..., :0]
        components = list(written)
        weighted = torch.stack(list(written.values()), 1) * writes.weight[tokens, None, None]
        parts.append(torch.einsum("tkd,rtd->rtk", weighted, readers[:, writes.owner[tokens]]))
    shares = readers.new_zeros(*readers.shape[:2], len(components))
    return components, shares.index_add_(1, writes.owner, torch.cat(parts, 1))


def written_by(
    anatomy: Anatomy, layer: int, writes: Writes, tokens: Tensor
) -> dict[Component, Tensor]:
    """What each component adds to the residual stream, [tokens, d]."""
    written: dict[Component, Tensor] = {}
    if ("attn_out", layer) in writes.values:
        attention = writes.values["attn_out", layer][tokens].double()
        heads = _heads(anatomy, layer, writes, tokens)
        if heads is None:
            written["attention", None] = attention
        else:
            written |= {("head", head): heads[:, head] for head in range(heads.shape[1])}
            written["attention_bias", None] = attention - heads.sum(1)
    if ("mlp_out", layer) in writes.values:
        written["mlp", None] = writes.values["mlp_out", layer][tokens].double()
    if anatomy.post_norm:
        return _through_norms(anatomy, layer, writes, tokens, written)
    return {name: v for name, v in written.items() if v.shape[-1] == anatomy.d_model}


def _through_norms(
    anatomy: Anatomy, layer: int, writes: Writes, tokens: Tensor, written: dict[Component, Tensor]
) -> dict[Component, Tensor]:
    """In a post-norm block, attention's output passes both norms and the MLP's the second."""
    for name, stream, added in (("ln1", "resid_pre", "attn_out"), ("ln2", "resid_mid", "mlp_out")):
        if not {(stream, layer), (added, layer)} <= set(writes.values):
            return {}
        whole = writes.values[stream, layer][tokens] + writes.values[added, layer][tokens]
        like = whole.to(writes.devices[added, layer])
        if (norm := AffineNorm.of(anatomy.blocks[layer].parts.get(name), like)) is None:
            return {}
        for part, vectors in written.items():
            if name == "ln2" or part[0] != "mlp":
                written[part] = norm.normalise(vectors, whole) * norm.gain
    return written


def _heads(anatomy: Anatomy, layer: int, writes: Writes, tokens: Tensor) -> Tensor | None:
    block, key = anatomy.blocks[layer], ("head", layer)
    # An activated adapter is switched on by the model's own call, so its mixer cannot run alone.
    if block.head_mixer is None or key not in writes.values or reads_whole_prompt(anatomy):
        return None
    z = writes.values[key][tokens].to(writes.devices[key])
    heads = head_writes(block.head_mixer, z)
    scale = find_site(anatomy, block_site("attn_out", layer)).scale
    if block.attention_writer is block.head_mixer:
        return heads * scale
    # Gemma 2 and OLMo 2 put a norm between the heads and the residual stream.
    mixed = project(block.head_mixer, z.flatten(1)[None])[0]
    norm = AffineNorm.of(block.attention_writer, mixed)
    return None if norm is None else norm.normalise(heads, mixed[:, None]) * norm.gain * scale
