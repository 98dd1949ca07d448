"""The unembedding that a run may keep, for probes that read logits."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lenstap.core.errors import InputError
from lenstap.instrument.model.unembedding import Unembedding
from lenstap.instrument.store.array_file import ArrayFile, whole, write_arrays
from lenstap.instrument.store.format import Array, Description
from lenstap.instrument.store.tensors import to_array, to_tensor


def keep_head(path: Path, description: Description, head: Unembedding) -> None:
    """A run has one head, so one that is there already must be the same."""
    if (
        type(head.weight) is not Tensor
        or head.weight.is_meta
        or not head.weight.is_floating_point()
    ):
        raise InputError("unembedding=True needs it whole: not sharded, offloaded or quantised")
    arrays = {
        "head/weight": to_array(head.weight.cpu()),
        "head/scale": np.array([head.scale], "f8"),
    }
    if head.bias is not None:
        arrays["head/bias"] = to_array(head.bias.cpu())
    if head.soft_cap is not None:
        arrays["head/soft_cap"] = np.array([head.soft_cap], "f8")
    if not path.exists():
        write_arrays(path, description, whole(arrays))
    elif not np.array_equal(_read(path)["head/weight"], arrays["head/weight"]):
        raise InputError(f"{path} holds another unembedding than this model's")


def read_head(path: Path, device: torch.device) -> Unembedding | None:
    arrays = _read(path)
    if not arrays:
        return None
    bias, soft_cap = arrays.get("head/bias"), arrays.get("head/soft_cap")
    return Unembedding(
        to_tensor(arrays["head/weight"]).to(device),
        None if bias is None else to_tensor(bias).to(device),
        float(arrays["head/scale"][0]),
        None if soft_cap is None else float(soft_cap[0]),
    )


def _read(path: Path) -> dict[str, Array]:
    with ArrayFile(path) as file:
        return {name: file.read(name) for name in file.specs if name.startswith("head/")}
