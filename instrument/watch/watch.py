"""Observe a model inside somebody else's loop."""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from types import TracebackType
from typing import Any, Literal, Self

import torch
from torch import Tensor

from lenstap.core.errors import InputError, first_line, require_choice, require_count, warn
from lenstap.core.values import as_python
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.indices import IndicesLike
from lenstap.instrument.model.running import NO_MPS
from lenstap.instrument.model.sites import SiteName, find_sites, listed, state_sites
from lenstap.instrument.observer import Observer, Source, Tag
from lenstap.instrument.watch.selection import ShownSite, TokenFilter
from lenstap.instrument.watch.spans import choose_positions
from lenstap.instrument.watch.steps import StepTracker
from lenstap.instrument.watch.trouble import ObserverGroup

# Tags become columns beside these.
_COLUMNS = ("step", "row", "position", "token_id", "sequence", "training", "rank", "state")


def watch(
    model: torch.nn.Module | Anatomy,
    *observers: Observer,
    every: int = 1,
    states: Iterable[int] | None = None,
    sites: SiteName | Iterable[SiteName] | None = None,
    heads: IndicesLike = None,
    token_ids: Iterable[int] | None = None,
    positions: IndicesLike = None,
    first_step: int = 0,
    on_error: Literal["raise", "warn"] = "raise",
    tokenizer: Any = None,
) -> "Watch":
    """Show a model's activations to observers, for the length of a `with` block.

        with lt.watch(model, lt.Capture("runs/a"), identity, every=10):
            trainer.train()

    Args:
        every: Watch the forward calls whose number is a multiple of this.
        states: The states to show, from 0 to L + 1; negative ones count from the end.
        sites: Sites to show: short or TransformerLens names, modules' paths, or `lt.features`.
            Without this or `states`, every state is shown.
        heads: Show only these heads, at the sites that have heads.
        token_ids: Show only these tokens.
        positions: Show only these positions: numbers or slices, counted over real tokens.
            Negative ones count from each sequence's end. The names "prompt", "generated",
            "system", "user", "assistant" and "image" may stand among them.
        first_step: The number of the first forward call, for a run that resumes.
        on_error: With "warn" the loop goes on, without an observer that fails or past a step
            that cannot be read.
        tokenizer: Its chat template shows the roles. By default it is the model's own.
    """
    require_count("every", every)
    require_choice("on_error", on_error, ("raise", "warn"))
    if not observers or not all(isinstance(observer, Observer) for observer in observers):
        raise InputError(f"watch needs observers, such as lt.Identity(); got {observers!r}")
    if len(set(map(id, observers))) < len(observers):
        raise InputError("an observer is listed twice, and would count every token twice")
    anatomy = Anatomy.of(model)
    shown = _shown(anatomy, states, sites, heads)
    where = None if positions is None else choose_positions(anatomy, positions, tokenizer)
    selection = TokenFilter(_counts("token_ids", token_ids), where)
    if selection.token_ids and max(selection.token_ids) >= anatomy.vocab_size:
        raise InputError(
            f"token id {max(selection.token_ids)} is outside a vocabulary of {anatomy.vocab_size}"
        )
    require_count("first_step", first_step, least=0)
    steps = StepTracker(anatomy, shown, selection, every)
    steps.next = int(first_step)
    numbered = tuple(one.state for one in shown if one.state is not None)
    named = tuple(one.described() for one in shown if one.state is None)
    if named and all(type(observer).update_site is Observer.update_site for observer in observers):
        warn(f"no observer has `update_site`, so none will see {named[0].name}")
    digests = tuple((one.site.name, own.digest()) for one in shown if (own := one.site.features))
    sizes = anatomy.n_layers, anatomy.d_model
    source = Source(anatomy.name, *sizes, numbered, anatomy, named=named, digests=digests)
    return Watch(steps, source, observers, strict=on_error == "raise")


def _shown(
    anatomy: Anatomy, states: Iterable[int] | None, sites: Any, heads: Any
) -> list[ShownSite]:
    """In the order of a forward."""
    wanted = [] if sites is None else listed(sites)
    if sites is not None and not wanted:
        raise InputError("sites is empty, so nothing would be watched")
    if states is not None or sites is None:
        wanted += resolve_states(states, anatomy.n_states)
    found = sorted(find_sites(anatomy, wanted), key=lambda site: site.order)
    if heads is not None and not any(site.has_heads for site in found):
        raise InputError("heads= needs a site that has heads: q, k, v, pattern or head")
    numbers = {name: state for state, name in enumerate(state_sites(anatomy.n_layers))}
    return [
        ShownSite(
            site, numbers.get(site.name), site.choose_heads(heads) if site.has_heads else None
        )
        for site in found
    ]


