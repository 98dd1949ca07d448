"""Anisotropy, contextuality and half-lives over a whole corpus, in one stream."""

import os
from collections.abc import Iterable
from typing import Any

from tqdm.auto import tqdm
from transformers import AutoTokenizer

from lenstap.core.errors import InputError, require_count
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.provenance import make_manifest
from lenstap.instrument.model.running import evaluating
from lenstap.instrument.store.run import Run
from lenstap.instrument.text.encoding import tokenizer_for, uses_bos
from lenstap.instrument.text.stream import TokenBatch, row_length, token_batches
from lenstap.instrument.watch.watch import watch
from lenstap.probes.formulas import HALF_LIFE_THRESHOLD
from lenstap.readers.corpus import as_corpus
from lenstap.studies.corpus.probes import CorpusResult, Survey, corpus_probes, corpus_result

#: Z-scoring needs its statistics in advance, so this many tokens are read twice.
BASELINE_TOKENS = 4096
DEFAULT_LENGTH = 256


def corpus(
    model: Any,
    texts: str | os.PathLike[str] | Iterable[str] | None = None,
    *,
    tokenizer: Any = None,
    length: int | None = None,
    concatenate: bool = False,
    max_tokens: int | None = None,
    batch_tokens: int = 2048,
    threshold: float = HALF_LIFE_THRESHOLD,
    bos: bool | None = None,
    seed: int = 0,
    progress: bool = False,
) -> CorpusResult:
    """Run the corpus probes over a file or a list of texts, or over a stored run.

        lt.corpus(model, "valid.txt").anisotropy
        lt.corpus(lt.load("runs/a")).half_life

    Args:
        length: The longest sequence; a longer text goes on in the next. 256 by default.
        concatenate: Run the texts together and cut them into sequences of `length`.
        max_tokens: Read only the first tokens of the corpus.
        threshold: Identity below this marks a token's half-life.
    """
    require_count("seed", seed, least=0)
    if isinstance(model, Run):
        if concatenate or any(given is not None for given in (texts, length, max_tokens, bos)):
            raise InputError(
                "a stored run has its own tokens, so it takes no texts, length, concatenate, "
                "max_tokens or bos"
            )
        return _over_run(model, tokenizer or _local_tokenizer(model.model), threshold, seed)
    if texts is None:
        raise InputError("give texts, as a path or a list, or a stored run in place of the model")
    texts, anatomy = as_corpus(texts), Anatomy.of(model)
    tokenizer = tokenizer_for(model, tokenizer)
    length = row_length(anatomy, length, DEFAULT_LENGTH)
    bos = uses_bos(tokenizer, bos)
    settings: dict[str, Any] = {"length": length, "concatenate": concatenate, "bos": bos}

    def batches(limit: int | None) -> Iterable[TokenBatch]:
        return token_batches(
            texts.with_blanks(), tokenizer, batch_tokens=batch_tokens, max_tokens=limit, **settings
        )

    whole, survey, n_surveyed = batches(max_tokens), Survey(), 0
    with evaluating(model):
        with watch(model, survey):
            for batch in batches(min(BASELINE_TOKENS, max_tokens or BASELINE_TOKENS)):
                batch.run(anatomy)
                n_surveyed += batch.n_tokens
        probes = corpus_probes(survey, tokenizer, threshold=threshold, seed=seed)
        by_text = max_tokens is None and not concatenate
        total, unit = (len(texts), " texts") if by_text else (max_tokens, " tokens")
        bar = tqdm(total=total, unit=unit, desc="corpus", disable=not progress)
        with bar, watch(model, probes):
            for batch in whole:
                batch.run(anatomy)
                bar.update(batch.n_texts_read - bar.n if by_text else batch.n_tokens)

    manifest = make_manifest(
        anatomy, texts.digest, **settings, max_tokens=max_tokens, threshold=threshold, seed=seed
    ) | {"batch_tokens": batch_tokens, "baseline_tokens": n_surveyed}
    caveats = [f"{len(texts.skipped)} bad rows were skipped."] if texts.skipped else []
    if anatomy.dtype.itemsize < 4:
        caveats.append(f"The model ran in {manifest['dtype']}, which blurs cosines near 1.")
    return corpus_result(probes, tokenizer, manifest, caveats)


def _over_run(run: Run, tokenizer: Any, threshold: float, seed: int) -> CorpusResult:
    if not len(run):
        raise InputError(f"{run.path} holds no tokens")
    survey = Survey()
    run.feed(survey)
    probes = corpus_probes(survey, tokenizer, threshold=threshold, seed=seed)
    run.feed(probes)
    about = {"model": run.model, "n_layers": run.n_layers, "run": run.path.name}
    steps = run.steps.astype(int).to_numpy().tolist()
    manifest = make_manifest(None, steps, **about, threshold=threshold, seed=seed)
    caveats = []
    if len(run.stored_states) < run.n_layers + 2:
        caveats.append("The run holds only some states, so a half-life is the first among those.")
    return corpus_result(probes, tokenizer, manifest, caveats)


def _local_tokenizer(name: str) -> Any:
    """A name read from a stored run is no reason to go to the network."""
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            name, local_files_only=True, trust_remote_code=False
        )
    except (OSError, ValueError):
        return None
    return tokenizer if tokenizer("a", add_special_tokens=False)["input_ids"] else None
