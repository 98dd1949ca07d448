"""What the tests of the memory profile share."""

import torch

import lenstap as lt
from tests.models import random_tokens

MIB = 2**20


def train(model, optimizer=None, *, steps=1, tokens=None):
    tokens = random_tokens().to(model.device) if tokens is None else tokens
    for _ in range(steps):
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        if optimizer is not None:
            optimizer.step()
            optimizer.zero_grad()


def profiled(model, loop=train, *others, every=1, **options):
    memory = lt.Memory(**options)
    with lt.watch(model, memory, *others, every=every):
        loop(model)
    return memory


def rows(memory):
    return memory.compute().set_index(["layer", "phase"])


def nbytes(tensors):
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def spike(size, device="cpu"):
    """A hook that holds `size` bytes for a moment."""

    def hook(*_):
        torch.empty(size, dtype=torch.uint8, device=device)

    return hook


def leak(size, device="cpu"):
    kept = []
    return lambda *_: kept.append(torch.empty(size, dtype=torch.uint8, device=device))


def in_backward_of(module, function):
    def hook(_, __, output):
        output.register_hook(function)

    module.register_forward_hook(hook)


def out_of_memory(*_):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


def modes():
    return torch._C._len_torch_dispatch_stack()
