"""Reading some sites at some tokens of one forward."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, partial

import torch
from torch import Tensor

from lenstap.core.devices import to_device
from lenstap.core.errors import LenstapError
from lenstap.instrument.hooks.feeds import Feeds
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.running import ForwardEnded, can_end_early
from lenstap.instrument.model.sites import Site, SiteName, find_sites


def read_sites(
    anatomy: Anatomy,
    sites: SiteName | Iterable[SiteName],
    forward: Callable[[], object],
    at: tuple[Tensor, Tensor] | None = None,
    *,
    stop_early: bool = False,
    missing_ok: bool = False,
) -> dict[str, Tensor]:
    """Call `forward`, and return copies of its activations by name, in the order asked for.

    The model computes exactly what it would have. Each copy stays on its site's device.

    Args:
        at: The rows and slots of n tokens, for [n, *site.shape]. Negative slots count from the
            end. Without it, activations are whole and shaped as in TransformerLens.
        stop_early: End the forward once every site is read, if the model's wrappers allow it.
        missing_ok: Leave out a site that the forward never reaches, which is otherwise an error.
    """
    wanted = find_sites(anatomy, sites)
    found: dict[str, Tensor] = {}

    @cache
    def tokens_on(device: torch.device) -> tuple[Tensor, ...]:
        return tuple(to_device(index, device) for index in at or ())

    def keep(site: Site, activation: Tensor) -> None:
        if site.name in found:
            raise LenstapError(f"{site.name} was reached twice in one forward of {anatomy.name}")
        if at is None:
            found[site.name] = activation.detach().clone(memory_format=torch.contiguous_format)
        else:
            found[site.name] = site.by_token(activation.detach())[tokens_on(activation.device)]
        if stop_early and len(found) == len(wanted) and can_end_early(anatomy):
            raise ForwardEnded

    with Feeds(anatomy) as feeds, suppress(ForwardEnded):
        for site in wanted:
            feeds.add(site, partial(keep, site), edits=False)
        forward()
    missing = [site.name for site in wanted if site.name not in found]
    if missing and not missing_ok:
        raise LenstapError(f"the forward of {anatomy.name} does not pass through {missing[0]}")
    return {site.name: found[site.name] for site in wanted if site.name in found}
