"""Drift over training: the same contexts, measured again every so many steps."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn

from lenstap.core import private
from lenstap.core.devices import to_device
from lenstap.core.errors import InputError, require_choice, require_count
from lenstap.core.statistics import ALPHA
from lenstap.instrument.hooks.hooks import Hooks
from lenstap.instrument.hooks.reading import read_sites
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.provenance import make_manifest
from lenstap.instrument.model.running import cpu_by_default, require_head, run_trunk, undisturbed
from lenstap.instrument.model.sites import state_sites
from lenstap.instrument.text.batching import by_length, pad_for
from lenstap.instrument.text.encoding import uses_bos
from lenstap.instrument.text.loading import tokenizer_for
from lenstap.interventions.causal.verdicts import DRIVES
from lenstap.probes.formulas import context_with_others, identity
from lenstap.probes.separations import cosine_separation
from lenstap.probes.splitting import WindowsResult
from lenstap.studies.builtin import load_contexts
from lenstap.studies.causal.inputs import check_senses
from lenstap.studies.causal.study import causal as causal_test
from lenstap.studies.drift.separation import groups_of
from lenstap.studies.targets import locate_all

METRICS = ("identity", "context", "separation", "norm")
CAUSAL_METRICS = ("effect", "recovery")
_COLUMNS = ("step", "word", "state", "site", *METRICS)
_FROM_VERDICTS = ("effect", "low", "high", "recovery", "gap", "verdict", "by_construction")
# Small beside a training batch, whose optimizer state is in memory too.
_BATCH_TOKENS = 1024


class DriftTracker:
    """Measures fixed contexts as a model trains, and leaves its RNG, mode and gradients alone.

        tracker = lt.DriftTracker(model, "senses.csv", every=100)
        for step, batch in enumerate(loader):
            tracker.update(step)
            ...
        tracker.compute()

    Under FSDP2 every rank must call it at the same steps. An open watch does not see it.
    `causal` also runs `lt.causal` each time; give True, or a dict of its options.
    """

    def __init__(
        self,
        model: nn.Module,
        contexts: Any,
        *,
        every: int = 100,
        tokenizer: Any = None,
        bos: bool | None = None,
        causal: bool | Mapping[str, Any] = False,
        columns: Mapping[str, str] | None = None,
    ) -> None:
        require_count("every", every)
        self._every, self._given, self._anatomy = every, model, Anatomy.of(model)
        self._model = model if isinstance(model, nn.Module) else self._anatomy.model
        self._tokenizer = tokenizer_for(model, tokenizer)
        self._bos = uses_bos(self._tokenizer, bos, not self._anatomy.causal)
        self._contexts, self._targets = locate_all(
            self._anatomy, self._tokenizer, load_contexts(contexts, columns=columns), bos=bos
        )
        self._causal = None if causal is False else self._causal_options(causal, bos)
        self._tables: dict[int, pd.DataFrame] = {}
        self._caveats: tuple[str, ...] = ()

    def update(self, step: int) -> pd.DataFrame | None:
        """Measure if `step` is a multiple of `every` and has not been measured yet."""
        require_count("step", step, least=0)
        due = step % self._every == 0 and int(step) not in self._tables
        return self.measure(step) if due else None

    @cpu_by_default()
    def measure(self, step: int) -> pd.DataFrame:
        """Measure now, and file the rows under `step`."""
        require_count("step", step, least=0)
        with _unnoticed(self._model):
            table = pd.DataFrame(self._rows(int(step), self._word_vectors()))
            if self._causal is not None:
                table = table.merge(self._verdicts(self._causal), "left", on=["word", "state"])
                table[["separated", "used"]] = table[["separated", "used"]].astype("boolean")
        self._tables[int(step)] = table
        return table.copy()

    def merge(self, table: pd.DataFrame) -> None:
        """Take in the steps of another tracker's `compute()`, as when a run resumes."""
        if missing := [name for name in _COLUMNS if name not in table]:
            raise InputError(f"expected a tracker's table; this one has no column {missing[0]!r}")
        for step in table["step"].unique():
            self._tables[int(step)] = table[table["step"] == step].copy()

    def compute(self) -> pd.DataFrame:
        """step, word, state, site, and the means of identity, context, separation and norm.

        The causal test adds `separated`, `used`, and the main columns of its verdicts.
        """
        tables = [self._tables[step] for step in sorted(self._tables)]
        return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame(columns=_COLUMNS)

    def result(self, *, value: str = "separation") -> WindowsResult:
        """For `lt.save`, which draws one of the measures as state against step."""
        require_choice("value", value, METRICS + (() if self._causal is None else CAUSAL_METRICS))
        if not self._tables:
            raise InputError("the tracker has measured nothing yet: call update(step)")
        manifest = make_manifest(
            self._anatomy,
            self._contexts.records(),
            value=value,
            keys=["word"],
            steps=None,
            bos=self._bos,
            marked=self._contexts.marked,
        )
        caveats = tuple(dict.fromkeys([*self._contexts.notes, *self._caveats]))
        return WindowsResult(windows=self.compute(), manifest=manifest, caveats=caveats)

    def _causal_options(self, given: object, bos: bool | None) -> dict[str, Any]:
        """What can be refused is refused now, and not some way into the run."""
        options = {} if given is True else given
        known = set(inspect.signature(causal_test).parameters) - {"model", "contexts"}
        if not isinstance(options, Mapping) or not set(options) <= known:
            raise InputError(f"causal takes True or a dict of {sorted(known)}; got {given!r}")
        check_senses(self._contexts, options.get("contrast"), skip_bad_rows=False)
        require_head(self._anatomy)
        self._require_testable()
        return {"tokenizer": self._tokenizer, "bos": bos, "detail": False, **options}

    def _require_testable(self) -> None:
        if self._anatomy.needs_wrapper:
            raise InputError(self._anatomy.needs_wrapper)
        if any(map(private.is_sharded, self._model.modules())):
            raise InputError(
                "the causal test needs whole weights, and FSDP shards them; track without "
                "causal=, and give the saved checkpoints to lt.compare"
            )

    def _verdicts(self, options: dict[str, Any]) -> pd.DataFrame:
        self._require_testable()  # A trainer may have sharded the model since.
        result = causal_test(self._given, self._contexts, **options)
        self._caveats, verdicts = result.caveats, result.verdicts
        return verdicts[["word", "state"]].assign(
            separated=verdicts["separation_p"] < ALPHA,
            used=(verdicts["verdict"] == DRIVES) & ~verdicts["by_construction"],
            **{name: verdicts[name] for name in _FROM_VERDICTS},
        )

    def _word_vectors(self) -> Tensor:
        one_way = self._anatomy.causal
        prompts = [t.through_word if one_way else t.token_ids for t in self._targets]
        batches = list(by_length(list(map(len, prompts)), _BATCH_TOKENS))
        parts = [
            self._read([prompts[i] for i in batch], [self._targets[i].last for i in batch])
            for batch in batches
        ]
        return torch.cat(parts)[torch.tensor(list(chain(*batches))).argsort()]

    def _read(self, prompts: Sequence[Sequence[int]], positions: Sequence[int]) -> Tensor:
        """[prompts, 1 + states, d_model] on the CPU: the embedding, and then each state."""
        anatomy, looked_up = self._anatomy, list[Tensor]()
        token_ids, mask = pad_for(anatomy, prompts)
        # Counted from the end, since a soft prompt adds slots at the start.
        at = torch.arange(len(prompts)), torch.tensor(positions) - mask.shape[1]

        def keep(_: object, output: Tensor) -> None:
            looked_up.append(output[tuple(to_device(index, output.device) for index in at)])

        with Hooks() as hooks:
            # Read from a call, since FSDP2 holds only a shard of the table between calls.
            hooks.after(anatomy.embedding, keep)
            forward = partial(_forward, self._model, anatomy, token_ids, mask)
            states = list(read_sites(anatomy, range(anatomy.n_states), forward, at).values())
        embedding = looked_up[-1]
        if embedding.shape != states[0].shape:  # An embedding table may be narrower.
            embedding = torch.full_like(states[0], torch.nan)
        return torch.stack([each.cpu().float() for each in (embedding, *states)], 1)

    def _rows(self, step: int, vectors: Tensor) -> Iterator[dict[str, Any]]:
        for word, members in self._contexts.by_word().items():
            labelled = [index for index in members if self._contexts[index].sense is not None]
            senses = [self._contexts[index].sense for index in labelled]
            groups = groups_of(self._contexts, labelled)
            for state, site in enumerate(state_sites(self._anatomy.n_layers)):
                hidden = vectors[members, 1 + state]
                separation = torch.nan
                if len(set(senses)) > 1:
                    separation = cosine_separation(
                        vectors[labelled, 1 + state], senses, groups
                    ).separation
                measured: tuple[Tensor | float, ...] = (
                    identity(hidden, vectors[members, 0]).mean(),
                    context_with_others(hidden).mean(),
                    separation,
                    hidden.norm(dim=-1).mean(),
                )
                values = (step, word, state, site, *map(float, measured))
                yield dict(zip(_COLUMNS, values, strict=True))


def _forward(model: nn.Module, anatomy: Anatomy, token_ids: Tensor, mask: Tensor) -> None:
    """Through the trunk, unless a module around it gathers shards or adds a learned prompt.

    Never through DDP, whose forward would wait for the other ranks.
    """
    for module in model.modules():
        config = getattr(module, "active_peft_config", None)
        needed = private.is_sharded(module) or getattr(config, "is_prompt_learning", False)
        if needed and module is not anatomy.trunk and anatomy.trunk in module.modules():
            module(input_ids=token_ids, attention_mask=mask, use_cache=False, logits_to_keep=1)
            return
    run_trunk(anatomy, token_ids, mask)


@contextmanager
def _unnoticed(model: nn.Module) -> Iterator[None]:
    gpus = {p.device.index for p in model.parameters() if p.device.type == "cuda"}
    try:
        with undisturbed(model), torch.random.fork_rng(devices=gpus):
            yield
    finally:
        # FSDP2 keeps the root's weights gathered until a backward, and they would go stale.
        for module in filter(private.is_sharded, model.modules()):
            module.reshard()  # type: ignore[operator]
