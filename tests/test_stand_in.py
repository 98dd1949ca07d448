"""The stand-in keeps CUDA's rules. Tests marked `cuda` alone hold a real GPU to the same ones."""

import copy
import threading

import pytest
import torch

from tests.models import random_tokens, tiny_model
from tests.stand_in import installed, tf32


def ones(*shape, **options):
    return torch.ones(*shape, device="cuda", **options)


WAITING = {
    "item": lambda x, index: x.sum().item(),
    "bool": lambda x, index: bool(x[0]),
    "tolist": lambda x, index: x.tolist(),
    "cpu": lambda x, index: x.cpu(),
    "upload": lambda x, index: torch.ones(2).cuda(),
    "list": lambda x, index: torch.tensor([1, 2], device="cuda"),
    "list index": lambda x, index: x[[0, 1]],
    "host index": lambda x, index: x[torch.tensor([0, 1])],
    "mask": lambda x, index: x[x > 0],
    "nonzero": lambda x, index: x.nonzero(),
    "repeat": lambda x, index: x.repeat_interleave(index),
}
FLOWING = {
    "arithmetic": lambda x, index: x * torch.tensor(2.0) + 1,
    "device index": lambda x, index: x[index],
    "upload": lambda x, index: torch.ones(2).pin_memory().to("cuda", non_blocking=True),
    "repeat": lambda x, index: x.repeat_interleave(index, output_size=3),
    "one hot": lambda x, index: torch.nn.functional.one_hot(index, 4),
    "masked number": lambda x, index: x.__setitem__(x > 0, 2.0),
    "deepcopy": lambda x, index: copy.deepcopy(x) + x,
}


def without_waiting(call, mode):
    with mode():
        arguments = ones(3), ones(3, dtype=torch.long)
        torch.cuda.set_sync_debug_mode("error")
        try:
            call(*arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.cuda
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_which_calls_wait(mode):
    for call in FLOWING.values():
        without_waiting(call, mode)
    for call in WAITING.values():
        with pytest.raises(RuntimeError, match="synchronizing"):
            without_waiting(call, mode)


@pytest.mark.cuda
def test_devices_do_not_mix():
    x, host = ones(3), torch.ones(3)
    for call in (
        lambda: x + host,
        lambda: torch.cat([x, host]),
        lambda: torch.stack([x[0], host[0]]),
        lambda: host[x.long()],
        lambda: x.index_select(0, host.long()),
        lambda: torch.randn(3, device="cuda", generator=torch.Generator()),
    ):
        with pytest.raises(RuntimeError, match="device"):
            call()
    with pytest.raises(TypeError, match="numpy"):
        x.numpy()
    assert torch.randn(3, device="cuda", generator=torch.Generator("cuda")).is_cuda
    assert torch.zeros_like(x, device="cpu").is_cpu and x.new_zeros(2).is_cuda


@pytest.mark.cuda
def test_backward_has_its_own_thread_and_crosses_devices():
    host, seen = torch.ones(3, requires_grad=True), []
    x = host.cuda()
    x.register_hook(lambda gradient: seen.append((threading.get_ident(), gradient.is_cuda)))
    (3 * x[1:]).sum().backward()
    assert seen[0][0] != threading.get_ident() and seen[0][1]
    assert host.grad.is_cpu and host.grad.tolist() == [0, 3, 3]


@pytest.mark.cuda
def test_tf32_and_autocast_follow_cudas_switches():
    x, identity = ones(256, 256) + 2**-12, torch.eye(256, device="cuda")
    assert torch.equal(x @ identity, x)
    with tf32():
        assert torch.equal(x @ identity, ones(256, 256))
        assert torch.equal(x.cpu() @ identity.cpu(), x.cpu())
    with torch.autocast("cuda", torch.bfloat16):
        assert ((x @ x).dtype, (x.cpu() @ x.cpu()).dtype) == (torch.bfloat16, torch.float32)


@pytest.mark.cuda
def test_the_default_device_is_heeded():
    torch.set_default_device("cuda")
    try:
        assert torch.arange(3).is_cuda and torch.tensor([1]).is_cuda
        assert torch.ones(3, device="cpu").is_cpu
    finally:
        torch.set_default_device(None)


def test_training_gives_the_cpus_gradients(stand_in):
    def trained(device):
        model, tokens = tiny_model().to(device).train(), random_tokens().to(device)
        optimizer = torch.optim.AdamW(model.parameters())
        torch.manual_seed(0)
        model(tokens, labels=tokens).loss.backward()
        assert all(p.grad.device == p.device for p in model.parameters())
        optimizer.step()
        return [p.grad.cpu() for p in model.parameters()]

    torch.testing.assert_close(trained("cuda:1"), trained("cpu"))


def test_operations_waits_and_bytes_are_counted(stand_in):
    x = ones(256, requires_grad=True)
    with stand_in.counting() as count:
        total = x.view(16, 16).exp().sum()
        torch.ones(3).exp()
        assert count.operations == 2
        total.backward()  # A seed, and the derivative of exp.
        total.item()
    assert (count.operations, count.waits) == (4, 1)
    assert "test_stand_in.py" in next(iter(count.waits_at))
    del total
    assert torch.cuda.memory_allocated() == 2 * 1024 < torch.cuda.max_memory_allocated()
    stand_in.capacity = 4096
    with pytest.raises(torch.OutOfMemoryError):
        ones(1024)


def test_nothing_is_left_behind():
    before = dict(vars(torch.Tensor)), torch.cuda.is_available, torch._C._len_torch_dispatch_stack()
    with installed():
        made = torch.ones(2).cuda()
    assert made.device.type == "cpu"
    after = dict(vars(torch.Tensor)), torch.cuda.is_available, torch._C._len_torch_dispatch_stack()
    assert after == before
