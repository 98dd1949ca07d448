"""What the model would say next."""

from collections.abc import Iterator

import torch

from lenstap.core.devices import Readback, to_device
from lenstap.core.errors import InputError, require_count
from lenstap.instrument.model.unembedding import Unembedding
from lenstap.instrument.observer import Batch, Source
from lenstap.probes.probe import Probe, Row, transient
from lenstap.probes.stacking import Place, Places
from lenstap.probes.tokens import Tokens
from lenstap.probes.totals import Totals

# Bounds the logits that exist at once.
_TOKENS_AT_ONCE = 128


class NextTokens(Probe):
    """The `top` next tokens by mean probability, from a softmax over the whole vocabulary.

    It unembeds every token that it is shown, so show it few. Keeps one number per token id.
    """

    columns = ("rank", "probability", "token_id")
    key_columns = ("rank",)
    _running: transient[Source | None] = transient(lambda _: None)
    _head: transient[Unembedding | None] = transient(lambda _: None)
    _kept: transient[Readback | None] = transient(lambda _: None)

    def __init__(self, *, top: int = 5) -> None:
        require_count("top", top)
        self._top = top
        super().__init__()

    def start(self, source: Source) -> None:
        if source.n_layers + 1 not in source.states:
            raise InputError(f"next tokens need the final state, {source.n_layers + 1}; add it")
        _head_of(source)
        super().start(source)
        self._running = source

    def close(self) -> None:
        self._running = self._head = None
        super().close()

    def begin_step(self, batch: Batch) -> None:
        super().begin_step(batch)
        # Now, since a sharded head is gathered by all ranks, also those that have no token here.
        self._head = _head_of(self._running or self.source)
        self._kept = None if batch.keep is None else Readback(batch.keep)

    def observe(self, state: Places, tokens: Tokens) -> None:
        if state == self.source.n_layers + 1:
            super().observe(state, tokens)

    def measure(self, tokens: Tokens) -> Totals:
        head = self._head or _head_of(self.source)
        total = torch.zeros(len(head.weight), dtype=torch.float64, device=head.weight.device)
        hidden, keep = tokens.hidden, tokens.keep
        if self._kept is not None:
            index, self._kept = to_device(self._kept.wait().nonzero()[:, 0], tokens.device), None
            hidden, keep = hidden[index], keep[index]
        for start in range(0, len(keep), _TOKENS_AT_ONCE):
            final, counts = (values[start : start + _TOKENS_AT_ONCE] for values in (hidden, keep))
            logits = head.logits(torch.where(counts[:, None], final, 0.0))
            total += counts.to(total) @ logits.softmax(-1, dtype=torch.float64)
        return {"probability": total, "n": tokens.keep.sum().to(total)}

    def summarise(self, state: Place, totals: Totals) -> Iterator[Row]:
        if totals["n"]:
            mean = totals["probability"] / totals["n"]
            for rank, token_id in enumerate(mean.topk(min(self._top, len(mean))).indices, 1):
                yield {"rank": rank, "token_id": token_id, "probability": mean[token_id]}


def _head_of(source: Source) -> Unembedding:
    if source.anatomy is not None:
        if source.anatomy.predicts in ("classes", "tags"):
            raise InputError(f"{source.name} predicts {source.anatomy.predicts}, and no token")
        return Unembedding.of(source.anatomy)
    if source.head is None:
        raise InputError(
            "next tokens need the unembedding, which this run does not hold; store it with "
            "lt.Capture(path, unembedding=True)"
        )
    return source.head
