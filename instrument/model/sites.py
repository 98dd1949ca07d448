"""The one table of the sites that lenstap reads and patches, and finding them by name."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeGuard, Union

from lenstap.core.errors import InputError
from lenstap.core.values import as_python
from lenstap.instrument.model.indices import Indices, IndicesLike
from lenstap.instrument.model.placement import Access, ColumnShare, is_parallel, place_of

if TYPE_CHECKING:  # The command line reads the table without importing torch.
    from torch import Tensor, nn

    from lenstap.instrument.model.anatomy import Anatomy
    from lenstap.instrument.model.features import Features


@dataclass(frozen=True)
class SiteKind:
    """What holds for a kind of site in every model. `placement.py` finds its module."""

    #: TransformerLens's name. Inside a block, it follows "blocks.N.".
    hook: str
    #: Whether a token's numbers mean something one by one, so that a sweep may take `neurons=`.
    has_neurons: bool = False
    #: Whether the last axis runs over the keys, and the heads come before the slots.
    over_keys: bool = False
    #: Whether its own block's attention carries a change to later tokens.
    reaches_later: bool = False
    #: Whether it may lie inside the MLP.
    in_mlp: bool = False
    #: Whether a model has it once, and not once in each block.
    once: bool = False


EMBED, FINAL = "hook_embed", "ln_final.hook_out"
#: By short name, in the order in which a forward reaches them.
KINDS = {
    "embed": SiteKind(EMBED, reaches_later=True, once=True),
    "resid_pre": SiteKind("hook_resid_pre", reaches_later=True),
    # Named by its path, so it may be anywhere in the block. Its output comes before any other
    # site that is taken from that output.
    "module": SiteKind("", has_neurons=True, reaches_later=True, in_mlp=True, once=True),
    "q": SiteKind("attn.hook_q"),
    "k": SiteKind("attn.hook_k", reaches_later=True),
    "v": SiteKind("attn.hook_v", reaches_later=True),
    "pattern": SiteKind("attn.hook_pattern", over_keys=True),
    "head": SiteKind("attn.hook_z"),
    "attn_out": SiteKind("hook_attn_out"),
    "resid_mid": SiteKind("hook_resid_mid"),
    "router": SiteKind("mlp.hook_router", has_neurons=True, in_mlp=True),
    "neurons": SiteKind("mlp.hook_post", has_neurons=True, in_mlp=True),
    "mlp_out": SiteKind("hook_mlp_out", in_mlp=True),
    "resid_post": SiteKind("hook_resid_post"),
    "final": SiteKind(FINAL, once=True),
}
#: The sites that are given by a short name, with TransformerLens's names.
SHORT_NAMES = {name: kind.hook for name, kind in KINDS.items() if name not in ("module", "final")}
#: Those of an ordinary block, which has no experts.
BLOCK_SITES = {name: hook for name, hook in SHORT_NAMES.items() if name not in ("embed", "router")}
_IN_BLOCKS = {
    spelling: name
    for name, kind in KINDS.items()
    if not kind.once
    for spelling in (name, kind.hook)
} | {
    "hook_in": "resid_pre",
    "hook_out": "resid_post",
    "attn.hook_out": "attn_out",
    "mlp.hook_out": "mlp_out",
}
#: A state's number, a short name, a name such as "blocks.3.attn.hook_z" or "blocks.3.head", a
#: module's path, the features of a site, or a site that was found earlier.
SiteName = Union[int, str, "Features", "Site"]


def block_site(kind: str, layer: int) -> str:
    """TransformerLens's name for a site."""
    return KINDS[kind].hook if KINDS[kind].once else f"blocks.{layer}.{KINDS[kind].hook}"


def state_sites(n_layers: int) -> tuple[str, ...]:
    """The names of states 0 to L + 1."""
    leaving = (block_site("resid_post", layer) for layer in range(n_layers))
    return (block_site("resid_pre", 0), *leaving, FINAL)


