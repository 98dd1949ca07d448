"""Anisotropy, contextuality and half-lives over a whole corpus, in one stream."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

from lenstap.core import ranks
from lenstap.core.errors import InputError, require_count
from lenstap.instrument.model.running import entry_point
from lenstap.instrument.store.run import Run
from lenstap.interventions.engine.execution import Execution, ExecutionOptions, execution_options
from lenstap.probes.formulas import HALF_LIFE_THRESHOLD
from lenstap.probes.probe import Probe
from lenstap.readers.corpus import as_corpus
from lenstap.studies.corpus.probes import Passes, Survey, by_state, half_lives
from lenstap.studies.corpus.result import CorpusResult, ProbeTables, corpus_result
from lenstap.studies.corpus.rotation import Rotation
from lenstap.studies.corpus.tally import Tally
from lenstap.studies.sources import BATCH_TOKENS, Audience, LiveSource, StoredSource

# Raise this when saved totals come to mean something else: old ones are then left unread.
_FORMAT = 1


@execution_options("memory_mb", "checkpoint", "split_ranks", "progress")
@entry_point
def corpus(
    model: Any,
    texts: str | os.PathLike[str] | Iterable[Any] | None = None,
    *,
    tokenizer: Any = None,
    length: int | None = None,
    concatenate: bool = False,
    max_tokens: int | None = None,
    batch_tokens: int = BATCH_TOKENS,
    threshold: float = HALF_LIFE_THRESHOLD,
    bos: bool | None = None,
    seed: int = 0,
    columns: Mapping[str, str] | None = None,
    rotation: bool = False,
    **options: Unpack[ExecutionOptions],
) -> CorpusResult:
    """Run the corpus probes over a file or a list of texts, or over a stored run.

        lt.corpus(model, "valid.txt").anisotropy
        lt.corpus(lt.load("runs/a")).half_life

    Args:
        length: The longest sequence; a longer text goes on in the next. 256 by default.
        concatenate: Run the texts together and cut them into sequences of `length`.
        max_tokens: Read only the first tokens of the corpus.
        threshold: Identity below this marks a token's half-life.
        columns: Another name for the table's text column, as in {"text": "body"}.
        rotation: Also fit maps from each state back to the token's embedding, and test them on
            other texts. This takes one more pass.
        memory_mb: What the probes may take, 2,000 by default. With less than their tables need,
            the corpus is read several times, for some states each. The results are the same.
    """
    require_count("seed", seed, least=0)
    how = Execution(**options)
    source: LiveSource | StoredSource
    if isinstance(model, Run):
        if concatenate or any(x is not None for x in (texts, length, max_tokens, bos, columns)):
            raise InputError(
                "a stored run has its own tokens, so it takes no texts, length, concatenate, "
                "max_tokens, bos or columns"
            )
        if rotation:
            raise InputError("rotation needs the whole embedding table, which a stored run lacks")
        source = StoredSource(model, tokenizer)
    elif texts is None:
        raise InputError("give texts, as a path or a list, or a stored run in place of the model")
    else:
        source = LiveSource.of(
            model,
            as_corpus(texts, columns=columns),
            tokenizer,
            length=length,
            bos=bos,
            concatenate=concatenate,
            max_tokens=max_tokens,
            batch_tokens=batch_tokens,
        )

    passes = Passes(source.states, source.d_model, source.slots, source.tokenizer, how.memory_mb)
    maps = None
    if rotation and isinstance(source, LiveSource):
        maps = Rotation(source, how.memory_mb, seed)
    folder = None
    if how.folder or how.split_ranks:
        folder = how.journal(None).folder([_FORMAT, source.identity(), float(threshold), int(seed)])
    feeder = Feeder(how, folder)
    measured = _measure(source, feeder, passes, threshold, seed)
    manifest = source.manifest(baseline=True, threshold=threshold, seed=seed)
    return corpus_result(source, manifest, measured, maps.table(feeder.fill) if maps else None)


@dataclass(frozen=True)
class Feeder:
    """Shows a source to probes, sharing the work among ranks and saving it as it goes."""

    how: Execution
    folder: Path | None = None

    def show(self, source: LiveSource | StoredSource, audience: Audience, stage: str) -> list[Any]:
        """The probes, once they hold the whole stream."""
        states = audience[0][1]
        name = stage if stage == "baseline" else f"{stage}-{states[0]}-{states[-1]}"
        file = self.folder and self.folder / f"{name}.npz"
        tally = Tally([probe for probe, _ in audience], file, split_ranks=self.how.split_ranks)
        quiet = not self.how.progress or ranks.rank() > 0
        units: Iterable[Any] = source.units(opening=stage == "baseline", desc=name, disable=quiet)
        source.feed(audience, tally.own_share(units))
        return tally.whole()

    def fill(
        self, source: LiveSource | StoredSource, probe: Probe, states: Sequence[int], stage: str
    ) -> Any:
        return self.show(source, [(probe, states)], stage)[0]


def _measure(
    source: LiveSource | StoredSource, feeder: Feeder, passes: Passes, threshold: float, seed: int
) -> ProbeTables:
    across_states = half_lives(source.tokenizer, threshold)
    survey = Survey()
    survey.working_bytes = passes.working_bytes
    survey = feeder.fill(source, survey, source.states, "baseline")
    each_state, measured = by_state(survey.baseline(), survey.has_embeddings, seed), ProbeTables()
    audiences = passes.audiences(each_state, across_states if survey.has_embeddings else {})
    for _ in passes.groups:
        # Nothing may name a pass's probes while the next pass fills its own.
        measured.add(feeder.show(source, next(audiences), "states"))
    return measured
