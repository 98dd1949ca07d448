"""python -m benchmarks.patching.against --other PATH

Times this checkout's patching against that of another, such as a release's, on GPT-2's first
blocks with random weights. Each runs in its own process, and they take turns.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import lenstap as lt
from benchmarks.patching import causal, grids
from benchmarks.patching.setting import Setting
from benchmarks.timing import hardware, interleave

CASES = ("residual", "heads", "edges", "causal")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--other", type=Path, required=True, help="the root of the other checkout")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--device", default="cpu")
    given = parser.parse_args()
    print(hardware(given.device))
    print("| | other | this | ratio | range of ratios | largest difference |\n" + "|---" * 6 + "|")
    trees = {"other": given.other.resolve(), "this": Path(__file__).resolve().parents[2]}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        command = [sys.executable, "-P", __file__, "--serve", folder, given.device]
        Setting.save_random(folder, given.layers)
        workers = {
            name: stack.enter_context(
                subprocess.Popen(
                    command,
                    env=os.environ | {"PYTHONPATH": str(tree)},
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                )
            )
            for name, tree in trees.items()
        }
        for name, worker in workers.items():
            if not Path(found := _ask(worker, "source")).is_relative_to(trees[name]):
                raise SystemExit(f"expected the lenstap in {trees[name]}, but imported {found}")
        for case in CASES:
            rivals = {name: partial(_ask, worker, case) for name, worker in workers.items()}
            times = interleave(rivals, repeats=given.repeats)
            ratios = times.ratios("this", "other")
            error = np.abs(np.subtract(*times.values.values())).max()
            print(
                f"| {case} | {times.median('other'):.2f} s | {times.median('this'):.2f} s "
                f"| {times.ratio('this', 'other'):.3f}× | {min(ratios):.3f} to {max(ratios):.3f} "
                f"| {error:.1e} |",
                flush=True,
            )


def _ask(worker: Any, case: str) -> Any:
    print(case, file=worker.stdin, flush=True)
    return json.loads(worker.stdout.readline())


def _serve(folder: str, device: str) -> None:
    """Run each case that is named on stdin, and print its effects."""
    warnings.simplefilter("ignore")
    setting = Setting(folder, device, 1)
    model, (clean, corrupt, answers) = setting.plain, grids.ioi(setting)
    pairs, contexts = (model, clean, corrupt), causal.contexts(16)
    test = partial(lt.causal, contrast=causal.CONTRAST, placebos=False, tokenizer=setting.tokenizer)
    cases: dict[str, Callable[[], Any]] = {
        "source": lambda: lt.__file__,
        "residual": lambda: lt.sweep(*pairs, answers=answers).effect,
        "heads": lambda: lt.sweep(*pairs, answers=answers, site="head").effect,
        "edges": lambda: lt.edges(*pairs, answers=answers, senders=["a1.h2"]).effect,
        "causal": lambda: test(model, contexts).effects.query("intervention == 'full'").effect,
    }
    for line in sys.stdin:
        print(json.dumps(np.asarray(cases[line.strip()]()).tolist()), flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--serve"]:
        _serve(*sys.argv[2:])
    else:
        main()