def site_names(sites: SiteName | Iterable[SiteName], n_layers: int) -> tuple[str, ...]:
    """Full names, each once and in the order given. With no model to ask, a path stays as it is."""
    names: list[str] = []
    for site in listed(sites):
        if is_features(site):
            names.append(site.name or f"{site_names(site.site, n_layers)[0]}.features")
        else:
            names += [block_site(*place) for place in _places(site, n_layers)] or [site]
    return tuple(dict.fromkeys(names))


def listed(sites: Any) -> list[Any]:
    """One site or several, as a list."""
    plain = as_python(sites)
    return list(plain) if isinstance(plain, Iterable) and not isinstance(plain, str) else [plain]


def kind_in_every_block(name: object) -> str | None:
    """The short name, if this one names a site in every block."""
    return _IN_BLOCKS.get(name) if isinstance(name, str) else None


def is_features(site: object) -> "TypeGuard[Features]":
    return all(hasattr(site, name) for name in ("site", "encoded"))


def _places(site: Any, n_layers: int) -> list[tuple[str, int]]:
    """Kinds and layers. There are none for a name that is not in the table."""
    if not isinstance(site, str):
        if callable(site) or isinstance(site, list | tuple):
            raise InputError(
                "expected one site: a state's number, a name, a module's path, or "
                f"lt.features(site, encode=, decode=); got a {type(site).__name__}"
            )
        if isinstance(site, bool) or site not in range(-n_layers - 2, n_layers + 2):
            raise InputError(f"states must be some of 0 to {n_layers + 1}; got {site!r}")
        site = state_sites(n_layers)[int(site)]
    if site == FINAL:
        return [("final", n_layers)]
    if site in ("embed", EMBED):
        return [("embed", 0)]
    if site in _IN_BLOCKS:
        return [(_IN_BLOCKS[site], layer) for layer in range(n_layers)]
    match = re.fullmatch(r"blocks\.(\d+)\.(.+)", site)
    if not match or match[2] not in _IN_BLOCKS:
        return []
    if int(match[1]) >= n_layers:
        raise InputError(f"{site} does not exist: the blocks are 0 to {n_layers - 1}")
    return [(_IN_BLOCKS[match[2]], int(match[1]))]