def resolve_states(states: Iterable[int] | None, n_states: int) -> tuple[int, ...]:
    chosen = _listed("states", range(n_states) if states is None else states)
    if not chosen or any(state not in range(-n_states, n_states) for state in chosen):
        raise InputError(f"states must be some of 0 to {n_states - 1}; got {chosen}")
    return tuple(sorted({int(state) % n_states for state in chosen}))


def _counts(name: str, values: Iterable[int] | None) -> tuple[int, ...] | None:
    if values is None:
        return None
    given = _listed(name, values)
    if not given:
        raise InputError(f"{name} is empty, so nothing would be watched")
    for value in given:
        require_count(f"each of {name}", value, least=0)
    return tuple(map(int, given))


def _listed(name: str, values: Any) -> list[Any]:
    plain = as_python(values)
    if isinstance(plain, str) or not isinstance(plain, Iterable):
        raise InputError(f"{name} must be a list of whole numbers; got {values!r}")
    return list(plain)


def _tag(name: str, value: Any) -> Tag | tuple[Tag, ...]:
    if name in _COLUMNS or not name.isidentifier():
        raise InputError(
            f"a tag cannot be named {name!r}: use an identifier other than {', '.join(_COLUMNS)}"
        )
    value = as_python(value)
    per_row = isinstance(value, list | tuple | range)
    values = tuple(map(as_python, value)) if per_row else (value,)
    if not all(isinstance(one, str | int | float) for one in values):
        raise InputError(
            f"tag {name!r} must be a text, number or boolean, or a list with one for each row; "
            f"got {value!r}"
        )
    if len({isinstance(one, str) for one in values}) > 1:
        raise InputError(f"tag {name!r} mixes texts and numbers")
    return values if per_row else values[0]


class Watch:
    """What `watch` returns. Entered again later, it goes on counting steps."""

    def __init__(
        self, steps: StepTracker, source: Source, observers: tuple[Observer, ...], *, strict: bool
    ) -> None:
        self._steps, self._source, self._observers, self._strict = steps, source, observers, strict
        self._stack: ExitStack | None = None

    @property
    def step(self) -> int:
        """The number that the next forward call will get."""
        return self._steps.next

    @step.setter
    def step(self, number: int) -> None:
        require_count("step", number, least=0)
        self._steps.next = int(number)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def tag(self, **tags: Any) -> None:
        """Label the steps from here on, with one value each or one for every row.

        In `generate`, a prompt's value goes to all its samples. Each call replaces earlier tags.
        """
        checked = {name: _tag(name, value) for name, value in tags.items()}
        self._steps.selection = replace(self._steps.selection, tags=checked)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def select(self, mask: Tensor | None) -> None:
        """From here on, show only the slots where this [rows, slots] mask is true.

        In `generate` it may be given for the prompts, and a mask of one column chooses whole rows.
        """
        if mask is not None:
            try:
                mask = torch.as_tensor(mask).detach()
            except (TypeError, ValueError, RuntimeError) as error:
                raise InputError(f"the mask is no tensor: {first_line(error)}") from error
            if mask.ndim != 2:
                raise InputError(f"the mask must be [rows, slots]; got {tuple(mask.shape)}")
        self._steps.selection = replace(self._steps.selection, mask=mask)

    def __enter__(self) -> Self:
        if self._stack is not None:
            raise InputError("this watch is already open; for a nested one, call lt.watch again")
        if self._source.anatomy is not None and self._source.anatomy.device.type == "mps":
            raise InputError(NO_MPS)
        group = ObserverGroup(self._observers, strict=self._strict)
        with ExitStack() as stack:
            for observer in self._observers:
                observer.start(self._source)
                stack.push(partial(_close, group, observer))
            stack.enter_context(self._steps.following(group))
            self._stack = stack.pop_all()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        stack, self._stack = self._stack, None
        if stack is not None:
            stack.__exit__(kind, error, traceback)
            if error is None and (shortfall := self._steps.warnings.shortfall()):
                warn(shortfall)


def _close(group: ObserverGroup, observer: Observer, _: object, error: Any, __: object) -> None:
    group.close(observer, error)
