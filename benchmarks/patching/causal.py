"""The causal test on contexts of 32 tokens, beside TransformerLens's interchange hook.

The peer gets lenstap's pairs and folds for nothing, batches every patch of a state, unembeds only
the last token, and is spared state 0 and strength 0, where nothing changes.
"""

import random
from functools import partial
from typing import Any

import pandas as pd
import torch
from torch import Tensor
from transformer_lens.tools.analysis import interchange

import lenstap as lt
from benchmarks.patching.setting import WORDS, Setting
from benchmarks.timing import interleave

CONTRAST = {"a": " John", "b": " Mary"}
# Their directions are random, so the two libraries draw different ones.
_CONTROLS = ("random", "shuffled")
_OTHER_STRENGTHS = (-1, -0.5, 0.5, 1.5, 2)


def contexts(count: int) -> pd.DataFrame:
    words = random.Random(0)
    texts = ["".join(f" {w}" for w in words.choices(WORDS, k=31)) + " light" for _ in range(count)]
    senses = ["a", "b"] * (count // 2)
    return pd.DataFrame({"id": range(count), "text": texts, "word": "light", "sense": senses})


def report(setting: Setting) -> None:
    table = contexts(16)
    ours = partial(lt.causal, setting.plain, table, contrast=CONTRAST, placebos=False)
    pairs = ours().causal_pairs
    tokens = setting.ids(list(table.text))
    assert tokens.shape[1] == 32
    setting.bridge(tokens)
    answers = setting.ids(list(CONTRAST.values()))[:, 0]
    theirs = partial(_interchange, setting.bridge, tokens, answers, pairs)
    timings = interleave(
        {"lenstap": ours, "TransformerLens": theirs}, repeats=setting.repeats, warmups=0
    )
    print(timings.table("lenstap"))
    result = timings.values["lenstap"]
    effects = pd.concat(
        [result.effects.assign(strength=1), result.dose.assign(intervention="sense")]
    )
    both = timings.values["TransformerLens"].merge(effects)
    both = both[~both.intervention.isin(_CONTROLS)]
    print(
        f"Largest difference in {len(both)} effects of up to {both.effect.abs().max():.2f}: "
        f"{(both.effect - both.theirs).abs().max():.1e}"
    )


def _interchange(bridge: Any, tokens: Tensor, answers: Tensor, pairs: pd.DataFrame) -> pd.DataFrame:
    recipient, donor, fold = (
        torch.tensor(pairs[column].astype(int).tolist())
        for column in ("recipient", "donor", "fold")
    )
    sites = [f"blocks.{layer}.hook_out" for layer in range(bridge.cfg.n_layers)]
    sites.append("ln_final.hook_out")
    logits, cache = bridge.run_with_cache(tokens, names_filter=sites, logits_to_keep=1)
    logits, answers = logits[:, -1].cpu(), answers.cpu()
    donor_log_p = logits[donor].log_softmax(-1)

    def readouts(logits: Tensor) -> Tensor:
        contrast = logits[..., answers].diff()[..., 0] * (donor % 2 * 2 - 1)
        kl = (donor_log_p.exp() * (donor_log_p - logits.log_softmax(-1))).sum(-1)
        return torch.stack([contrast, -kl], dim=-1)

    rows = []
    for state, site in enumerate(sites, 1):
        values = _values(cache[site][:, -1].cpu(), recipient, donor, fold)
        sources = torch.cat(list(values.values()))
        patched = interchange.intervened_logits(
            bridge,
            site,
            lambda base, source: source,
            tokens[recipient].repeat(len(values), 1),
            sources,
            lambda batch: bridge(batch, logits_to_keep=1)[:, -1],
            positions=torch.full((len(sources),), 31),
            # Larger batches are slower on a CPU.
            batch_size=256 if tokens.is_cuda else 32,
        )
        change = readouts(patched.unflatten(0, (len(values), -1))) - readouts(logits[recipient])
        for variant, effects in zip(values, change.mean(1).tolist(), strict=True):
            rows += [(state, *variant, *e) for e in zip(("contrast", "kl"), effects, strict=True)]
    return pd.DataFrame(rows, columns=["state", "intervention", "strength", "readout", "theirs"])


def _values(
    states: Tensor, recipient: Tensor, donor: Tensor, fold: Tensor
) -> dict[tuple[str, float], Tensor]:
    """What each pair's recipient is set to, by intervention and strength."""
    values: dict[tuple[str, float], Tensor] = {}
    for held_out in fold.unique():
        here, fit = fold == held_out, recipient[fold != held_out]
        own, other = states[recipient[here]], states[donor[here]]
        labels = (fit % 2).tolist()
        basis = interchange.mean_difference_basis(states[fit], labels)
        shuffled = interchange.mean_difference_basis(
            states[fit], random.sample(labels, len(labels))
        )
        swap = partial(interchange.SubspaceInterchange, basis)
        stretch = (other.norm(dim=1) / own.norm(dim=1))[:, None]
        length = (swap()(own, other) - own).norm(dim=1, keepdim=True)
        made = {
            ("full", 1): other,
            ("rest", 1): swap()(other, own),
            ("erase", 1): swap()(own, states[fit].mean(0)),
            ("direction", 1): other / stretch,
            ("magnitude", 1): own * stretch,
            ("random", 1): own + length * torch.nn.functional.normalize(torch.randn_like(own)),
            ("shuffled", 1): interchange.SubspaceInterchange(shuffled)(own, other),
        } | {("sense", s): swap(s)(own, other) for s in (1, *_OTHER_STRENGTHS)}
        for variant, value in made.items():
            values.setdefault(variant, torch.empty(len(donor), states.shape[1]))[here] = value
    return values
