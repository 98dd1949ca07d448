"""Streams whose every value follows from its step, so that a stored run can be checked alone."""

import os
import random
import signal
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
    capture = lt.Capture(path, **{"tail_bytes": 1} | options)
    capture.start(SOURCE)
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


def kill_while_capturing(path, seed, *, tail_bytes=400_000):
    """SIGKILL a capture at a random moment, check what is left, and resume it.

    Returns the bytes of states that were lost, and whether a shard was being written.
    """
    reader, writer = os.pipe()

    def capture_for_ever():
        capture = lt.Capture(path, tail_bytes=tail_bytes)
        capture.start(SOURCE)
        os.write(writer, b"!")
        for step in range(10**5):
            show(capture, step)
            os.write(writer, b".")

    pid = fork(capture_for_ever)
    os.close(writer)
    with os.fdopen(reader, "rb") as progress:
        assert progress.read(1) == b"!"
        time.sleep(random.Random(seed).uniform(0, 0.25))
        os.kill(pid, signal.SIGKILL)
        assert exit_code(pid) == -signal.SIGKILL
        finished = len(progress.read())

    run = lt.load(path)
    kept, mid_write = len(run.steps), any(path.glob(".*.partial"))
    assert run.verify() == {}
    assert_planted(run, range(kept))
    lost = sum(len(SOURCE.states) * planted(step).nbytes for step in range(kept, finished))
    assert lost <= tail_bytes
    assert_planted(store(path, range(kept, kept + 2), resume=True), range(kept + 2))
    assert not any(path.glob(".*.partial"))
    return lost, mid_write
