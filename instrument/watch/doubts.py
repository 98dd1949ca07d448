"""Warnings for when observers do not hold what the user would take them to hold."""

from collections import Counter

from torch import Tensor, nn

from lenstap.core.errors import warn
from lenstap.core.private import Generation
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.observer import Batch
from lenstap.instrument.watch.layout import Call

_SHIFTED = (
    "a batch was padded on the left and had no position_ids, so the model read its rows at "
    "shifted positions, and their states differ from those of the same texts alone; pass "
    "position_ids, or pad on the right"
)
_GENERATING = {
    "beam_search": (
        "beam search reorders its rows at every step, so a row is not one text; the tag "
        "parent_row names the row of the step before that each row continues"
    ),
    "assisted_decoding": (
        "assisted decoding also runs draft tokens that it then rejects, and the watch shows them; "
        "of the tokens at one position, the latest step's is the one that was kept"
    ),
}


class Doubts:
    """Each is said once in a watch. What only a device knows stays there until the watch ends."""

    def __init__(self, anatomy: Anatomy) -> None:
        #: Forward calls by outcome: "skipped", "whole" or "broken".
        self.outcomes: Counter[str] = Counter()
        self._kept_a_token: bool | Tensor = False
        self._shifted: bool | Tensor = False
        self._counts_slots = _has_position_table(anatomy)
        self._said: set[str] = set()

    def note_step(self, call: Call, batch: Batch, generation: Generation | None) -> None:
        # Never in place: the earlier value may have been made in inference mode.
        if self._kept_a_token is not True:
            kept = len(batch.row) > 0 if batch.keep is None else batch.keep.any()
            self._kept_a_token = kept if self._kept_a_token is False else self._kept_a_token | kept
        mask = call.attention_mask
        if self._counts_slots and call.position_ids is None and mask is not None and mask.ndim == 2:
            shifted = (mask[:, 1:] > mask[:, :-1]).any()
            if not shifted.is_cpu:
                self._shifted = shifted if self._shifted is False else shifted | self._shifted
            elif shifted:
                self._say(_SHIFTED)
        if generation is not None and generation.method in _GENERATING:
            self._say(_GENERATING[generation.method])

    def note_repeat(self, site: str) -> None:
        if "repeat" not in self._said:
            self._said.add("repeat")
            warn(f"one forward came to {site} again, and the watch shows only the first time")

    def note_late_hook(self) -> None:
        self._say(
            "a hook was added to a compiled model inside the watch, and this one step's states "
            "may lack what it changes; add hooks before the watch begins"
        )

    def _say(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            warn(message)

    def shortfall(self) -> str | None:
        """At the end of a watch: what the observers lack."""
        if self._shifted:
            self._say(_SHIFTED)
        outcomes = self.outcomes
        watched = outcomes["whole"] + outcomes["broken"]
        if not outcomes:
            return (
                "the watch saw no forward call of this model, so its observers hold nothing; it "
                "does not see copies of the model, DataParallel's among them, or the replays of a "
                "CUDA graph"
            )
        if not watched:
            return (
                f"none of the {outcomes['skipped']} forward calls had a number that `every` "
                "divides, so the observers hold nothing"
            )
        if outcomes["broken"]:
            return (
                f"the watch missed states in {outcomes['broken']} of {watched} watched steps: the "
                "forward failed, stopped early, left out a block or could not be read"
            )
        if not self._kept_a_token:
            return f"the watch selected no token in {watched} steps, so its observers hold nothing"
        return None


def _has_position_table(anatomy: Anatomy) -> bool:
    """Whether it looks positions up by slot. The longer tables of OPT and RoBERTa do not."""
    return any(
        isinstance(module, nn.Embedding)
        and module is not anatomy.embedding
        and module.num_embeddings == anatomy.context_length
        for module in anatomy.trunk.modules()
    )