@dataclass(frozen=True, eq=False)
class Site:
    """A place in one model. `activation` reads it, and `replaced` writes it."""

    name: str
    kind: str
    #: What comes before the blocks counts as layer 0, and what follows them as layer L.
    layer: int
    module: "nn.Module"
    access: Access
    #: For one token: (width,), (heads, d_head), or (heads, -1) for a pattern over the keys.
    shape: tuple[int, ...]
    share: ColumnShare | None = None
    #: What the block multiplies the module's output by, before adding it to the stream.
    scale: float = 1.0
    #: Where one module stands in the stack several times: which of them this is, and of how many.
    turn: int = 0
    turns: int = 1
    #: For a site of features: the site that they encode, and how.
    encoded: "Site | None" = None
    features: "Features | None" = None

    @property
    def traits(self) -> SiteKind:
        return KINDS[self.kind]

    @property
    def is_input(self) -> bool:
        return self.access in ("input", "residual")

    @property
    def has_heads(self) -> bool:
        return len(self.shape) == 2

    @property
    def heads(self) -> int:
        """1 at a site without heads. Keys and values count KV heads."""
        return self.shape[0] if self.has_heads else 1

    @property
    def width(self) -> int | None:
        """The numbers that a token has here, over all heads. A pattern's vary with the text."""
        return None if self.traits.over_keys else math.prod(self.shape)

    @property
    def order(self) -> tuple[int, int, bool]:
        """Sorts sites as a forward reaches them. Two names for one place are equal."""
        return self.layer, list(KINDS).index(self.kind), self.features is not None

    def choose_heads(self, heads: IndicesLike) -> tuple[int, ...] | None:
        """Their numbers, rising, or an error if one does not exist. None stays None."""
        if heads is None:
            return None
        if not self.has_heads:
            raise InputError(
                f"heads need a site that has them, such as blocks.N.attn.hook_z; got {self.name}"
            )
        return tuple(Indices.of(heads, "heads").all_among(self.heads, f"a head of {self.name}"))

    def activation(self, tensor: "Tensor") -> "Tensor":
        """[..., *shape] from the module's tensor, whose last axis holds all of a token."""
        if self.features is not None and self.encoded is not None:
            return self.features.encoded(self.encoded.flat(tensor))
        if self.traits.over_keys:
            return tensor
        flat = self.flat(tensor)
        return flat.reshape(*flat.shape[:-1], *self.shape) if self.has_heads else flat

    def flat(self, tensor: "Tensor") -> "Tensor":
        """As `activation`, with the heads side by side."""
        if self.share is not None:
            groups, start, stop = self.share
            tensor = _grouped(tensor, groups)[..., start:stop].flatten(-2)
        return tensor if self.scale == 1 else tensor * self.scale

    def replaced(self, tensor: "Tensor", activation: "Tensor") -> "Tensor":
        """The module's tensor, with this activation in place of its own."""
        if self.features is not None and self.encoded is not None:
            old = self.encoded.flat(tensor)
            change = self.features.change(old, self.features.encoded(old), activation)
            return self.encoded.replaced(tensor, old + change)
        if self.scale != 1:
            # Scaling there and back would round the numbers that nobody changed.
            own = activation.reshape(tensor.shape) / self.scale
            unchanged = activation.reshape(tensor.shape) == self.flat(tensor)
            return own + (tensor - own).detach().where(unchanged, 0)
        if self.share is None:
            return activation.reshape(tensor.shape)
        groups, start, stop = self.share
        grouped = _grouped(tensor, groups)
        own = activation.reshape(*grouped.shape[:-1], stop - start).to(grouped.dtype)
        return grouped.slice_scatter(own, grouped.ndim - 1, start, stop).reshape(tensor.shape)

    def by_token(self, activation: "Tensor") -> "Tensor":
        """To [rows, slots, *shape] and back: TransformerLens puts a pattern's heads first."""
        return activation.transpose(1, 2) if self.traits.over_keys else activation

    def on_grid(self, tensor: "Tensor", grid: tuple[int, ...]) -> "Tensor":
        """The module's tensor as [rows, slots, width]. Some flatten tokens, or split heads."""
        flattened = tensor.ndim == 2 and grid and len(tensor) == math.prod(grid)
        if flattened:
            return tensor.reshape(*grid, -1)
        return tensor.flatten(2) if tensor.ndim > 3 and not self.traits.over_keys else tensor

    def restart(self, anatomy: "Anatomy") -> tuple[str, int]:
        """The last site from which a patch here can be run again, and the first block to run."""
        if self.kind == "final":
            return FINAL, self.layer
        if self.kind == "resid_post" or self.layer == anatomy.n_layers:
            layer = min(self.layer, anatomy.n_layers - 1)
            return block_site("resid_post", layer), layer + 1
        if self.layer == 0 and self.module not in anatomy.blocks[0].module.modules():
            return EMBED, 0
        return block_site("resid_pre", self.layer), self.layer


