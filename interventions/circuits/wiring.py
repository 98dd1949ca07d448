"""How a model's heads and MLPs write to the residual stream and read from it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lenstap.core.errors import InputError, first_line
from lenstap.instrument.hooks.hooks import Hooks, hidden_output, hooked_by_others
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.rounding import is_rounding, relative_error
from lenstap.instrument.model.running import reads_whole_prompt
from lenstap.instrument.model.sites import FINAL, block_site, find_site, find_sites
from lenstap.instrument.model.tensor_parallel import hides
from lenstap.instrument.model.weights import is_sharded
from lenstap.interventions.circuits.graph import Graph, Numbers, Port, within
from lenstap.interventions.engine.edits import Outputs, Recording, pick
from lenstap.interventions.engine.engine import Engine, PromptLike

#: Some tokens of a recording: their prompts [n] and their positions [n].
Where = tuple[Tensor, Tensor]
SiteHooks = Sequence[tuple[str, Callable[..., Tensor | None]]]

EMBEDDING = block_site("resid_pre", 0)


def receiving_sites(anatomy: Anatomy) -> list[str]:
    """Where the engine takes over from an edge, in every block."""
    kinds, layers = ("q", "k", "v", "mlp_out"), range(anatomy.n_layers)
    sites = [*(block_site(kind, layer) for layer in layers for kind in kinds), FINAL]
    try:
        find_sites(anatomy, sites)
    except InputError as error:
        raise _refusal(anatomy, str(error).removesuffix(".")) from None
    return sites


class Wiring:
    """The stream as a sum of writes, which each receiver reads through its norm, if it has one.

    A block may normalise or scale what its attention and its MLP give, before it adds them.
    A model that does not work so on the given prompt is refused, with the reason.
    """

    def __init__(self, engine: Engine, prompt: PromptLike) -> None:
        self.engine, self._anatomy = engine, engine.anatomy
        anatomy, layers = engine.anatomy, range(engine.anatomy.n_layers)
        kinds = ("resid_pre", "head", "attn_out", "mlp_out")
        #: What a recording must hold for `stream` and `writes`.
        self.sites = [block_site(kind, layer) for layer in layers for kind in kinds]
        self.sites.append(block_site("resid_post", layers[-1]))
        if not anatomy.causal:
            raise _refusal(anatomy, "it reads text in both directions")
        if hides(anatomy.trunk):
            raise _refusal(anatomy, "tensor parallelism splits the weights that edges pass through")
        if hooked_by_others(anatomy.model):
            raise _refusal(
                anatomy, "an open patch or a hook of yours may change what its parts write"
            )
        if reads_whole_prompt(anatomy):
            raise _refusal(anatomy, "its adapter is active only at some tokens")
        if any(b.mlp is None or not b.parts.keys() & {"ln1", "ln1_post"} for b in anatomy.blocks):
            remedy = ", unless lt.adapt is given ln1, ln2 and mlp among its parts" * anatomy.adapted
            raise _refusal(
                anatomy, f"its blocks are not a norm, attention and one MLP module{remedy}"
            )
        #: Where the engine takes over from an edge.
        self.receiving = receiving_sites(anatomy)
        self._found = {name: find_site(anatomy, name) for name in (*self.sites, *self.receiving)}
        kv_heads = {self._found[block_site("k", layer)].heads for layer in layers}
        if len(kv_heads) > 1:
            raise _refusal(anatomy, "its blocks differ in their number of heads")
        self.graph = Graph(len(layers), anatomy.n_heads, kv_heads.pop(), False, anatomy.d_model)
        #: Whether a norm follows attention, so that the heads' changes do not simply add up.
        self.norms_heads = any("ln1_post" in block.parts for block in anatomy.blocks)
        self._check(prompt)

    def site(self, port: Port) -> str:
        """The site that changes when the port's input does."""
        kind = "mlp_out" if port.kind == "mlp" else port.kind
        return FINAL if kind == "logits" else block_site(kind, port.layer)

    def stream(self, run: Recording, port: Port, where: Where) -> Tensor:
        """[n, d_model]: what the port reads, on the device of its norm."""
        if port.kind == "logits":
            return _at(run, "resid_post", port.layer - 1, where).to(self._final_device)
        # A block's input is recorded before accelerate moves it to the block's device.
        device = run.activations[block_site("attn_out", port.layer)].device
        stream = _at(run, "resid_pre", port.layer, where).to(device)
        if port.kind == "mlp" and not self.graph.parallel:
            return stream + _at(run, "attn_out", port.layer, where)
        return stream

    def writers(self) -> Iterator[tuple[str, range]]:
        """Each site that senders write from, and those senders."""
        yield EMBEDDING, range(1)
        for layer in range(self.graph.n_layers):
            first, mlp = self.graph.first_sender(layer), self.graph.first_sender(layer + 1) - 1
            yield block_site("head", layer), range(first, mlp)
            yield block_site("mlp_out", layer), range(mlp, mlp + 1)

    def writes(self, site: str, change: Tensor, chosen: Numbers | None = None) -> Tensor:
        """[senders, n, d_model]: what a change [n, width] at a writer's site gives `landing`.

        `chosen` are some of the site's senders, counted from its first.
        """
        found = self._found[site]
        if found.kind != "head":
            return change[None]
        weight, _ = _affine_map(found.module, change)
        by_head = change.reshape(len(change), *found.shape).transpose(0, 1)
        if not self.norms_heads:
            by_head = self._scale("attn_out", found.layer) * by_head
        return _only(by_head, chosen) @ _only(weight.unflatten(0, found.shape), chosen)

    def landing(self, site: str, run: Recording, where: Where) -> Callable[[Tensor], Tensor]:
        """From one of a site's `writes`, or a sum of them, to the change in a run's stream."""
        found = self._found[site]
        if found.kind != "head" or not self.norms_heads:
            return lambda write: write
        norm, scale = self._part(found.layer, "ln1_post"), self._scale("attn_out", found.layer)
        whole = found.module.forward(pick(run.activations[site], *where)).detach()
        normed = norm(whole).detach()
        return lambda write: scale * (norm(whole + write) - normed)

    def changes(
        self,
        source: Recording,
        target: Recording,
        where: Where,
        senders: Numbers,
        at: Where | None = None,
    ) -> Iterator[Tensor]:
        """[some senders, n, d_model], site by site: how each alone moves the target's stream.

        `senders` rise. `at` are the source's tokens, if they are not the same as the target's.
        """
        for site, writing in self.writers():
            if len(chosen := senders[within(senders, writing)] - writing.start):
                new = pick(source.activations[site], *(at or where))
                writes = self.writes(site, new - pick(target.activations[site], *where), chosen)
                yield self.landing(site, target, where)(writes)

    def receiver(self, port: Port, like: Tensor) -> Callable[..., Tensor]:
        """From streams [1 or receivers, n, d_model] to what `intercepted` sees, receivers first.

        The function's second argument picks some of the port's heads, in rising order.
        """
        norm = self._norm(port)
        if port.kind in ("mlp", "logits"):
            return lambda streams, heads=None: norm(streams)
        site = self._found[self.site(port)]
        weight, bias = (site.activation(p).transpose(0, 1) for p in _affine_map(site.module, like))
        return lambda streams, heads=None: norm(streams) @ _only(weight, heads) + _only(bias, heads)

    def response(self, port: Port, received: Tensor) -> Tensor:
        """From what a port received to the values at its `site`."""
        if port.kind != "mlp":
            return received
        mlp: Any = self._anatomy.blocks[port.layer].mlp
        # Some experts return their tokens flattened.
        output = hidden_output(mlp(received)).reshape(received.shape)
        return self._scale("mlp_out", port.layer) * self._part(port.layer, "ln2_post")(output)

    def intercepted(
        self,
        baseline: Recording,
        start: Tensor,
        change: Callable[[Port, Tensor], Tensor],
        hooks: SiteHooks,
    ) -> Outputs:
        """A rerun in which `change` replaces each port's [prompt, slot, receiver, width]."""

        def at_site(port: Port, tensor: Tensor, hook: object = None) -> Tensor:
            shaped = tensor.reshape(*tensor.shape[:2], len(port.receivers), -1)
            return change(port, shaped).reshape(tensor.shape)

        def at_mlp(port: Port, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            return (at_site(port, args[0]), *args[1:]), kwargs

        at_sites = list(hooks)
        with Hooks() as at_modules:
            for port in self.graph.ports:
                if port.kind == "mlp":
                    mlp: Any = self._anatomy.blocks[port.layer].mlp
                    at_modules.before(mlp, partial(at_mlp, port))
                else:
                    at_sites.append((self.site(port), partial(at_site, port)))
            return self.engine.rerun(baseline, start, at_sites)

    def unread_layers(self, senders: Numbers) -> list[nn.Module]:
        """The linear layers that do not matter where every port is given and only these write."""
        # `writes` has each head's output from the weights, unless `landing` needs their sum.
        kinds = ("q", "k", "v") if self.norms_heads else ("q", "k", "v", "head")
        unread: list[Any] = []
        for layer, block in enumerate(self._anatomy.blocks):
            unread += [self._found[block_site(kind, layer)].module for kind in kinds]
            if block.mlp is not None and self.graph.first_sender(layer + 1) - 1 not in senders:
                unread += block.mlp.modules()
        return list(filter(_is_plain, unread))

    def require_no_other_readers(self, prompt: PromptLike) -> None:
        """Refuse heads that read more than a query, key and value: no circuit would be whole."""
        layers = range(self.graph.n_layers)
        heads = [block_site("head", layer) for layer in layers]
        run = self.engine.record([prompt], [*heads, *self.receiving])

        def restore(site: str, tensor: Tensor, hook: object) -> Tensor:
            if site in heads:
                error = relative_error(tensor.flatten(2), run.activations[site])
                if not is_rounding(self._anatomy, error, run.prompts[0].token_ids):
                    reason = f"{site} reads the stream by more than its queries, keys and values"
                    raise InputError(
                        f"{self._anatomy.name} has no circuits: {reason}, as by a gate"
                    )
            return run.activations[site].view_as(tensor)

        hooks: list[Any] = [(block_site("resid_pre", n), lambda x, hook: -x) for n in layers]
        hooks += [(site, partial(restore, site)) for site in (*heads, *self.receiving)]
        self.engine.forward([prompt], hooks)

    def _norm(self, port: Port) -> Callable[[Tensor], Tensor]:
        if port.kind == "logits":
            return (self._anatomy.final_norm or nn.Identity()).forward
        return self._part(port.layer, *(["ln2"] if port.kind == "mlp" else []), "ln1")

    def _part(self, layer: int, *names: str) -> Callable[[Tensor], Tensor]:
        """The first of these norms that a block has, as a bare `forward` that fires no hooks."""
        parts = self._anatomy.blocks[layer].parts
        return next((parts[name].forward for name in names if name in parts), lambda x: x)

    def _scale(self, kind: str, layer: int) -> float:
        """What the block multiplies a sublayer's output by."""
        return self._found[block_site(kind, layer)].scale

    def _check(self, prompt: PromptLike) -> None:
        anatomy = self._anatomy
        run = self.engine.record([prompt], [*self.sites, *self.receiving])
        token_ids = run.prompts[0].token_ids
        self._final_device = run.activations[FINAL].device
        where = torch.zeros(len(prompt), dtype=torch.long), torch.arange(len(prompt))

        def same(actual: Tensor, expected: Tensor) -> bool:
            return is_rounding(self._anatomy, relative_error(actual, expected), token_ids)

        def misread(port: Port) -> float:
            stream = self.stream(run, port, where)
            try:
                values = self.response(port, self.receiver(port, stream)(stream[None]))
            except TypeError as error:
                raise _refusal(anatomy, f"an MLP cannot run alone ({first_line(error)})") from error
            expected = run.activations[self.site(port)][where]
            return relative_error(values.transpose(0, 1).flatten(1), expected)

        entering = [port for port in self.graph.ports if port.kind in ("q", "logits")]
        for layer, (before, after) in enumerate(pairwise(entering)):
            heads, mixer = _at(run, "head", layer, where), block_site("head", layer)
            weight, bias = _affine_map(self._found[mixer].module, heads)
            normed = self._part(layer, "ln1_post")(heads @ weight + bias)
            attention = _at(run, "attn_out", layer, where)
            if not same(self._scale("attn_out", layer) * normed, attention):
                raise _refusal(anatomy, f"block {layer} changes its heads' sum before adding it")
            total = self.stream(run, before, where) + attention + _at(run, "mlp_out", layer, where)
            if not same(total, self.stream(run, after, where)):
                raise _refusal(
                    anatomy, f"block {layer}'s input, heads and MLP do not add up to its output"
                )
        first_mlp = next(port for port in self.graph.ports if port.kind == "mlp")
        in_sequence = misread(first_mlp)
        self.graph = replace(self.graph, parallel=True)
        self.graph = replace(self.graph, parallel=misread(first_mlp) < in_sequence)
        for port in self.graph.ports:
            if not is_rounding(self._anatomy, misread(port), token_ids):
                raise _refusal(anatomy, f"{self.site(port)} does not follow from the normed stream")


def _refusal(anatomy: Anatomy, reason: str) -> InputError:
    return InputError(
        f"{anatomy.name} has no edges to patch: {reason}. lt.sweep patches whole heads and MLPs "
        "in any model"
    )


def _at(run: Recording, kind: str, layer: int, where: Where) -> Tensor:
    return pick(run.activations[block_site(kind, layer)], *where)


def _only(by_head: Tensor, heads: Numbers | None) -> Tensor:
    """Some heads' rows, with no copy if they are all."""
    if heads is None or len(heads) == len(by_head):
        return by_head
    return pick(by_head, torch.as_tensor(heads))


def _is_plain(module: Any) -> bool:
    """Whether a module is a linear layer whose weights can be read as they stand."""
    linear = type(module) in (nn.Linear, Conv1D)
    return linear and not module.weight.is_meta and not is_sharded(module)


def _affine_map(module: Any, like: Tensor) -> tuple[Tensor, Tensor]:
    """A projection's weight [in, out] and bias [1, out]. `like` is one of its inputs."""
    if _is_plain(module):
        weight = (module.weight.T if type(module) is nn.Linear else module.weight).detach()
        bias = weight.new_zeros(weight.shape[1]) if module.bias is None else module.bias.detach()
        return weight, bias[None]
    # Adapted, quantised, sharded or offloaded weights show only in what the module computes.
    width = like.shape[-1]
    rows = module.forward(torch.eye(width + 1, width, dtype=like.dtype, device=like.device))
    return rows[:-1] - rows[-1], rows[-1:]
