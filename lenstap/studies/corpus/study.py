"""Anisotropy, contextuality and half-lives over a whole corpus, in one stream."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lenstap.core import ranks
from lenstap.core.errors import InputError, require_count
from lenstap.core.result import digest
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.running import cpu_by_default
from lenstap.instrument.store.run import Run
from lenstap.interventions.engine.journal import make_folder
from lenstap.probes.formulas import HALF_LIFE_THRESHOLD
from lenstap.readers.corpus import as_corpus
from lenstap.studies.corpus.probes import Passes, Survey, by_state, half_lives
from lenstap.studies.corpus.result import CorpusResult, Readings, corpus_result
from lenstap.studies.corpus.streams import Audience, Stored, Texts
from lenstap.studies.corpus.tally import Tally

# Raise this when saved totals come to mean something else: old ones are then left unread.
_FORMAT = 1


@cpu_by_default()
def corpus(
    model: Any,
    texts: str | os.PathLike[str] | Iterable[Any] | None = None,
    *,
    tokenizer: Any = None,
    length: int | None = None,
    concatenate: bool = False,
    max_tokens: int | None = None,
    batch_tokens: int = 2048,
    threshold: float = HALF_LIFE_THRESHOLD,
    bos: bool | None = None,
    seed: int = 0,
    columns: Mapping[str, str] | None = None,
    memory_mb: float | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    split_ranks: bool = False,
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
        columns: Another name for the table's text column, as in {"text": "body"}.
        memory_mb: What the probes may take, 2,000 by default. With less than their tables need,
            the corpus is read several times, for some states each. The results are the same.
        checkpoint: A folder for the totals so far. The same call resumes from it.
        split_ranks: Share the batches among torch.distributed's ranks, which must all call this.
    """
    require_count("seed", seed, least=0)
    stream: Texts | Stored
    if isinstance(model, Run):
        if concatenate or any(x is not None for x in (texts, length, max_tokens, bos, columns)):
            raise InputError(
                "a stored run has its own tokens, so it takes no texts, length, concatenate, "
                "max_tokens, bos or columns"
            )
        stream = Stored(model, tokenizer)
    elif texts is None:
        raise InputError("give texts, as a path or a list, or a stored run in place of the model")
    else:
        batching = {
            "concatenate": concatenate,
            "max_tokens": max_tokens,
            "batch_tokens": batch_tokens,
        }
        read = as_corpus(texts, columns=columns)
        stream = Texts(Anatomy.of(model), read, tokenizer, length=length, bos=bos, **batching)

    passes = Passes(stream.states, stream.d_model, stream.slots, stream.tokenizer, memory_mb)
    folder = None
    if checkpoint is not None:
        name = digest([_FORMAT, stream.identity(), float(threshold), int(seed)])[:24]
        folder = make_folder(Path(checkpoint).expanduser() / name)
    readings = _Study(stream, folder, split_ranks, progress).read(passes, threshold, seed)
    manifest = stream.manifest(threshold=threshold, seed=seed)
    caveats = list(stream.caveats())
    return corpus_result(
        readings, stream.tokenizer, manifest, stream.states, stream.n_tokens, caveats
    )


@dataclass(frozen=True)
class _Study:
    stream: Texts | Stored
    folder: Path | None
    split_ranks: bool
    progress: bool

    def read(self, passes: Passes, threshold: float, seed: int) -> Readings:
        across_states = half_lives(self.stream.tokenizer, threshold)
        survey = Survey()
        survey.working_bytes = passes.working_bytes
        (survey,) = self._show([(survey, self.stream.states)], "baseline", survey=True)
        each_state = by_state(survey.baseline(), survey.has_embeddings, seed)
        readings, count = Readings(), len(passes.groups)
        audiences = passes.audiences(each_state, across_states if survey.has_embeddings else {})
        for number in range(1, count + 1):
            label = "corpus" if count == 1 else f"pass {number} of {count}"
            # Nothing may name a pass's probes while the next pass fills its own.
            readings.add(self._show(next(audiences), label, survey=False))
        return readings

    def _show(self, audience: Audience, label: str, *, survey: bool) -> list[Any]:
        """The probes, once they hold the whole stream."""
        states = audience[0][1]
        name = label if survey else f"states-{states[0]}-{states[-1]}"
        file = None if self.folder is None else self.folder / f"{name}.npz"
        tally = Tally([probe for probe, _ in audience], file, split_ranks=self.split_ranks)
        bar = {"desc": label, "disable": not self.progress or ranks.rank() > 0}
        self.stream.show(audience, tally, bar, survey=survey)
        return tally.whole()
