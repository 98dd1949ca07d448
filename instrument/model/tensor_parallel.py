"""Tensor parallelism: a group of ranks runs one forward, each with some heads, neurons and logits.

The stream is whole and equal on every rank of the group. What is split is gathered on request,
so every rank of the group must make the same requests.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
import xxhash
from torch import Tensor, nn

from lenstap.core import private, ranks
from lenstap.core.errors import InputError

if TYPE_CHECKING:
    from lenstap.instrument.model.sites import Site

_MESH_NAMES = ("tp", "tensor_parallel")


@dataclass(frozen=True, eq=False)
class Group:
    """The ranks that share each forward. They cut an axis as `torch.chunk` does."""

    mesh: Any

    @classmethod
    def of(cls, model: nn.Module) -> "Group | None":
        """None unless some weight of this model, or of this part of one, is split."""
        for module in model.modules() if ranks.is_distributed() else ():
            for weight in module.parameters(recurse=False):
                if (mesh := mesh_of(module, weight)) is not None:
                    return cls(mesh)
        return None

    @property
    def size(self) -> int:
        return int(self.mesh.size())

    @property
    def share(self) -> ranks.Share:
        """Which of the job's groups this is."""
        first, *others = sorted(dist.get_process_group_ranks(self.mesh.get_group()))
        size, stride = self.size, others[0] - first if others else 1
        index = first // (stride * size) * stride + first % stride
        return ranks.Share(index, ranks.world_size() // size, first != ranks.rank())

    def extremes(self, number: int) -> tuple[int, int]:
        return ranks.extremes(number, [self.mesh.get_group()], self.mesh.device_type)

    def require_same(self, what: str, value: Tensor | str) -> None:
        """Ranks that went on with different values would add up parts of different results."""
        if isinstance(value, Tensor):
            value = f"{tuple(value.shape)}{xxhash.xxh64_hexdigest(value.cpu().numpy().tobytes())}"
        least, most = self.extremes(1 + xxhash.xxh32_intdigest(value.encode()))
        if least != most:
            raise InputError(
                f"the ranks of a tensor-parallel group differ in their {what}; each must make the "
                "same call, with the same inputs"
            )

    def span(self, length: int) -> tuple[int, int]:
        """The start and the length of this rank's part of an axis."""
        chunk = -(length // -self.size)
        start = min(chunk * self.mesh.get_local_rank(), length)
        return start, min(chunk, length - start)

    def joined(self, part: Tensor, length: int) -> Tensor:
        """Along the last axis, without gradients."""
        padded = part.new_zeros(*part.shape[:-1], -(length // -self.size))
        padded[..., : part.shape[-1]] = part
        parts = [torch.empty_like(padded) for _ in range(self.size)]
        dist.all_gather(parts, padded, self.mesh.get_group())
        return torch.cat(parts, -1)[..., :length]

    def own(self, tensor: Tensor) -> Tensor:
        return tensor.narrow(-1, *self.span(tensor.shape[-1])).clone()

    def summed(self, tensor: Tensor) -> Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=self.mesh.get_group())
        return total

    def gather(self, part: Tensor, length: int) -> Tensor:
        return _exchange(part, lambda own: self.joined(own, length), self.own)

    def scatter(self, tensor: Tensor) -> Tensor:
        length = tensor.shape[-1]
        return _exchange(tensor, self.own, lambda slope: self.joined(slope, length))


class _Exchange(torch.autograd.Function):
    """One function forward, and another for the gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, forward: Any, backward: Any) -> Any:
        ctx.on_gradient = backward
        return forward(tensor).contiguous().detach()

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> Any:
        return ctx.on_gradient(slope), None, None


def _exchange(tensor: Tensor, forward: Any, backward: Any) -> Tensor:
    result: Tensor = _Exchange.apply(tensor, forward, backward)  # type: ignore[no-untyped-call]
    return result


def mesh_of(owner: nn.Module, weight: Any) -> Any:
    """The tensor-parallel axis of a weight's mesh, or None. FSDP's axes come before it."""
    if (mesh := getattr(weight, "device_mesh", None)) is None:
        return None
    name = (mesh.mesh_dim_names or [None])[-1]
    # FSDP has one axis, or two if it replicates along the first.
    of_fsdp = (
        private.is_fsdp_managed(owner) and mesh.ndim <= 1 + weight.placements[0].is_replicate()
    )
    if name == "ep" or (of_fsdp and name not in _MESH_NAMES):
        return None
    return mesh if mesh.ndim == 1 else mesh[name]


def share_of(model: nn.Module | None) -> ranks.Share:
    """This rank's place in a job on this model, where a tensor-parallel group counts as one."""
    group = None if model is None else Group.of(model)
    return ranks.Share(ranks.rank(), ranks.world_size()) if group is None else group.share


def hides(module: nn.Module) -> bool:
    """Whether a rank computes only a part of what happens inside this module."""
    return Group.of(module) is not None


def whole(site: "Site", tensor: Any) -> Tensor:
    """The input or output of a site's module, with every rank's part."""
    if not ranks.is_distributed():
        return tensor  # type: ignore[no-any-return]
    if hasattr(tensor, "full_tensor"):
        return tensor.full_tensor()  # type: ignore[no-any-return]
    width = getattr(site.module, "in_features" if site.is_input else "out_features", 0)
    if tensor.shape[-1] >= width or (group := Group.of(site.module)) is None:
        return tensor  # type: ignore[no-any-return]
    weight: Any = next(site.module.parameters())
    if not weight.placements[-1].is_shard() or hasattr(weight.placements[-1], "split_factor"):
        raise InputError(f"tensor parallelism interleaves {site.name}, so it cannot be gathered")
    return group.gather(tensor, width)


def own_part(site: "Site", tensor: Any, edited: Tensor) -> Tensor:
    """`edited` is whole, and takes the place of `tensor`."""
    if hasattr(tensor, "full_tensor"):
        spread = type(tensor).from_local(edited, tensor.device_mesh, run_check=False)
        return spread.redistribute(placements=tensor.placements)  # type: ignore[no-any-return]
    group = None if edited.shape == tensor.shape else Group.of(site.module)
    return edited if group is None else group.scatter(edited)


class SplitRows:
    """An unembedding of which each rank holds some rows. It is read like the whole matrix."""

    def __init__(self, weight: Any) -> None:
        self.group, self.local = Group(weight.device_mesh), weight.to_local().detach()
        self.shape, self.dtype, self.device = weight.shape, weight.dtype, self.local.device

    def __len__(self) -> int:
        return int(self.shape[0])

    def __getitem__(self, rows: Tensor | slice) -> Tensor:
        if isinstance(rows, slice):
            rows = torch.arange(len(self), device=self.device)[rows]
        self.group.require_same("answers", rows)
        start, count = self.group.span(len(self))
        own = rows.to(self.device) % len(self) - start
        held = (own >= 0) & (own < count)
        return self.group.summed(self.local[own.clamp(0, count - 1)] * held[..., None])

    def cpu(self) -> Tensor:
        return self.group.joined(self.local.T, len(self)).T.cpu().contiguous()

    def times(self, hidden: Tensor, product: Any) -> Tensor:
        """`product(rows, hidden)` for each rank's rows, side by side."""
        hidden = _exchange(hidden, torch.clone, self.group.summed)
        return self.group.gather(product(self.local, hidden), len(self))
