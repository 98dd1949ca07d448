"""What the model would say next."""

from collections.abc import Iterator
from typing import Any, Self

import torch

from lenstap.core.errors import InputError, require_count
from lenstap.instrument.model.unembedding import Unembedding
from lenstap.instrument.observer import Source
from lenstap.probes.probe import Probe, Row, Totals
from lenstap.probes.tokens import Tokens

# Bounds the logits that exist at once.
_TOKENS_AT_ONCE = 128


class NextTokens(Probe):
    """The `top` next tokens by mean probability, from a softmax over the whole vocabulary.

    It unembeds every token that it is shown, so show it few. Keeps one number per token id.
    """

    columns = ("rank", "probability", "token_id")
    key_columns = ("rank",)
    _running: Source | None = None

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
        self._running = None
        super().close()

    def observe(self, state: int, tokens: Tokens) -> None:
        if state == self.source.n_layers + 1:
            super().observe(state, tokens)

    def measure(self, tokens: Tokens) -> Totals:
        # Looked up afresh, since sharded training swaps the weight in for each forward.
        head = _head_of(self._running or self.source)
        total = torch.zeros(len(head.weight), dtype=torch.float64, device=head.weight.device)
        finals, weights = tokens.vectors.split(_TOKENS_AT_ONCE), tokens.keep.split(_TOKENS_AT_ONCE)
        for final, weight in zip(finals, weights, strict=True):
            total += weight.to(total) @ head.logits(final).softmax(-1, dtype=torch.float64)
        return {"probability": total, "n": tokens.keep.sum().to(total)}

    def summarise(self, state: int, totals: Totals) -> Iterator[Row]:
        if totals["n"]:
            mean = totals["probability"] / totals["n"]
            for rank, token_id in enumerate(mean.topk(min(self._top, len(mean))).indices, 1):
                yield {"rank": rank, "token_id": token_id, "probability": mean[token_id]}

    def empty(self) -> Self:
        twin = super().empty()
        twin._running = None
        return twin

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_running": None}


def _head_of(source: Source) -> Unembedding:
    if source.anatomy is not None:
        return Unembedding.of(source.anatomy)
    if source.head is None:
        raise InputError(
            "next tokens need the unembedding, which this run does not hold; store it with "
            "lt.Capture(path, unembedding=True)"
        )
    return source.head
