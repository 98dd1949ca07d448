"""The most memory that this process holds during some work."""

import threading
from collections.abc import Callable

import psutil


def peak_resident(work: Callable[[], object]) -> int:
    """Resident bytes, sampled every 2 ms."""
    process, done = psutil.Process(), threading.Event()
    peak = process.memory_info().rss

    def sample() -> None:
        nonlocal peak
        while not done.wait(0.002):
            peak = max(peak, process.memory_info().rss)

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        work()
    finally:
        done.set()
        sampler.join()
    return peak
