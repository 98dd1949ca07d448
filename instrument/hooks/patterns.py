"""What a module forms and does not return: attention patterns, and a router's logits.

Eager attention hands its pattern to us from its softmax. sdpa never forms one, so it is computed
on the side, and the model's own kernel still runs unless somebody edits the pattern.
"""

import threading
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from lenstap.core import private
from lenstap.core.errors import InputError
from lenstap.instrument.hooks import compiled
from lenstap.instrument.hooks.hooks import Hooks, hidden_input
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.sites import Site
from lenstap.instrument.model.tensor_parallel import Group

#: Gets a function that fetches the [rows, heads, slots, keys] pattern or the router's logits, and
#: may return others in their place.
InsideListener = Callable[[Callable[[], Tensor]], Tensor | None]

_SOFTMAXES = (functional.softmax, torch.softmax, Tensor.softmax)
_running = threading.local()


class NotFormedError(InputError):
    """The model never forms this site's activation in one piece."""


def catch_inside(
    hooks: Hooks,
    anatomy: Anatomy,
    site: Site,
    listener: InsideListener,
    *,
    wanted: Callable[[], bool],
    first: bool = False,
) -> None:
    """Call the listener in each run of the site's module for which `wanted()` holds."""
    kernel = private.attention_implementation(anatomy.config)
    if site.traits.over_keys and kernel not in (None, "eager", "sdpa"):
        raise NotFormedError(
            f"{kernel} never forms an attention pattern; first call "
            "model.set_attn_implementation('sdpa')"
        )

    def enter(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if wanted():
            # All listeners share one catcher, so that each sees what those before it wrote.
            catcher = getattr(_running, "catcher", None)
            if catcher is None or catcher.site.module is not site.module or catcher.caught:
                _close()
                make = _PatternCatcher if site.traits.over_keys else _LogitCatcher
                catcher = _running.catcher = make(site, hidden_input(args, kwargs).shape[:2])
                catcher.__enter__()  # type: ignore[no-untyped-call]
            catcher.listeners[listener] = None

    def leave(_: object, output: Any) -> None:
        catcher = _close()
        if catcher is not None and output is not None and catcher.caught != 1:
            for waiting in catcher.listeners:
                waiting(catcher.refuse)

    hooks.before(site.module, enter, first=first)
    hooks.after(site.module, leave, first=True, always=True)
    hooks.on_removal(_close)  # torch calls no hook after a KeyboardInterrupt.


def _close() -> "_Catcher | None":
    catcher: _Catcher | None = vars(_running).pop("catcher", None)
    if catcher is not None:
        catcher.__exit__(None, None, None)  # type: ignore[no-untyped-call]
    return catcher


class _Catcher(TorchFunctionMode):
    _WANTED = ""

    def __init__(self, site: Site, grid: tuple[int, ...]) -> None:
        self.site, self._grid = site, grid
        self.listeners: dict[InsideListener, None] = {}
        self.caught = 0

    def refuse(self) -> Tensor:
        raise NotFormedError(
            f"{self.site.name} is undefined: one run of {type(self.site.module).__name__} formed "
            f"{self.caught} {self._WANTED}"
        )

    def _offer(self, compute: Callable[[], Tensor]) -> Tensor | None:
        """The edited activation, or None if nobody gave one."""
        self.caught += 1
        edited = None

        def fetch() -> Tensor:
            return compute() if edited is None else edited

        for listener in self.listeners:
            result = listener(fetch)
            edited = edited if result is None else result
        return edited


class _LogitCatcher(_Catcher):
    _WANTED = "sets of logits with a linear map"

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        return compiled.outside_graph(self._linear, result) if func is functional.linear else result

    def _linear(self, logits: Tensor) -> Tensor:
        edited = self._offer(lambda: logits)
        return logits if edited is None else edited


class _PatternCatcher(_Catcher):
    _WANTED = "patterns over all its heads with softmax or sdpa"

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is functional.scaled_dot_product_attention:
            return compiled.outside_graph(self._fused, *args, **kwargs)
        result = func(*args, **kwargs)
        return compiled.outside_graph(self._softmax, result) if func in _SOFTMAXES else result

    def _fits(self, tensor: Tensor) -> bool:
        """Heads may be folded into the rows or, for one new token, into the slots."""
        (rows, slots), heads = self._grid, self.site.heads
        counts = [heads, heads // self._group.size] if self._group else [heads]
        return tensor.ndim > 2 and tensor.shape[:-1].numel() in [rows * n * slots for n in counts]

    @cached_property
    def _group(self) -> Group | None:
        """Under tensor parallelism, a rank may form only its own heads' patterns."""
        return Group.of(self.site.module)

    def _offer(self, compute: Callable[[], Tensor]) -> Tensor | None:
        (rows, slots), heads = self._grid, self.site.heads

        def every_head() -> Tensor:
            own = compute()
            own = own.reshape(rows, -1, slots, own.shape[-1])
            if self._group is None or own.shape[1] == heads:
                return own
            return self._group.gather(own.movedim(1, -1), heads).movedim(-1, 1).contiguous()

        return super()._offer(every_head)

    def _like(self, edited: Tensor, own: Tensor) -> Tensor:
        """An edited pattern for the heads that `own` has, and with its first axes."""
        if self._group and edited.shape[:-1].numel() > own.shape[:-1].numel():
            edited = self._group.scatter(edited.movedim(1, -1)).movedim(-1, 1)
        return edited.reshape(*own.shape[:-1], -1)

    def _softmax(self, weights: Tensor) -> Tensor:
        if not self._fits(weights):
            return weights
        # An attention sink takes a share of the softmax, in a last column that is no key.
        keys = weights.shape[-1] - hasattr(self.site.module, "sinks")
        edited = self._offer(lambda: weights[..., :keys].clone())
        if edited is None:
            return weights
        edited = self._like(edited, weights).to(weights.dtype)
        return torch.cat([edited, weights[..., keys:]], -1)

    def _fused(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> Tensor:
        edited = None
        if self._fits(query):
            scale = options.get("scale")
            edited = self._offer(cache(lambda: _pattern(query, key, attn_mask, is_causal, scale)))
        if edited is None:
            return functional.scaled_dot_product_attention(
                query, key, value, attn_mask, dropout_p, is_causal, **options
            )
        weights = self._like(edited, query).to(value.dtype)
        return functional.dropout(weights, dropout_p) @ _for_each_head(value, query)


def _pattern(
    query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None
) -> Tensor:
    exact = torch.promote_types(query.dtype, torch.float32)
    with torch.autocast(query.device.type, enabled=False):
        scores = query.to(exact) @ _for_each_head(key, query).to(exact).mT
    scores = scores * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if mask is None or mask.is_floating_point():
        return (scores if mask is None else scores + mask).softmax(-1).to(query.dtype)
    # As in sdpa, a slot that may read nothing gets zeros.
    weights = scores.masked_fill(~mask, torch.finfo(exact).min).softmax(-1) * mask
    return weights.to(query.dtype)


def _for_each_head(grouped: Tensor, query: Tensor) -> Tensor:
    repeats = query.shape[-3] // grouped.shape[-3]
    return grouped if repeats == 1 else grouped.repeat_interleave(repeats, -3)
