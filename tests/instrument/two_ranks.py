"""DDP and FSDP2 on two CPU ranks. Run by test_watch_ranks.py as `python -m ... FOLDER`."""

import itertools
import multiprocessing
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import lenstap as lt
from tests.models import tiny_model, tiny_tokenizer
from tests.watching import Recorder, plain_loss, train


def fsdp2(model):
    mesh = init_device_mesh("cpu", (2,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def observed_training(model, rows, folder):
    """Trains on some rows of each batch, with everything that lenstap can attach to a loop."""
    identity, anisotropy, steps = lt.Identity(), lt.Anisotropy(), itertools.count()
    tracker = lt.DriftTracker(model, "builtin:light", every=1, tokenizer=tiny_tokenizer())

    def loss_of(model, tokens):
        tracker.update(next(steps))
        return plain_loss(model, tokens[rows])

    recorder = Recorder()
    watch = lt.watch(model, recorder, identity, anisotropy, lt.Capture(folder))
    weights, _ = train(model, loss_of, watch=watch)
    recorder.assert_whole(range(3))
    tracker.measure(3)
    tables = [probe.merged_across_ranks().compute() for probe in (identity, anisotropy)]
    return weights, [*tables, tracker.compute()]


def run(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", f"file://{folder}/group", timedelta(seconds=120), world_size=2, rank=rank
    )
    rows = slice(rank, rank + 1)
    for name, wrap in (("ddp", DistributedDataParallel), ("fsdp2", fsdp2)):

        def build(wrap=wrap):
            model = tiny_model("llama")
            model.gradient_checkpointing_enable()
            return wrap(model)

        plain, _ = train(build(), lambda model, tokens: plain_loss(model, tokens[rows]))
        watched, tables = observed_training(build(), rows, folder / name)
        local = [[getattr(w, "_local_tensor", w) for w in each] for each in (plain, watched)]
        torch.save([*local, [table.to_json() for table in tables]], folder / f"{name}-{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    # Forked, so that the libraries are imported once.
    lt.watch, lt.Capture, lt.DriftTracker  # noqa: B018
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=run, args=(rank, Path(sys.argv[1]))) for rank in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    sys.exit(any(process.exitcode for process in ranks))
