"""TransformerLens HookPoints, held beside the model and fed by ordinary forward hooks."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformer_lens.hook_points import HookPoint
from transformer_lens.HookedRootModule import HookedRootModule
from transformer_lens.utilities.lm_utils import lm_cross_entropy_loss
from transformer_lens.utilities.slice import Slice

from lenstap.core.errors import InputError, require_choice, warn
from lenstap.instrument.hooks.cache import Cache
from lenstap.instrument.hooks.feeds import Feeds
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.running import parameters_of, run_model
from lenstap.instrument.model.sites import Site, SiteName, find_sites, listed, site_names

#: Says from its name whether a point is meant.
Chooser = Callable[[str], bool]
#: Arguments of TransformerLens's forward, which a Hugging Face model would take and ignore.
_NOT_CARRIED = {"start_at_layer", "stop_at_layer", "past_kv_cache"}


def _is_alias(name: str) -> bool:
    return name.startswith("blocks.") and "hook_" in name


class Taps(HookedRootModule):
    """HookPoints for some sites of a model, live for one `with` block.

        with Taps(anatomy, ["blocks.3.hook_resid_post"]) as taps:
            taps.add_hook("blocks.3.hook_resid_post", function)
            model(tokens)

    Activations are [rows, slots, *site.shape], and patterns [rows, heads, slots, keys].
    Taps that edit pass `first`, so that every reader sees the edited value.
    """

    def __init__(
        self, anatomy: Anatomy, sites: SiteName | Iterable[SiteName], *, first: bool = False
    ) -> None:
        super().__init__()
        sites = listed(sites)
        self.anatomy = anatomy
        #: By the name of each one's HookPoint. One of TransformerLens's aliases stays as given.
        self.sites: dict[str, Site] = {
            name if isinstance(name, str) and _is_alias(name) else site.name: site
            for name in sites
            for site in find_sites(anatomy, name)
        }
        find_sites(anatomy, sites)  # Refuses two sites with one name.
        self._first = first
        self._feeds = Feeds(anatomy, first=first)
        for name in sorted(self.sites, key=len):  # One point may hold another, as modules do.
            *path, leaf = name.split(".")
            owner: nn.Module = self
            for step in path:
                if step not in dict(owner.named_children()):
                    owner.add_module(step, nn.Module())
                owner = owner.get_submodule(step)
            owner.add_module(leaf, HookPoint())
        self.setup()  # type: ignore[no-untyped-call]

    def forward(
        self, tokens: Tensor, attention_mask: Tensor | None = None, **inputs: Any
    ) -> Tensor:
        """The model's logits, for TransformerLens tools that call the hooked module.

        As in TransformerLens, padding on the left does not move a prompt's positions.
        """
        mask = attention_mask
        if mask is not None and mask.ndim == 2 and "position_ids" not in inputs:
            inputs |= self._true_positions(mask.bool())
        return run_model(self.anatomy, tokens, mask, **inputs)

    def _true_positions(self, real: Tensor) -> dict[str, Tensor]:
        anatomy = self.anatomy
        if anatomy.adapted:
            if anatomy.causal and (real[:, 1:] > real[:, :-1]).any():
                raise InputError(f"{anatomy.name} is given no mask, so pad on the right")
            return {}
        # RoBERTa skips padding by itself, and a multimodal model may count in three dimensions.
        own_form = (
            anatomy.config.model_type == "roberta" or anatomy.model.config is not anatomy.config
        )
        if own_form or "position_ids" not in parameters_of(anatomy.model):
            return {}
        slot = torch.arange(real.shape[1], device=real.device)
        return {"position_ids": torch.where(real, real.cumsum(1) - 1, slot)}

    def __enter__(self) -> Self:
        # Two sites may share a module, where each hook that goes first passes the earlier ones.
        names = sorted(self.sites, key=lambda name: self.sites[name].order)
        try:
            for name in reversed(names) if self._first else names:
                point = self.hook_dict[name]
                through = partial(self._through, point)
                self._feeds.add(self.sites[name], through, wanted=point.has_hooks)
        except BaseException:
            self._feeds.remove()
            raise
        return self

    def _through(self, point: HookPoint, activation: Tensor) -> Any:
        return point(activation)

    def __exit__(self, *_: object) -> None:
        self._feeds.remove()
        # A HookPoint and its hooks form a cycle, which would keep the activations that the hooks
        # refer to until the garbage collector next ran.
        for point in self.hook_dict.values():
            point.remove_hooks("both")


def _copied(point: HookPoint, tensor: Tensor) -> Tensor:
    """Hooks get a copy, which they may change in place: autograd may need the original."""
    if point.bwd_hooks and torch.is_grad_enabled() and not tensor.requires_grad:
        tensor = tensor.detach().requires_grad_()  # A frozen model builds no graph by itself.
    return tensor.clone()


class HookPoints(Taps):
    """What `lt.hook_points` gives: taps that take TransformerLens's everyday calls."""

    def __init__(self, anatomy: Anatomy, sites: SiteName | Iterable[SiteName]) -> None:
        super().__init__(anatomy, sites, first=True)
        for point in self.hook_dict.values():
            vars(point)["forward"] = partial(_copied, point)
        self._ended = False

    def __exit__(self, *_: object) -> None:
        self._ended = True
        super().__exit__()

    def _through(self, point: HookPoint, activation: Tensor) -> Any:
        # The model gets a copy too: Falcon adds to its MLP's output in place.
        return point(activation).clone()

    def _points(self, site: SiteName) -> set[str]:
        """The names of the points that a site stands for, however it is spelled."""
        if isinstance(site, str) and site in self.sites:
            return {site}
        names = site_names(site, self.anatomy.n_layers)
        return {point for point, own in self.sites.items() if own.name in names}

    def _chooser(self, site: SiteName | Chooser) -> Chooser:
        if callable(site):
            return site
        if not (points := self._points(site)):
            raise InputError(f"there is no hook point at {site!r}; name it in lt.hook_points")
        return points.__contains__

    def add_hook(self, name: SiteName | Chooser, *args: Any, **kwargs: Any) -> None:
        """As in TransformerLens, at any site."""
        super().add_hook(self._chooser(name), *args, **kwargs)

    def hooks(self, fwd_hooks: Any = (), bwd_hooks: Any = (), *args: Any, **kwargs: Any) -> Any:
        """As in TransformerLens, at any site. `run_with_hooks` comes through here."""
        forward, backward = (
            [(self._chooser(site), hook) for site, hook in each] for each in (fwd_hooks, bwd_hooks)
        )
        return super().hooks(forward, backward, *args, **kwargs)  # type: ignore[arg-type]

    def forward(
        self,
        tokens: Tensor,
        attention_mask: Tensor | None = None,
        *,
        return_type: str | None = "logits",
        loss_per_token: bool = False,
        **inputs: Any,
    ) -> Any:
        """The "logits", the mean next-token "loss" over real tokens, "both", or None."""
        require_choice("return_type", return_type, ("logits", "loss", "both", None))
        if self._ended:
            raise InputError("the block of lt.hook_points has ended, so no hook would run")
        if not isinstance(tokens, Tensor) or tokens.ndim != 2:
            got = list(tokens.shape) if isinstance(tokens, Tensor) else type(tokens).__name__
            raise InputError(f"hook points take token ids as [rows, slots], not {got}; tokenize")
        for name in _NOT_CARRIED.intersection(inputs):
            if inputs.pop(name) is not None:
                raise InputError(f"hook points run the model's own forward, which has no {name}=")
        if return_type in ("loss", "both") and self.anatomy.predicts != "next":
            raise InputError(f"{self.anatomy.name} predicts no next token, so it has no loss")
        logits = super().forward(tokens, attention_mask, **inputs)
        if return_type in ("logits", None):
            return logits if return_type else None
        mask = None if attention_mask is None else attention_mask.to(logits.device)
        loss = lm_cross_entropy_loss(logits.float(), tokens.to(logits.device), mask, loss_per_token)
        return loss if return_type == "loss" else (logits, loss)

    def run_with_cache(  # type: ignore[override]
        self,
        tokens: Tensor,
        *args: Any,
        names_filter: Any = None,
        pos_slice: Any = None,
        return_cache_object: bool = True,
        **kwargs: Any,
    ) -> tuple[Any, Any]:
        """The output and a `Cache`. With `incl_bwd`, that has gradients too, as `NAME_grad`."""
        is_scalar = kwargs.get("return_type") == "loss" and not kwargs.get("loss_per_token")
        if kwargs.get("incl_bwd") and not (is_scalar and torch.is_grad_enabled()):
            raise InputError('incl_bwd needs return_type="loss", and gradients switched on')
        if names_filter is not None and not callable(names_filter):
            points = {site: self._points(site) for site in listed(names_filter)}
            if absent := [site for site in points if not points[site]]:
                warn(f"there is no hook point at {absent[0]!r}, so the cache lacks it")
            names_filter = set().union(*points.values()).__contains__
        output, found = super().run_with_cache(tokens, *args, names_filter=names_filter, **kwargs)
        # TransformerLens tells the axis of slots from the name, which a module's path cannot say.
        kept, has_rows = Slice.unwrap(pos_slice), not kwargs.get("remove_batch_dim")
        for name, value in found.items():
            site = self.sites.get(name) or self.sites[name.removesuffix("_grad")]
            found[name] = kept.apply(value, dim=has_rows + site.traits.over_keys)
        if not return_cache_object:
            return output, found
        mask = args[0] if args else kwargs.get("attention_mask")
        mask = torch.ones_like(tokens) if mask is None else mask
        cache = Cache(found, self.anatomy, kept.apply(tokens, 1), kept.apply(mask.bool(), 1))
        cache.has_batch_dim = has_rows
        return output, cache
