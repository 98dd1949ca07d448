"""Hooks that hand a site's activation to a function, shaped as in TransformerLens."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from lenstap.core import private
from lenstap.core.errors import LenstapError
from lenstap.instrument.hooks.hooks import Hooks, hidden_input, hidden_output
from lenstap.instrument.hooks.patterns import catch_inside
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.sites import Site
from lenstap.instrument.model.tensor_parallel import own_part, whole

#: Returns the activation or another in its place. One that only reads returns None.
Function = Callable[[Tensor], Tensor | None]
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Feeds(Hooks):
    """Hooks that call a function with a site's activation, and put back what it returns.

    With `first` they run before other hooks, so that every reader sees the edited value.
    """

    def __init__(self, anatomy: Anatomy, *, first: bool = False) -> None:
        super().__init__()
        self._anatomy, self._first = anatomy, first
        self._grid: tuple[int, ...] = ()
        self._early = False
        self._turns_done: dict[Site, int] = {}

    def add(
        self,
        site: Site,
        function: Function,
        *,
        edits: bool = True,
        wanted: Callable[[], bool] = lambda: True,
    ) -> None:
        """Call the function at the site, whenever `wanted()` holds."""

        def due() -> bool:
            return self._is_turn(site) and wanted()

        if not self._added:
            self.keep_every_token(self._anatomy)
        if site.access == "inside":
            listener = partial(self._feed_inside, site, function)
            catch_inside(self, self._anatomy, site, listener, wanted=due, first=self._first)
        elif site.access == "embeddings":
            self._feed_embeddings(site, function, due)
        elif site.is_input:
            feed = partial(self._feed_input, site, function, due, edits)
            self.before(site.module, feed, first=self._first)
        else:
            feed_output = partial(self._feed_output, site, function, due)
            self.after(site.module, feed_output, first=self._first)
        if site.module is self._anatomy.final_norm:
            self._follow_last_block()
        elif site.turns > 1:
            self._count_turns(site)
        if site.layer < self._anatomy.n_layers and (
            site.traits.in_mlp or site.kind in ("attn_out", "resid_mid")
        ):
            # Checkpointing may repeat a block's parts without calling the block's own hooks.
            block = self._anatomy.blocks[site.layer]
            entered = block.module if block.attention is None else block.attention
            self.before(entered, self._note_grid)

    def _block(self, site: Site) -> nn.Module:
        return self._anatomy.blocks[min(site.layer, self._anatomy.n_layers - 1)].module

    def _count_turns(self, site: Site) -> None:
        """Count the runs of a block that stands in the stack several times, each after its hook."""
        done = self._turns_done
        done[site] = 0
        self.before(self._anatomy.trunk, lambda *_: done.update({site: 0}))
        self.after(self._block(site), lambda *_: done.update({site: done[site] + 1}))

    def _note_grid(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._grid = tuple(hidden_input(args, kwargs).shape[:2])

    def _follow_last_block(self) -> None:
        """Note when the last block is done: a logit lens, or nanochat, calls the norm earlier."""
        trunk, last = self._anatomy.trunk, self._anatomy.blocks[-1].module
        self.before(trunk, lambda *_: setattr(self, "_early", True))
        for module in (last, trunk):
            self.after(module, lambda *_: setattr(self, "_early", False), always=True)

    def _is_turn(self, site: Site) -> bool:
        if site.turns == 1:
            return not (site.kind == "final" and self._early) or site.module is self._block(site)
        if private.in_backward():
            raise LenstapError(
                f"the block of {site.name} stands in the stack {site.turns} times, and gradient "
                "checkpointing does not say which of them it runs again"
            )
        return self._turns_done[site] % site.turns == site.turn

    def _through(self, site: Site, function: Function, own: Tensor) -> Tensor:
        tensor = whole(site, own)
        result = self._through_whole(site, function, tensor)
        return result if tensor is own else own_part(site, own, result)

    def _through_whole(self, site: Site, function: Function, tensor: Tensor) -> Tensor:
        activation = site.activation(site.on_grid(tensor, self._grid))
        result = function(activation)
        # A reshaped activation is put back even if unchanged, so that gradients pass through it.
        if result is None or result is tensor:
            return tensor
        return site.replaced(site.on_grid(tensor, self._grid), result).reshape(tensor.shape)

    def _feed_inside(
        self, site: Site, function: Function, fetch: Callable[[], Tensor]
    ) -> Tensor | None:
        if site.traits.over_keys:  # A reader returns None, which leaves sdpa in its place.
            return function(fetch())
        return self._through(site, function, fetch())

    def _feed_embeddings(self, site: Site, function: Function, due: Callable[[], bool]) -> None:
        """The vectors that the language model is given, or else its first lookup in the table.

        A multimodal wrapper looks up the tokens earlier, and GPT-2 its token types later.
        """
        awaited: list[bool] = []

        def enter(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
            given = kwargs.get("inputs_embeds")
            awaited[:] = [True] if given is None else []
            if given is None or not due():
                return None
            return args, kwargs | {"inputs_embeds": self._through(site, function, given)}

        def look_up(args: object, output: Tensor) -> Any:
            is_first = bool(awaited and awaited.pop())
            return self._feed_output(site, function, due, args, output) if is_first else None

        self.before(self._anatomy.trunk, enter, first=self._first)
        self.after(site.module, look_up, first=self._first)

    def _feed_input(
        self,
        site: Site,
        function: Function,
        due: Callable[[], bool],
        edits: bool,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Arguments | None:
        if not due():
            return None
        tensor = hidden_input(args, kwargs)
        if edits and site.access == "residual":
            # The block holds this tensor as its residual, which only a write in place can reach.
            tensor.copy_(self._through(site, function, tensor.clone()))
            return None
        result = self._through(site, function, tensor)
        if result is tensor:
            return None
        if args:
            return (result, *args[1:]), kwargs
        return args, {name: result if value is tensor else value for name, value in kwargs.items()}

    def _feed_output(
        self, site: Site, function: Function, due: Callable[[], bool], _: object, output: Any
    ) -> Any:
        if not due():
            return None
        tensor = hidden_output(output)
        result = self._through(site, function, tensor)
        if result is tensor:
            return None
        return result if isinstance(output, Tensor) else type(output)((result, *output[1:]))
