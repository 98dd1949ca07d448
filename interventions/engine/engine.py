"""The one engine under every patching experiment. Use it inside `evaluating(model)`."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property, partial

import torch
from torch import Tensor

from lenstap.core import private
from lenstap.core.errors import InputError, warn
from lenstap.instrument.hooks.hooks import hooked_by_others
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.running import reads_whole_prompt, require_head
from lenstap.instrument.model.unembedding import Unembedding
from lenstap.instrument.text.batching import by_length, require_like_rotation
from lenstap.instrument.text.prompts import Prompt
from lenstap.interventions.engine.costs import Costs, PlannedCells
from lenstap.interventions.engine.edits import Edits, Outputs, Patches, Recording, one_after_another
from lenstap.interventions.engine.execution import MB, Execution
from lenstap.interventions.engine.hooked import HookedRunner, SiteHook
from lenstap.interventions.engine.journal import Journal
from lenstap.interventions.engine.replay import ReplayRunner
from lenstap.interventions.engine.restarts import RestartRunner
from lenstap.interventions.engine.self_check import replay_objection

#: Token ids stand for a prompt that has no other inputs.
PromptLike = Prompt | Sequence[int]

# Larger batches are no faster, and only delay progress and checkpoints.
_USEFUL_TOKENS = {"cpu": 1024, "cuda": 32768}
# Vectors of d_model that a block holds for each token at its peak, mostly in the MLP.
_WORKING_VECTORS = 32
# Vocabulary-sized float32 rows that a readout holds for each token that it reads.
_READOUT_ROWS = 8
# For each entry of replay's mask, with the copies that are made on the way.
_MASK_ENTRY_BYTES = 12
# About how many forwards of the longest prompt replay's self-check costs.
_CHECK_FORWARDS = 7


class Engine:
    """Runs patches by replay where that is right for the model, and the ordinary way elsewhere.

    Half of the memory budget is for baselines, a quarter for the batch that is running, and a
    quarter for logits. The model's own weights are not counted.

    Args:
        prompts: All that will be run.
        sites: Those that will be patched. The self-check covers one of each kind.
        tail: How many of each prompt's last tokens are read.
        mask_token_id: Where a masked model's logits are read.
        work: The cells that will be run, if they are known.
    """

    def __init__(
        self,
        anatomy: Anatomy,
        prompts: Sequence[PromptLike],
        how: Execution | None = None,
        *,
        sites: Sequence[str] = (),
        tail: int = 1,
        mask_token_id: int | None = None,
        work: PlannedCells | None = None,
    ) -> None:
        how, every = how or Execution(), _as_prompts(prompts)
        require_head(anatomy)
        require_like_rotation(anatomy, [len(prompt) for prompt in every])
        self.anatomy, self._tail, self._how = anatomy, tail, how
        self._witnesses = max(every, key=len), every[0], every[-1]
        self._other_hooks = hooked_by_others(anatomy.trunk)
        #: Whether a token's activations depend on the tokens up to it, and on nothing else.
        self.is_causal = anatomy.causal and not (
            self._other_hooks
            or anatomy.depends_on_batch
            or reads_whole_prompt(anatomy)
            # Token types beside a picture may let its tokens attend in both directions.
            or any(prompt.media and prompt.per_token for prompt in every)
        )
        self._budget = how.device_bytes(anatomy.device)
        self._vector_bytes = anatomy.d_model * anatomy.dtype.itemsize
        self._useful_tokens = _USEFUL_TOKENS.get(anatomy.device.type, _USEFUL_TOKENS["cpu"])
        if anatomy.depends_on_batch:
            self._useful_tokens = 1
        scores = 2 * 4 * max(anatomy.n_heads, 1) * (max(map(len, prompts)) + 128)
        self._working_bytes = _WORKING_VECTORS * self._vector_bytes + scores
        self.batch_tokens = self._tokens_within(self._budget / 4, self._working_bytes)
        read_tokens = self.how_many(_READOUT_ROWS * 4 * anatomy.vocab_size)
        #: The most cells whose whole distributions may be held at once.
        self.readout_rows = max(1, read_tokens // tail)
        #: Why replay is not in use, if it was asked for.
        self.fallback: str | None = None
        head = _head(anatomy)
        self._hooked = HookedRunner(
            anatomy, head, tail, mask_token_id, self._other_hooks, read_tokens
        )
        reads_the_end = {len(prompt) - self._hooked.last_read(prompt) for prompt in every} == {1}
        self._skips_unread = self.is_causal and reads_the_end and head is not None
        ordered = sorted(every, key=len)
        longest = list({tuple(prompt.other_inputs): prompt for prompt in ordered}.values())
        # The shortest brings padding into the trial of a start.
        tried = longest + ordered[:1] * (len(ordered[0]) < len(ordered[-1]))
        batches = by_length([len(prompt) for prompt in tried], self.batch_tokens)
        cells = math.inf if work is None else work.cells_per_block
        self._runner: RestartRunner | ReplayRunner = RestartRunner(
            self._hooked,
            [[tried[at] for at in batch] for batch in batches],
            # Somebody else's hook may depend on the batch, which is not the baseline's.
            cells if how.fast and not self._other_hooks else 0,
        )
        may_replay = how.fast and reads_the_end and anatomy.causal and not anatomy.adapted
        if may_replay and self._repays_check(work):
            self._try_replay(self._runner, longest, sites)
        if self.fallback:
            warn(self.caveats[0])

    @property
    def name(self) -> str:
        return "replay" if isinstance(self._runner, ReplayRunner) else "hooked"

    @property
    def staggers(self) -> bool:
        """Whether cells of several blocks can share a batch at no cost."""
        return isinstance(self._runner, ReplayRunner) and self._runner.staggers

    @property
    def caveats(self) -> list[str]:
        if self.fallback is None:
            return []
        return [
            f"{self.anatomy.name} is patched with ordinary hooked forwards, which are slower but "
            f"give the same results: {self.fallback}."
        ]

    @cached_property
    def journal(self) -> Journal:
        """The journal for this model, which it also knows by its outputs on three prompts."""
        return self._how.journal(
            self.anatomy,
            lambda: torch.cat([self.forward([one], []).rows for one in self._witnesses]),
        )

    def chunks(self, lengths: Sequence[int], n_sites: int, *, copies: int = 1) -> list[list[int]]:
        """Groups of prompts whose baselines fit the budget, `copies` baselines at a time.

        `n_sites` counts the vectors of d_model that are recorded for each token.
        """
        kept = self._kept_bytes(n_sites)
        tokens = self._tokens_within(self._budget / 2, copies * kept + self._working_bytes)
        # Each prompt's own distribution may be held too.
        return [
            chunk[at : at + self.readout_rows]
            for chunk in by_length(lengths, tokens)
            for at in range(0, len(chunk), self.readout_rows)
        ]

    def blocks_at_once(self, length: int, vectors: float) -> int:
        """At how many blocks one pair's baselines fit, with `vectors` of d_model at each."""
        keys = self._key_bytes if isinstance(self._runner, ReplayRunner) else 0
        # A block is kept in both runs, and so are the one or two streams that it starts from.
        each = (2 * vectors + 2) * self._vector_bytes
        return max(1, int((self._budget / 2 / length - keys) / each))

    def how_many(self, n_bytes: int) -> int:
        """How many things of this size fit in a quarter of the budget; at least one."""
        return max(1, self._budget // 4 // n_bytes)

    def baseline_tokens(self, n_sites: int) -> int:
        """How many tokens of baselines, padding included, the budget can hold at once."""
        return int(self._budget / 2 / self._kept_bytes(n_sites))

    def record(
        self, prompts: Sequence[PromptLike], sites: Sequence[str], noise: Tensor | None = None
    ) -> Recording:
        """Unpatched runs. `noise` [prompt, position, width] is added to the embeddings."""
        return self._runner.record(_as_prompts(prompts), sites, noise)

    def read(self, prompts: Sequence[PromptLike], sites: Sequence[str]) -> Recording:
        """As `record`, for runs that will not be patched."""
        if isinstance(self._runner, ReplayRunner):
            return self._runner.read(_as_prompts(prompts), sites)
        return self._hooked.record(_as_prompts(prompts), sites)

    def forward(self, prompts: Sequence[PromptLike], hooks: Sequence[SiteHook]) -> Outputs:
        """One ordinary forward, padded on the right, with gradients if they are enabled."""
        return self._hooked.forward(_as_prompts(prompts), hooks)

    def starts(self, baseline: Recording, unchanged: Tensor) -> Tensor:
        """Where `rerun` may begin each prompt, given its count of unchanged first tokens."""
        if not isinstance(self._runner, ReplayRunner):
            return torch.zeros_like(unchanged)
        return unchanged.minimum(baseline.lengths - self._tail).clamp_min(0)

    def rerun(self, baseline: Recording, start: Tensor, hooks: Sequence[SiteHook]) -> Outputs:
        """Run a baseline's prompts again from `start` on, with hooks. It must hold state 0."""
        if isinstance(self._runner, ReplayRunner):
            return self._runner.rerun(baseline, start, hooks)
        return self.forward(baseline.prompts, hooks)

    def run(
        self, baseline: Recording, site: str, edits: Edits, *, every_cell: bool = False
    ) -> Iterator[tuple[Tensor, Outputs]]:
        """Indices of cells and their outputs. A cell that cannot differ is left out by default."""
        if every_cell:
            return self._run(baseline, {site: edits})
        return self.run_together(baseline, {site: _changing(baseline, site, edits)})

    def run_apart(self, baseline: Recording, separate: Patches) -> Iterator[tuple[Tensor, Outputs]]:
        """As `run` at each of some sites of one kind, with the cells numbered on from site to site.

        It pays where `staggers` holds, and one site's cells are too few to fill a batch.
        """
        changing = {site: _changing(baseline, site, e) for site, e in separate.items()}
        reaching = {site: self._in_reach(baseline, site, e) for site, e in changing.items()}
        return self._run(baseline, one_after_another(reaching), apart=True)

    def run_together(
        self, baseline: Recording, patches: Patches
    ) -> Iterator[tuple[Tensor, Outputs]]:
        """As `run`, for cells that each write at several sites. All have the same `prompt`."""
        reaching = {site: self._in_reach(baseline, site, e) for site, e in patches.items()}
        return self._run(baseline, reaching)

    def _run(
        self, baseline: Recording, patches: Patches, *, apart: bool = False
    ) -> Iterator[tuple[Tensor, Outputs]]:
        live = torch.cat([edits.cell for edits in patches.values()]).unique()
        if not len(live):
            return
        patches = {site: edits.cells(live) for site, edits in patches.items() if len(edits.cell)}
        tokens = self.batch_tokens
        if any(edits.values.requires_grad for edits in patches.values()):
            tokens //= self.anatomy.n_layers  # Every block's working memory stays.
        run = self._runner.run
        if isinstance(self._runner, ReplayRunner):
            run = partial(self._runner.run, apart=apart)
        for cells, outputs in run(baseline, patches, max(tokens, 1)):
            for at in range(0, len(cells), self.readout_rows):
                rows = slice(at, at + self.readout_rows)
                yield live[cells[rows]], outputs[rows]

    def precision_caveats(self, outputs: Outputs, gap: float) -> list[str]:
        """Warn if rounding in the model's dtype is over a twentieth of a logit difference."""
        dtype = self.anatomy.dtype
        if dtype.itemsize >= 4:
            return []
        rows = outputs.rows.flatten(0, -2)[:8].float()
        if outputs.head is None:
            size = rows.abs().mean()
        else:
            weight = outputs.head.weight[:: max(1, len(outputs.head.weight) // 64)].float()
            size = (rows.to(weight.device)[:, None] * weight.diff(dim=0)).norm(dim=-1).mean()
        # Each block rounds the stream afresh, so the errors add in quadrature.
        noise = float(size) * torch.finfo(dtype).eps * self.anatomy.n_layers**0.5
        if noise < abs(gap) / 20:
            return []
        caveat = (
            f"In {str(dtype).removeprefix('torch.')}, rounding moves a logit difference by about "
            f"{noise:.2g}, against a gap of {abs(gap):.2g}: small effects cannot be resolved. "
            "Use float32."
        )
        warn(caveat)
        return [caveat]

    def _in_reach(self, baseline: Recording, site: str, edits: Edits) -> Edits:
        """Drop the edits that no later attention can carry to a token that is read."""
        found = self._hooked.site(site)
        attends_later = found.layer < self.anatomy.n_layers - 1 or found.traits.reaches_later
        if attends_later or not self._skips_unread:
            return edits
        first_read = baseline.lengths[edits.prompt[edits.cell]] - self._tail
        return edits.vectors(edits.position >= first_read)

    def _kept_bytes(self, n_sites: int) -> int:
        return (3 * self.anatomy.n_layers + n_sites) * self._vector_bytes

    def _tokens_within(self, budget: float, bytes_per_token: int) -> int:
        return max(1, min(self._useful_tokens, int(budget / bytes_per_token)))

    @property
    def _key_bytes(self) -> float:
        """Of one token's keys and values in all blocks."""
        anatomy, heads = self.anatomy, max(self.anatomy.n_heads, 1)
        shared = getattr(anatomy.config, "num_key_value_heads", None)
        share = shared / heads if isinstance(shared, int) else 1
        return 2 * anatomy.n_layers * share * self._vector_bytes

    def _repays_check(self, work: PlannedCells | None) -> bool:
        """Whether replay would save more than its self-check costs."""
        if work is None:
            return True
        longest = len(self._witnesses[0])
        if _CHECK_FORWARDS * longest <= _USEFUL_TOKENS["cpu"]:  # The check is one small batch.
            return not self._other_hooks or work.blocks * work.cells_per_block > 2 * longest
        costs = Costs(self.anatomy, self.how_many(_MASK_ENTRY_BYTES))
        first = work.first.minimum((work.length - self._tail).clamp_min(0))
        # Either way, a cell runs half of the blocks on average.
        saved = costs.saved(work.length, first).sum() * work.repeats * work.blocks / 2
        # Under somebody else's hooks, every position is tried.
        forwards = 3 * longest if self._other_hooks else _CHECK_FORWARDS
        return bool(saved > forwards * costs.ordinary(torch.tensor(longest)))

    def _try_replay(
        self, ordinary: RestartRunner, prompts: Sequence[Prompt], sites: Sequence[str]
    ) -> None:
        """`prompts` are the longest with each kind of input."""
        length = max(map(len, prompts))
        if self._hooked.head is None:
            self.fallback = "its logits are more than an unembedding of the final state"
        elif not takes_4d_mask(self.anatomy):
            self.fallback = "its attention kernel is not known to take a 4-D mask"
        elif self.anatomy.depends_on_batch:
            self.fallback = "its quantisation depends on the batch, so each run goes alone"
        elif reads_whole_prompt(self.anatomy):
            self.fallback = "its adapter looks for its invocation in the whole prompt"
        elif length * self._key_bytes > max(self._budget / 2, MB):
            size = math.ceil(2 * length * self._key_bytes / MB)
            self.fallback = f"to keep the longest prompt's keys and values takes memory_mb={size}"
        else:
            replay = ReplayRunner(self._hooked, self.how_many(_MASK_ENTRY_BYTES))
            objections = (
                replay_objection(replay, p, sites, self.batch_tokens, other_hooks=self._other_hooks)
                for p in prompts
            )
            self.fallback = next(filter(None, objections), None)
            if self.fallback is None:
                self._runner, replay.ordinary = replay, ordinary


def takes_4d_mask(anatomy: Anatomy) -> bool:
    """Whether attention is known to accept a mask of [rows, 1, queries, keys].

    Never find out by trying. Flash attention turns such a mask into indices past its keys, and
    on CUDA the process then loses its GPU.
    """
    return private.attention_implementation(anatomy.config) in (
        None,
        "eager",
        "sdpa",
        "flex_attention",
    )


def _as_prompts(prompts: Sequence[PromptLike]) -> list[Prompt]:
    return [one if isinstance(one, Prompt) else Prompt(tuple(one)) for one in prompts]


def _changing(baseline: Recording, site: str, edits: Edits) -> Edits:
    differs = (edits.values != edits.overwritten(baseline.activations[site])).any(-1)
    return edits.vectors(differs.cpu())


def _head(anatomy: Anatomy) -> Unembedding | None:
    try:
        return Unembedding.of(anatomy)
    except InputError:  # Its logits cannot be had from the final state, so it must give them.
        return None
