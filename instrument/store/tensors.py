"""Between torch and NumPy without a copy, bfloat16 included."""

import torch
from torch import Tensor

from lenstap.instrument.store.format import BFLOAT16, Array


def to_array(tensor: Tensor) -> Array:
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def to_tensor(array: Array) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if array.dtype == BFLOAT16 else tensor
