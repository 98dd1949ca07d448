"""What a watch does about trouble: an observer that fails, or states that would mislead."""

from collections import Counter
from collections.abc import Callable, Iterable

from torch import Tensor, nn

from lenstap.core.errors import first_line, warn
from lenstap.core.private import Generation
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.observer import Batch, Observer
from lenstap.instrument.watch.layout import CallInputs

_SHIFTED = (
    "a batch was padded on the left and had no position_ids, so the model read its rows at "
    "shifted positions, and their states differ from those of the same texts alone; pass "
    "position_ids, or pad on the right"
)
_GENERATING = {
    "beam_search": (
        "beam search reorders its rows at every step, so a row is not one text and has no "
        "generation; the tag parent_row names the row of the step before that each row continues"
    ),
    "assisted_decoding": (
        "assisted decoding also runs draft tokens that it then rejects, and the watch shows them, "
        "so they have no generation; of the tokens at one position, the latest step's was kept"
    ),
}


class ObserverGroup:
    """Calls a watch's observers. A failure is raised if `strict`, and is otherwise a warning."""

    def __init__(self, observers: Iterable[Observer], *, strict: bool) -> None:
        self._listening = list(observers)
        self._strict = strict
        self._reported: set[str] = set()

    def tell(self, step: int, message: Callable[[Observer], None]) -> None:
        """Call `message` on every observer, even if one of them fails."""
        errors = []
        for observer in tuple(self._listening):
            try:
                message(observer)
            except Exception as error:
                failed = f"{type(observer).__name__} failed at step {step}"
                if self._strict:
                    error.add_note(f"lenstap: {failed}; with on_error='warn' the loop goes on")
                    errors.append(error)
                else:
                    self._listening = [other for other in self._listening if other is not observer]
                    warn(f"{failed} and sees no more steps: {error}")
        if errors:
            raise errors[0]

    def step_failed(self, step: int, error: Exception) -> None:
        """The same cause is reported once, however many steps it costs."""
        if self._strict:
            raise error
        if (cause := first_line(error)) not in self._reported:
            self._reported.add(cause)
            warn(f"the watch skips step {step}: {cause}")

    def close(self, observer: Observer, pending: BaseException | None) -> None:
        """A failure to close never hides the error that is already on its way."""
        try:
            observer.close()
        except Exception as error:
            if self._strict and pending is None:
                raise
            warn(f"{type(observer).__name__} failed to close: {error}")


class WatchWarnings:
    """Warns, once for each cause, when observers do not hold what the user would expect.

    A condition that is computed on a GPU is read only when the watch ends.
    """

    def __init__(self, anatomy: Anatomy) -> None:
        #: Forward calls by outcome: "skipped", "whole" or "broken".
        self.outcomes: Counter[str] = Counter()
        self._kept_a_token: bool | Tensor = False
        self._shifted: bool | Tensor = False
        self._counts_slots = _has_position_table(anatomy)
        self._said: set[str] = set()

    def note_step(self, call: CallInputs, batch: Batch, generation: Generation | None) -> None:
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
