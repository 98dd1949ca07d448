"""python -m benchmarks.patching.budget [CASE ...]

Peak memory beside the model and the result, where a model is deep, or prompts are long or many.
The models are narrow and random. Each case runs in a fresh process, on the CPU.
"""

import argparse
import multiprocessing
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import psutil
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import lenstap as lt
from benchmarks.resident import peak_resident
from benchmarks.timing import hardware

BUDGET_MB, ALLOWED = 512, 1.5


def _llama(
    blocks: int, heads: int, width: int = 128, vocabulary: int = 100, neurons: int = 32
) -> Any:
    torch.manual_seed(0)
    shape = {"num_hidden_layers": blocks, "num_attention_heads": heads, "hidden_size": width}
    sizes = {
        "intermediate_size": neurons,
        "vocab_size": vocabulary,
        "max_position_embeddings": 8192,
    }
    return LlamaForCausalLM(LlamaConfig(**shape, **sizes)).eval()


def _study(study: Any, model: Any, shape: tuple[int, int], changed: int, **options: Any) -> Any:
    """On random pairs of this shape, which differ at one position."""
    clean = torch.randint(99, shape)
    corrupt = clean.clone()
    corrupt[:, changed] += 1
    options = {"answers": (7, 8), "memory_mb": BUDGET_MB} | options
    return partial(study, model, clean, corrupt, **options)


CASES: dict[str, Callable[[], Callable[..., Any]]] = {
    "heads": lambda: _study(lt.sweep, _llama(80, 64), (2, 8), -1, site="head"),
    "eap-ig": lambda: _study(
        lt.edges, _llama(80, 64), (32, 8), 1, method="eap-ig", receivers=["logits"], steps=2
    ),
    "long-early": lambda: _study(lt.sweep, _llama(4, 4, 32), (1, 8000), 1, site="head"),
    "long-late": lambda: _study(lt.sweep, _llama(4, 1, 32), (1, 8000), -8),
    # Both runs' neurons would take 1 GB at once.
    "long-neurons": lambda: _study(
        lt.sweep, _llama(8, 1, 8, neurons=2048), (1, 8000), 1, site="neurons", positions=-1
    ),
    "long-answer": lambda: _study(
        lt.sweep, _llama(2, 2, 32, 50_000), (1, 8), 1, answers=[([[1] * 2000], [[2] * 2000])],
        site="head", layers=[1], heads=[0],
    ),
    "many-pairs": lambda: _study(lt.sweep, _llama(2, 64), (4000, 4), -1, site="head"),
}  # fmt: skip
#: These are timed beside `fast=False`.
_COMPARED = ("long-late", "long-early")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"some of {', '.join(CASES)}; by default all")
    cases = parser.parse_args().cases or list(CASES)
    if unknown := set(cases) - set(CASES):
        parser.error(f"unknown cases: {', '.join(sorted(unknown))}")
    print(hardware("cpu"))
    print(f"| memory_mb={BUDGET_MB} | Rows | Study | Its report | CPU time | With fast=False |")
    print("|---" * 6 + "|")
    over = []
    for case in cases:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            rows, peaks, seconds = pool.apply(_measure, (case,))
        times = [f"{each:.1f} s" for each in seconds] + [""] * (2 - len(seconds))
        cells = [case, f"{rows:,}", *(f"{peak:.0f} MiB" for peak in peaks), *times]
        print(f"| {' | '.join(cells)} |", flush=True)
        over += [case] * (max(peaks) > ALLOWED * BUDGET_MB)
    if over:
        raise SystemExit(f"over {ALLOWED} times the budget: {', '.join(over)}")


def _measure(case: str) -> tuple[int, list[float], list[float]]:
    """The table's rows, the peaks of the study and its report in MiB, and the CPU times."""
    warnings.simplefilter("ignore")
    study, save, tables, seconds = CASES[case](), lt.save, [], []

    def run(**options: Any) -> None:
        started = time.process_time()
        tables.append(study(**options))
        seconds.append(time.process_time() - started)

    before = psutil.Process().memory_info().rss
    peaks = [peak_resident(run)]
    with tempfile.TemporaryDirectory() as folder:
        peaks.append(peak_resident(lambda: save(tables[0], f"{folder}/out")))
    if case in _COMPARED:
        run(fast=False)
        fast, plain = (torch.tensor(table.patched.tolist()) for table in tables)
        torch.testing.assert_close(fast, plain, atol=1e-5, rtol=0)
    before += int(tables[0].memory_usage(deep=True).sum())
    return len(tables[0]), [(peak - before) / 2**20 for peak in peaks], seconds


if __name__ == "__main__":
    main()
