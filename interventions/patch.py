"""Change activations for the length of one `with` block."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from transformer_lens.ActivationCache import ActivationCache

from lenstap.core import private
from lenstap.core.errors import InputError, LenstapError, warn
from lenstap.instrument.hooks.cache import Cache
from lenstap.instrument.hooks.feeds import Feeds
from lenstap.instrument.hooks.hooks import Hooks
from lenstap.instrument.hooks.taps import HookPoints
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.indices import Indices, IndicesLike
from lenstap.instrument.model.provenance import altering
from lenstap.instrument.model.sites import Site, SiteName, every_site, find_sites, listed
from lenstap.instrument.watch.spans import Spans, choose_positions
from lenstap.interventions.editor import CachedTokens, SiteEditor, Value
from lenstap.interventions.forwards import Forward, ForwardTracker


@contextmanager
def patch(
    model: nn.Module | Anatomy,
    site: SiteName | Iterable[SiteName],
    value: Value | float | ActivationCache | Mapping[str, Tensor],
    *,
    position: int | Sequence[int] | Tensor | slice | None = None,
    positions: IndicesLike = None,
    head: IndicesLike = None,
    tokenizer: Any = None,
) -> Iterator[None]:
    """Replace an activation in every forward call inside the block, those of `generate` too.

        with lt.patch(model, 6, donor_state, position=4):
            logits = model(tokens).logits

    Args:
        site: A state's number, a TransformerLens name, a short name for that site in every
            block, a module's path, `lt.features`, a name from a table of edges ("a5.h5",
            "a5.h5<q>", "m3", "input"), or a list.
        value: The new activation, or a function from the old one to it. It is shaped as in
            TransformerLens, without the axis of slots if `position` is given; a tensor may be
            anything that broadcasts, or a number. From a result of `lt.cache`, the chosen part is
            taken.
        position: One for all rows or one for each, counted over real tokens, so that padding
            and a KV cache do not move it. Negative ones count from each call's last real token.
        positions: In place of `position`, several for every row: numbers, slices, or the names
            "prompt", "generated", "system", "user", "assistant" and "image". The value
            covers all slots, and only these take it.
        head: The heads to patch, as a list or slice in the value's order, or one number to drop
            the axis of heads.
        tokenizer: Its chat template shows the roles. By default it is the model's own.
    """
    anatomy = Anatomy.of(model)
    where = _where(anatomy, position, positions, tokenizer)
    if isinstance(value, Real):
        value = torch.tensor(float(value), device="cpu")
    editors = [_editor(one, heads, value, where) for one, heads in _targets(anatomy, site, head)]
    if not editors:
        raise InputError("site is empty, so nothing would be patched")
    described = (part for e in editors for part in (e.site.name, e.heads, e.value, e.site.features))
    with altering(anatomy, where, *described), _Patch(anatomy, editors).applied():
        yield
    # Only now, so that no hook waits for the device.
    for editor in editors:
        if editor.cached is not None:
            editor.cached.require_fit()
    if (missed := next((editor for editor in editors if not editor.reached), None)) is not None:
        asked = position if isinstance(where, Tensor) else where
        outcome = f"missed a row that has no token at position {asked}"
        if missed.reached is None:
            outcome = "changed nothing: the model was not called, or never came to that site"
        warn(f"the patch at {missed.site.name} {outcome}")


@contextmanager
def hook_points(
    model: nn.Module | Anatomy, sites: SiteName | Iterable[SiteName] | None = None
) -> Iterator[HookPoints]:
    """TransformerLens HookPoints on the unchanged model, at these sites or at all that it has.

        with lt.hook_points(model, ["head"]) as points:
            points.add_hook("blocks.9.attn.hook_z", function)
            model(tokens)

    `points` is a `HookedRootModule`, so `run_with_cache`, `run_with_hooks` and backward hooks
    work as they do there. With gradient checkpointing, call `backward` inside the block.
    """
    anatomy = Anatomy.of(model)
    taps = HookPoints(anatomy, every_site(anatomy) if sites is None else sites)
    warned: list[bool] = []

    def on_late_backward(_: Forward) -> None:
        if not warned:
            warned.append(True)
            warn(
                "gradient checkpointing is running blocks again without their hook points, so "
                "gradients are wrong if a hook changed anything; call backward inside the block"
            )

    def note_if_hooked(name: str, *_: object) -> None:
        if taps.hook_dict[name].has_hooks("fwd"):
            forwards.note_edit()

    forwards = ForwardTracker(anatomy, on_late_backward)
    with altering(anatomy, taps), taps, Hooks() as hooks:
        forwards.follow(hooks, 0)
        for name, site in taps.sites.items():
            hooks.before(site.module, partial(note_if_hooked, name))
        try:
            yield taps
        finally:
            forwards.close()


class _Patch:
    """The hooks of one `lt.patch`.

    If `backward` comes after the block and gradient checkpointing repeats a patched forward, the
    hooks are attached again until that backward pass ends.
    """

    def __init__(self, anatomy: Anatomy, editors: Sequence[SiteEditor]) -> None:
        self._anatomy, self._editors = anatomy, editors
        spans = where if isinstance(where := editors[0].where, Spans) else None
        self._forwards = ForwardTracker(anatomy, self._on_late_backward, spans)
        self._feeds = Feeds(anatomy, first=True)
        self._attached = False

    @contextmanager
    def applied(self) -> Iterator[None]:
        try:
            self._attach()
            layers = (-1 if e.site.kind == "embed" else e.site.layer for e in self._editors)
            self._forwards.follow(self._feeds, min(layers))
            yield
        finally:
            self._forwards.close()
            self._detach()

    def _attach(self) -> None:
        self._attached = True
        # Two sites may share a module, where each hook that goes first passes the earlier ones.
        for editor in sorted(self._editors, key=lambda editor: editor.site.order)[::-1]:
            self._feeds.add(editor.site, partial(self._edit, editor), wanted=self._is_due)

    def _detach(self) -> None:
        self._attached = False
        self._feeds.remove()

    def _is_due(self) -> bool:
        return self._forwards.current() is not None

    def _edit(self, editor: SiteEditor, activation: Tensor) -> Tensor | None:
        self._forwards.note_edit()
        forward = self._forwards.current()
        return None if forward is None else editor.edit(activation, forward)

    def _on_late_backward(self, forward: Forward) -> None:
        if forward.repeats_trunk:
            raise LenstapError(
                "the whole model is checkpointed, and was run again without its patch; call "
                "backward inside the block of lt.patch"
            )
        if not self._attached:
            self._attach()
            private.after_backward(self._detach)


def _where(
    anatomy: Anatomy, position: Any, positions: IndicesLike, tokenizer: Any
) -> Tensor | Indices | Spans | None:
    if position is not None and positions is not None:
        raise InputError("give position or positions, not both")
    if positions is not None or isinstance(position, slice):
        return choose_positions(anatomy, position if positions is None else positions, tokenizer)
    if position is None:
        return None
    problem = InputError(f"position must be a whole number, or one for each row; got {position}")
    try:
        each = position if isinstance(position, Tensor) else torch.tensor(position, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        raise problem from None
    if each.ndim > 1 or each.is_floating_point() or each.dtype == torch.bool:
        raise problem
    return each.reshape(-1, 1)


def _targets(anatomy: Anatomy, names: Any, head: IndicesLike) -> list[tuple[Site, IndicesLike]]:
    """Each site once, with the heads that are asked of it."""
    found: dict[tuple[str, int | None], Site] = {}
    head = list(head) if isinstance(head, Iterator) else head
    for name in listed(names):
        own_head, text = None, name if isinstance(name, str) else ""
        if match := re.fullmatch(r"a(\d+)\.h(\d+)(?:<([qkv])>)?", text):
            if head is not None:
                raise InputError(f"{name} names its head already, so head= cannot be given too")
            name, own_head = f"blocks.{match[1]}.{match[3] or 'head'}", int(match[2])
        elif match := re.fullmatch(r"([am])(\d+)", text):
            name = f"blocks.{match[2]}.{'mlp_out' if match[1] == 'm' else 'attn_out'}"
        elif text in ("input", "embedding"):
            name = 0
        sites = find_sites(anatomy, name)
        find_sites(anatomy, [*found.values(), *sites])  # Refuses two sites with one name.
        found |= {(site.name, own_head): site for site in sites}
    return [(site, head if own is None else own) for (_, own), site in found.items()]


def _editor(
    site: Site, head: IndicesLike, value: Any, where: Tensor | Indices | Spans | None
) -> SiteEditor:
    heads, own = site.choose_heads(head), _value_at(site, value)
    if _is_list(head) and not isinstance(head, set | frozenset):
        heads = tuple(dict.fromkeys(n for one in head for n in site.choose_heads(one) or ()))
    one_head = head is not None and not isinstance(head, slice) and not _is_list(head)
    # A cache of one token for each prompt broadcasts, whatever their lengths.
    kept = value.kept if isinstance(value, Cache) and value.mask.shape[1] > 1 else None
    cached = kept and CachedTokens(kept, is_pattern=site.traits.over_keys)
    return SiteEditor(site, own, where, heads, one_head, own is not value, cached)


def _is_list(value: Any) -> bool:
    return isinstance(value, Iterable) and getattr(value, "ndim", 1) > 0


def _value_at(site: Site, value: Any) -> Value:
    if isinstance(value, ActivationCache | Mapping):
        try:
            value = value[site.name]
        except KeyError:
            raise InputError(f"the cache has no {site.name} to patch with") from None
    if not isinstance(value, Tensor) and not callable(value):
        raise InputError(f"a patch's value must be or return a tensor; got {type(value)}")
    found: Value = value
    return found
