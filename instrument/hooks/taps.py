"""TransformerLens HookPoints, held beside the model and fed by ordinary forward hooks."""

from collections.abc import Iterable
from functools import partial
from typing import Any, Self

from torch import Tensor, nn
from transformer_lens.hook_points import HookPoint
from transformer_lens.HookedRootModule import HookedRootModule

from lenstap.instrument.hooks.hooks import Hooks
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.sites import Site, find_site

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Taps(HookedRootModule):
    """HookPoints for some sites of a model, live for one `with` block.

        with Taps(anatomy, ["blocks.3.hook_resid_post"]) as taps:
            taps.add_hook("blocks.3.hook_resid_post", function)
            model(tokens)

    Activations are [batch, position, width], or [batch, position, head, d_head] at hook_z.
    Taps that edit pass `first`, so that every reader sees the edited value.
    """

    def __init__(self, anatomy: Anatomy, names: Iterable[str], *, first: bool = False) -> None:
        super().__init__()
        self.anatomy = anatomy
        self._sites = {name: find_site(anatomy, name) for name in names}
        self._first = first
        self._feeds = Hooks()
        self._grid: tuple[int, ...] = ()
        self._early = False
        for name in self._sites:
            *path, leaf = name.split(".")
            owner: nn.Module = self
            for step in path:
                if not hasattr(owner, step):
                    owner.add_module(step, nn.Module())
                owner = owner.get_submodule(step)
            owner.add_module(leaf, HookPoint())
        self.setup()  # type: ignore[no-untyped-call]

    def forward(self, tokens: Tensor) -> Tensor:
        """The model's logits, for TransformerLens tools that call the hooked module."""
        logits: Tensor = self.anatomy.model(input_ids=tokens, use_cache=False).logits
        return logits

    def __enter__(self) -> Self:
        for name, site in self._sites.items():
            point = self.hook_dict[name]
            if site.kind in ("attn_out", "mlp_out"):
                self._feeds.before(self.anatomy.blocks[site.layer].module, self._note_grid)
            if site.kind == "final" and site.module is self.anatomy.final_norm:
                self._feeds.before(self.anatomy.trunk, partial(self._note_early, True))
                for module in (self.anatomy.blocks[-1].module, self.anatomy.trunk):
                    self._feeds.after(module, partial(self._note_early, False), always=True)
            if site.is_input:
                feed = partial(self._feed_input, point, site)
                self._feeds.before(site.module, feed, first=self._first)
            else:
                feed = partial(self._feed_output, point, site)
                self._feeds.after(site.module, feed, first=self._first)
        return self

    def __exit__(self, *_: object) -> None:
        self._feeds.remove()
        # A HookPoint and its hooks form a cycle, which would keep the activations that the hooks
        # refer to until the garbage collector next ran.
        for point in self.hook_dict.values():
            point.remove_hooks()

    def _note_early(self, early: bool, *_: object) -> None:
        """A logit lens calls the final norm before the last block is done, and so does nanochat."""
        self._early = early

    def _note_grid(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._grid = tuple(hidden_input(args, kwargs).shape[:2])

    def _through(self, point: HookPoint, site: Site, tensor: Tensor) -> Tensor:
        if site.kind == "final" and self._early:
            return tensor
        shaped = tensor
        if site.kind == "head":
            shaped = tensor.unflatten(-1, (self.anatomy.n_heads, -1))
        elif tensor.ndim == 2 and self._grid:  # Some MLPs run on flattened tokens.
            shaped = tensor.unflatten(0, self._grid)
        result: Tensor = point(shaped)
        return tensor if result is shaped else result.reshape(tensor.shape)

    def _feed_input(
        self, point: HookPoint, site: Site, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Arguments | None:
        tensor = hidden_input(args, kwargs)
        result = self._through(point, site, tensor)
        if result is tensor:
            return None
        if args:
            return (result, *args[1:]), kwargs
        return args, {**kwargs, "hidden_states": result}

    def _feed_output(self, point: HookPoint, site: Site, _: object, output: Any) -> Any:
        tensor = hidden_output(output)
        result = self._through(point, site, tensor)
        if result is tensor:
            return None
        return result if isinstance(output, Tensor) else type(output)((result, *output[1:]))


def hidden_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    tensor: Tensor = args[0] if args else kwargs["hidden_states"]
    return tensor


def hidden_output(output: Any) -> Tensor:
    tensor: Tensor = output if isinstance(output, Tensor) else output[0]
    return tensor
