"""Drift over training: the same contexts, measured again every so many steps."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn

from lenstap.core.errors import InputError, require_choice, require_count
from lenstap.instrument.hooks.hooks import Hooks
from lenstap.instrument.hooks.taps import Taps
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.provenance import make_manifest
from lenstap.instrument.model.running import evaluating
from lenstap.instrument.model.sites import state_sites
from lenstap.instrument.text.batching import by_length, pad_right
from lenstap.instrument.text.encoding import tokenizer_for, uses_bos
from lenstap.probes.formulas import identity, mean_pairwise_cosine, unit
from lenstap.probes.separations import cosine_separation
from lenstap.probes.splitting import WindowsResult
from lenstap.studies.builtin import load_contexts
from lenstap.studies.targets import locate_all

METRICS = ("identity", "context", "separation", "norm")
_COLUMNS = ("step", "word", "state", "site", *METRICS)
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
    """

    def __init__(
        self,
        model: nn.Module,
        contexts: Any,
        *,
        every: int = 100,
        tokenizer: Any = None,
        bos: bool | None = None,
    ) -> None:
        require_count("every", every)
        self._model, self._every, self._anatomy = model, every, Anatomy.of(model)
        tokenizer = tokenizer_for(model, tokenizer)
        self._bos = uses_bos(tokenizer, bos)
        self._contexts, targets = locate_all(
            self._anatomy, tokenizer, load_contexts(contexts), bos=bos
        )
        self._prompts = [target.through_word for target in targets]
        self._tables: dict[int, pd.DataFrame] = {}

    def update(self, step: int) -> pd.DataFrame | None:
        """Measure if `step` is a multiple of `every` and has not been measured yet."""
        require_count("step", step, least=0)
        due = step % self._every == 0 and int(step) not in self._tables
        return self.measure(step) if due else None

    def measure(self, step: int) -> pd.DataFrame:
        """Measure now, and file the rows under `step`."""
        require_count("step", step, least=0)
        with _undisturbed(self._model):
            vectors = self._word_vectors()
        self._tables[int(step)] = table = pd.DataFrame(self._rows(int(step), vectors))
        return table.copy()

    def compute(self) -> pd.DataFrame:
        """step, word, state, site, and the means of identity, context, separation and norm."""
        tables = [self._tables[step] for step in sorted(self._tables)]
        return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame(columns=_COLUMNS)

    def result(self, *, value: str = "separation") -> WindowsResult:
        """For `lt.save`, which draws one of the measures as state against step."""
        require_choice("value", value, METRICS)
        if not self._tables:
            raise InputError("the tracker has measured nothing yet: call update(step)")
        manifest = make_manifest(
            self._anatomy,
            self._contexts.records(),
            value=value,
            keys=["word"],
            steps=None,
            bos=self._bos,
        )
        return WindowsResult(
            windows=self.compute(), manifest=manifest, caveats=tuple(self._contexts.notes)
        )

    def _word_vectors(self) -> Tensor:
        batches = list(by_length(list(map(len, self._prompts)), _BATCH_TOKENS))
        parts = [
            _last_token(self._model, self._anatomy, [self._prompts[index] for index in batch])
            for batch in batches
        ]
        return torch.cat(parts)[torch.tensor(list(chain(*batches)), device="cpu").argsort()]

    def _rows(self, step: int, vectors: Tensor) -> Iterator[dict[str, Any]]:
        for word, members in self._contexts.by_word().items():
            labelled = [index for index in members if self._contexts[index].sense is not None]
            senses = [self._contexts[index].sense for index in labelled]
            for state, site in enumerate(state_sites(self._anatomy.n_layers)):
                hidden = vectors[members, 1 + state]
                separation = torch.nan
                if len(set(senses)) > 1:
                    separation = cosine_separation(vectors[labelled, 1 + state], senses).separation
                measured: tuple[Tensor | float, ...] = (
                    identity(hidden, vectors[members, 0]).mean(),
                    mean_pairwise_cosine(unit(hidden).sum(0), torch.tensor(len(members))),
                    separation,
                    hidden.norm(dim=-1).mean(),
                )
                values = (step, word, state, site, *map(float, measured))
                yield dict(zip(_COLUMNS, values, strict=True))


def _last_token(model: nn.Module, anatomy: Anatomy, prompts: Sequence[Sequence[int]]) -> Tensor:
    """[prompts, 1 + states, d_model] on the CPU: the embedding, and then each state."""
    sites = state_sites(anatomy.n_layers)
    token_ids, mask = pad_right(prompts, anatomy.device)
    # Counted from the end, since a soft prompt adds slots at the start.
    rows, slots = list(range(len(prompts))), [len(p) - 1 - mask.shape[1] for p in prompts]
    vectors = torch.full((len(prompts), 1 + len(sites), anatomy.d_model), torch.nan, device="cpu")

    def keep(index: int, grid: Tensor, hook: object = None) -> None:
        if grid.shape[-1] == anatomy.d_model:  # An embedding table may be narrower.
            vectors[:, index] = grid[rows, slots]

    entrance, options = _entrance(model, anatomy)
    with Hooks() as hooks, Taps(anatomy, sites) as taps:
        # Read from a call, since FSDP2 holds only a shard of the table between calls.
        hooks.after(anatomy.embedding, lambda _, output: keep(0, output))
        for index, site in enumerate(sites, 1):
            taps.hook_dict[site].add_hook(partial(keep, index))
        entrance(input_ids=token_ids, attention_mask=mask, use_cache=False, **options)
    return vectors


def _is_sharded(module: nn.Module) -> bool:
    return hasattr(module, "_get_fsdp_state")


def _entrance(model: nn.Module, anatomy: Anatomy) -> tuple[nn.Module, dict[str, Any]]:
    """The trunk, unless a module around it gathers shards or adds a learned prompt.

    Never DDP, whose forward would wait for the other ranks.
    """
    for module in model.modules():
        config = getattr(module, "active_peft_config", None)
        needed = _is_sharded(module) or getattr(config, "is_prompt_learning", False)
        if needed and module is not anatomy.trunk and anatomy.trunk in module.modules():
            return module, {"logits_to_keep": 1}
    return anatomy.trunk, {}


@contextmanager
def _undisturbed(model: nn.Module) -> Iterator[None]:
    gpus = {p.device.index for p in model.parameters() if p.device.type == "cuda"}
    try:
        with evaluating(model), torch.random.fork_rng(devices=gpus):
            yield
    finally:
        # FSDP2 keeps the root's weights gathered until a backward, and they would go stale.
        for module in filter(_is_sharded, model.modules()):
            module.reshard()  # type: ignore[operator]
