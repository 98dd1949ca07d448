"""Streams whose every value follows from its step, so that a stored run can be checked alone."""

import os
import time
import traceback

import numpy as np
import torch

import lenstap as lt
from lenstap.instrument.observer import Source

SOURCE = Source("planted", n_layers=1, d_model=64, states=(0, 1, 2))


def planted(step, state=0):
    """[tokens, d_model], with a number of tokens that varies from step to step."""
    shape = (5 + step % 11 * 7, SOURCE.d_model)
    return torch.from_numpy(np.random.default_rng([step, state]).random(shape, np.float32))


def planted_batch(step):
    count = torch.arange(len(planted(step)))
    return lt.Batch(step, False, 1, count * 0, count, count % 7, count * 0, tags={"at": (step,)})


def show(observer, step, *, scale=1.0, dtype=torch.float32):
    batch = planted_batch(step)
    observer.begin_step(batch)
    for state in SOURCE.states:
        observer.update(state, (scale * planted(step, state)).to(dtype), batch)
    observer.end_step(batch, True)


def store(path, steps, **options):
    """With a tail of one byte, each step has a shard of its own."""
    capture = begun(path, **options)
    try:
        for step in steps:
            show(capture, step)
    finally:
        capture.close()
    return lt.load(path)


def assert_planted(run, steps):
    """The run holds exactly these steps, whole and right."""
    assert run.steps.step.tolist() == list(steps)
    expected = [step for step in steps for _ in range(len(planted(step)))]
    assert run.tokens.step.tolist() == expected
    for state in SOURCE.states if expected else ():
        assert run.tokens["at"].tolist() == expected
        assert torch.equal(run.states(state), torch.cat([planted(step, state) for step in steps]))


def fork(work):
    """Run `work` in a child process, which exits with 1 if it raises."""
    if pid := os.fork():
        return pid
    try:
        work()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def exit_code(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def begun(path, **options):
    capture = lt.Capture(path, **{"tail_bytes": 1} | options)
    capture.start(SOURCE)
    return capture


def seal(capture, folder, step):
    """Show a step, and wait until the run in this folder has it."""
    show(capture, step)
    wait_until(lambda: step in lt.load(folder).steps.step.tolist())


def shard_names(folder):
    return sorted(path.name.removeprefix("shard-000-")[:-3] for path in folder.glob("shard-*"))


def flip(path, offset=None):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if offset is None else offset] ^= 0x10
    path.write_bytes(data)
