"""The unembedding that a run may keep, for probes that read logits."""

from pathlib import Path

import numpy as np
import torch

from lenstap.core.errors import InputError, LenstapError
from lenstap.instrument.model.unembedding import Unembedding
from lenstap.instrument.store.array_file import ArrayFile, whole, write_arrays
from lenstap.instrument.store.format import Array, Description
from lenstap.instrument.store.shards import require_member
from lenstap.instrument.store.tensors import to_array, to_tensor


def keep_head(path: Path, description: Description, head: Unembedding) -> None:
    """A run has one head, so one that is there already must be the same."""
    if head.transform is not None:
        raise InputError(
            "unembedding=True keeps a matrix, but this model's head has layers before it; use the "
            "probes that read logits while the model runs"
        )
    arrays = {
        "head/weight": to_array(head.weight.cpu()),
        "head/scale": np.array([head.scale], "f8"),
    }
    if head.bias is not None:
        arrays["head/bias"] = to_array(head.bias.cpu())
    if head.soft_cap is not None:
        arrays["head/soft_cap"] = np.array([head.soft_cap], "f8")
    if not path.exists():
        try:
            write_arrays(path, description, whole(arrays))
            return
        except LenstapError as error:
            if not isinstance(error.__cause__, FileExistsError):  # Another rank came first.
                raise
    stored = _read(path, description)
    if stored.keys() != arrays.keys() or any(
        not np.array_equal(stored[n], arrays[n]) for n in arrays
    ):
        raise InputError(f"{path} holds another unembedding than this model's")


def read_head(path: Path, description: Description, device: torch.device) -> Unembedding:
    arrays = _read(path, description)
    bias, soft_cap = arrays.get("head/bias"), arrays.get("head/soft_cap")
    return Unembedding(
        to_tensor(arrays["head/weight"]).to(device),
        None if bias is None else to_tensor(bias).to(device),
        float(arrays["head/scale"][0]),
        None if soft_cap is None else float(soft_cap[0]),
    )


def _read(path: Path, description: Description) -> dict[str, Array]:
    with ArrayFile(path) as file:
        require_member(file, description)
        return {name: file.read(name) for name in file.specs if name.startswith("head/")}
