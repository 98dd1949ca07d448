"""A stand-in for two CUDA devices, so that the CUDA branches run where there is no GPU.

Tensors stay in host memory, and their storages carry the name of a device. docs/gpu.md says what
that can and cannot show. `python -m tests.stand_in SCRIPT` runs a program on it.
"""

from contextlib import contextmanager

import torch

from tests.stand_in.runtime import installed

__all__ = ["installed", "tf32"]


@contextmanager
def tf32():
    """As many training scripts leave it. It acts on a real GPU too."""
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        yield
    finally:
        matmul.fp32_precision = before