def _grouped(tensor: "Tensor", groups: int) -> "Tensor":
    return tensor.reshape(*tensor.shape[:-1], groups, tensor.shape[-1] // groups)


def find_site(anatomy: "Anatomy", name: SiteName) -> Site:
    """One site, or an error that says why the model lacks it."""
    if isinstance(name, Site):
        return name
    if is_features(name):
        return _of_features(anatomy, name)
    if not (places := _places(name, anatomy.n_layers)):
        return _of_module(anatomy, str(name))
    (kind, layer), *others = places
    if others:
        raise InputError(f"{name!r} names a site in every block; pick one: {block_site(kind, 0)!r}")
    if (site := _locate(anatomy, kind, layer)) is None:
        raise _lacking(anatomy, kind, f"block {layer}")
    return site


def find_sites(anatomy: "Anatomy", sites: SiteName | Iterable[SiteName]) -> tuple[Site, ...]:
    """Each once, in the order given. A short name means every block that has that site."""
    found: list[Site] = []
    for name in listed(sites):
        if kind := kind_in_every_block(name):
            if not (everywhere := sites_of_kind(anatomy, kind)):
                raise _lacking(anatomy, kind, "any block")
            found += everywhere
        else:
            found.append(find_site(anatomy, name))
    by_name = {site.name: site for site in found}
    for site in found:
        if by_name[site.name].features != site.features:
            raise InputError(f"two sites are called {site.name}; give lt.features another name=")
    return tuple(by_name.values())


def sites_of_kind(anatomy: "Anatomy", kind: str) -> list[Site]:
    """From the blocks that have one, which may be none."""
    located = (_locate(anatomy, kind, layer) for layer in range(anatomy.n_layers))
    return [site for site in located if site is not None]


def every_site(anatomy: "Anatomy") -> list[str]:
    """The names of all the table's sites that a model has, in the order of a forward."""
    kinds = (name for name, kind in KINDS.items() if not kind.once)
    sites = (site for kind in kinds for site in sites_of_kind(anatomy, kind))
    return [EMBED, *(site.name for site in sorted(sites, key=lambda site: site.order)), FINAL]


def _lacking(anatomy: "Anatomy", kind: str, where: str) -> InputError:
    parallel = kind == "resid_mid" and is_parallel(anatomy)
    reason = ": its attention and MLP run side by side" if parallel else ""
    if anatomy.adapted:
        reason = "; give lt.adapt the parts= of a block, and n_heads="
    return InputError(f"{anatomy.name} has no {kind} site in {where}{reason}")


def _locate(anatomy: "Anatomy", kind: str, layer: int) -> Site | None:
    index = min(layer, anatomy.n_layers - 1)
    block = anatomy.blocks[index]
    place = place_of(anatomy, block, kind)
    if place.module is None or not all(place.shape):
        return None
    site = Site(block_site(kind, layer), kind, layer, place.module, *place[1:])
    if place.module in (anatomy.embedding, anatomy.final_norm):
        return site
    same = [other.module is block.module for other in anatomy.blocks]
    return replace(site, turn=sum(same[:index]), turns=sum(same))


def _of_module(anatomy: "Anatomy", path: str) -> Site:
    from lenstap.instrument.model.module_outputs import module_at, output_of

    if (module := module_at(anatomy, path)) is None:
        if part := re.fullmatch(r"a(\d+)\.h(\d+)(?:<([qkv])>)?|m(\d+)", path):
            name = f"blocks.{part[1] or part[4]}.{part[3] or ('head' if part[1] else 'mlp_out')}"
            head = f", and choose its head {part[2]}" if part[2] else ""
            raise InputError(f"only lt.patch takes {path!r} as a site; here give {name!r}{head}")
        raise InputError(
            f"unknown site {path!r}; expected a state's number, one of {', '.join(SHORT_NAMES)}, "
            f"blocks.N. and then one of {', '.join(BLOCK_SITES.values())}, {FINAL}, or a "
            "module's path from model.named_modules()"
        )
    for known, name in ((anatomy.embedding, EMBED), (anatomy.final_norm, FINAL)):
        if module is known:
            return replace(find_site(anatomy, name), name=path)
    layer, shape = output_of(anatomy, module, path)
    return Site(path, "module", layer, module, "output", shape)


def _of_features(anatomy: "Anatomy", features: "Features") -> Site:
    encoded = find_site(anatomy, features.site)
    if encoded.width is None or encoded.features is not None:
        raise InputError(f"{encoded.name} can have no features; choose a site of plain vectors")
    (name,) = site_names(features, anatomy.n_layers)
    features, count = features.tried_on(anatomy, encoded)
    return replace(encoded, name=name, shape=(count,), encoded=encoded, features=features)
