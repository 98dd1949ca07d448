"""What ordinary tokens look like: the yardstick for adjusted and z-scored measures."""

import random
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import islice
from typing import Any

import pandas as pd
import torch
from tqdm.auto import tqdm

from lenstap.core.errors import InputError
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.running import run_trunk
from lenstap.instrument.text.batching import by_length, collate
from lenstap.instrument.text.encoding import encode_with_offsets
from lenstap.instrument.text.prompts import Prompt
from lenstap.instrument.watch.watch import watch
from lenstap.probes.baseline import Baseline, Moments
from lenstap.readers.corpus import Corpus
from lenstap.studies.contexts import Target
from lenstap.studies.drift.settings import Settings
from lenstap.studies.drift.word_batch import BATCH_TOKENS

_LONGEST = 128
# Far above the usual 4, so that a book on one line is not tokenised whole.
_CHARACTERS_A_TOKEN = 16
#: A prompt, and the positions that are left out.
Sample = tuple[Prompt, set[int]]


def ordinary_tokens(
    anatomy: Anatomy,
    tokenizer: Any,
    corpus: Corpus | None,
    targets: Sequence[Target],
    bos: bool | None,
    chosen: Settings,
) -> tuple[str, list[Sample]]:
    """Sample the openings of the corpus's texts, or else the study's. Also names the source."""
    generator, tokens = random.Random(chosen.seed), chosen.baseline_tokens
    if corpus is None:
        distinct = list(dict.fromkeys(targets))
        generator.shuffle(distinct)
        own = (
            _opening(t.prompt, _LONGEST, t.closing, range(t.first, t.last + 1)) for t in distinct
        )
        return "the other tokens of the texts", _enough(own, tokens)
    order = generator.sample(range(len(corpus)), min(len(corpus), tokens))
    texts: dict[int, Any] = dict.fromkeys(order, "")
    for index, text in enumerate(islice(corpus, max(order) + 1)):
        if index in texts:
            texts[index] = text[: _LONGEST * _CHARACTERS_A_TOKEN] if isinstance(text, str) else text
    longest = min(_LONGEST, anatomy.context_length or _LONGEST)
    encode = partial(encode_with_offsets, tokenizer, bos=bos, bidirectional=not anatomy.causal)
    openings = (
        _opening(Prompt(tuple(e.token_ids)), longest, e.closing)
        for e in map(encode, texts.values())
    )
    return f"the texts of {corpus.name}", _enough(openings, tokens)


def _opening(prompt: Prompt, longest: int, closing: int, word: Iterable[int] = ()) -> Sample:
    """Cut a text to `longest` tokens. Closing tokens are kept, but left out like the word.

    A prompt with an image stays whole, and the image is left out.
    """
    end = len(prompt) - closing
    kept = end if prompt.media else min(end, longest - closing)
    left_out = {*(position for position in word if position < kept), *range(kept, kept + closing)}
    return prompt.spliced(kept, end), left_out.union(prompt.spans.get("image", ()))


def measure_baseline(
    anatomy: Anatomy, samples: Sequence[Sample], progress: bool
) -> tuple[Baseline, pd.DataFrame]:
    """The samples' mean, spread and anisotropy by state. NaN from fewer than two tokens."""
    moments = Moments()
    batches = list(by_length([len(prompt) for prompt, _ in samples], BATCH_TOKENS))
    # Before the watch opens, since a prompt's first batch may run the vision tower.
    inputs = [collate(anatomy, [samples[index][0] for index in indices]) for indices in batches]
    if batches:
        with watch(anatomy, moments) as watching:
            bar = tqdm(batches, desc="Baseline", unit="batch", disable=not progress)
            for indices, batch in zip(bar, inputs, strict=True):
                wanted = torch.ones(batch["input_ids"].shape, dtype=torch.bool)
                for row, index in enumerate(indices):
                    wanted[row, list(samples[index][1])] = False
                watching.select(wanted)
                run_trunk(anatomy, **batch)
    table = moments.compute()[["state", "site", "anisotropy", "n"]]
    try:
        return moments.baseline(), table
    except InputError:
        blank = torch.full((anatomy.n_states, anatomy.d_model), torch.nan, dtype=torch.float64)
        return Baseline(tuple(range(anatomy.n_states)), blank[:, 0], blank, blank), table[:0]


def _enough(samples: Iterable[Sample], tokens: int) -> list[Sample]:
    kept = []
    for prompt, left_out in samples:
        if count := sum(position not in left_out for position in range(1, len(prompt))):
            kept.append((prompt, left_out))
            tokens -= count
        if tokens <= 0:
            break
    return kept
