"""Many checks in one launch of forked gloo ranks, and the ways to shard a tiny Llama over them."""

import multiprocessing
import os
import pickle
import tempfile
import traceback
import warnings
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import lenstap as lt
from tests.models import tiny_model


def llama(**settings):
    return tiny_model(
        "llama", **{"max_position_embeddings": 256, "name_or_path": "llama"} | settings
    )


def tensor_parallel(model, size=2):
    with tempfile.TemporaryDirectory() as folder:
        # With a process group, only the first rank would save.
        model.config.architectures = [type(model).__name__]
        model.config.save_pretrained(folder)
        torch.save(model.state_dict(), f"{folder}/pytorch_model.bin")
        split = lt.load_model(folder, tensor_parallel=size)
    split.config.name_or_path = model.config.name_or_path
    return split


def fsdp2(model, **options):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def imitated_zero3(model):
    """As DeepSpeed keeps weights: in flat parts, and whole only in their own module's forward."""
    rank, size = dist.get_rank(), dist.get_world_size()
    for number, weight in enumerate(model.parameters()):
        padded = torch.nn.functional.pad(weight.data.flatten(), (0, -weight.numel() % size))
        weight.ds_id, weight.ds_shape, weight.ds_process_group = number, weight.shape, None
        weight.ds_tensor, weight.data = padded.chunk(size)[rank].clone(), torch.empty(0)

    def gather(module, _):
        for weight in module.parameters(recurse=False):
            parts = [torch.empty_like(weight.ds_tensor) for _ in range(size)]
            dist.all_gather(parts, weight.ds_tensor)
            weight.data = torch.cat(parts)[: weight.ds_shape.numel()].view(weight.ds_shape)

    def release(module, *_):
        for weight in module.parameters(recurse=False):
            weight.data = torch.empty(0)

    gather.__module__ = release.__module__ = "deepspeed.imitation"
    for module in model.modules():
        module.register_forward_pre_hook(gather)
        module.register_forward_hook(release)
    return model


SHARDINGS = {"tensor parallelism": tensor_parallel, "FSDP2": fsdp2, "ZeRO-3": imitated_zero3}


def _run(checks, rank, size, folder):
    # Renews torch's thread pool after the fork, or transformers' loading threads race to do so.
    torch.set_num_threads(1)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    warnings.simplefilter("ignore")
    meeting, wait = f"file://{folder}/group", timedelta(seconds=60)
    dist.init_process_group("gloo", meeting, wait, world_size=size, rank=rank)
    outcomes = {}
    for number, (name, check) in enumerate(checks.items()):
        try:
            outcomes[name] = check(folder / str(number))
        except (Exception, pytest.fail.Exception):
            outcomes[name] = traceback.format_exc()
        (folder / f"{rank}.pickle").write_bytes(pickle.dumps(outcomes))
        dist.monitored_barrier()


def launch(checks, size, folder):
    """Calls each check with a folder that all ranks share. Returns a function that judges one."""
    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=_run, args=(checks, r, size, folder)) for r in range(size)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return partial(_judge, [folder / f"{rank}.pickle" for rank in range(size)])


def _judge(files, name):
    outcomes = [pickle.loads(file.read_bytes()).get(name, "did not get this far") for file in files]
    if failures := [f"rank {rank}: {outcome}" for rank, outcome in enumerate(outcomes) if outcome]:
        pytest.fail("\n".join(failures), pytrace=False)
