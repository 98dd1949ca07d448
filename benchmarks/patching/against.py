"""python -m benchmarks.patching.against --other PATH [CASE ...]

Times this checkout's patching against that of another, such as a release's, on the first blocks of
GPT-2, BERT and Qwen 3.5 with random weights. Each runs in its own process, and they take turns.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    Qwen3_5ForCausalLM,
    Qwen3_5TextConfig,
)

import lenstap as lt
from benchmarks.patching import causal, grids
from benchmarks.patching.setting import Setting
from benchmarks.timing import hardware, interleave

CASES = ("residual", "heads", "edges", "causal", "bert", "hybrid")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"some of {', '.join(CASES)}; by default all")
    parser.add_argument("--other", type=Path, required=True, help="the root of the other checkout")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is busy")
    given = parser.parse_args()
    if unknown := set(given.cases) - set(CASES):
        parser.error(f"unknown cases: {', '.join(sorted(unknown))}")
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
            if not Path(found := _ask(worker, "source", [])).is_relative_to(trees[name]):
                raise SystemExit(f"expected the lenstap in {trees[name]}, but imported {found}")
        for case in given.cases or CASES:
            spent: dict[str, list[float]] = {name: [] for name in workers}
            rivals = {name: partial(_ask, workers[name], case, spent[name]) for name in workers}
            times = interleave(rivals, repeats=given.repeats)
            if given.cpu_time:
                times.seconds.update({name: seconds[1:] for name, seconds in spent.items()})
            ratios = times.ratios("this", "other")
            error = np.abs(np.subtract(*times.values.values())).max()
            print(
                f"| {case} | {times.median('other'):.2f} s | {times.median('this'):.2f} s "
                f"| {times.ratio('this', 'other'):.3f}× | {min(ratios):.3f} to {max(ratios):.3f} "
                f"| {error:.1e} |",
                flush=True,
            )


def _ask(worker: Any, case: str, cpu_seconds: list[float]) -> Any:
    print(case, file=worker.stdin, flush=True)
    value, seconds = json.loads(worker.stdout.readline())
    cpu_seconds.append(seconds)
    return value


@cache
def _unreplayed(case: str, layers: int, device: str) -> Any:
    """BERT-base as a classifier, or a narrow Qwen 3.5."""
    torch.manual_seed(0)
    if case == "bert":
        model = BertForSequenceClassification(BertConfig(num_hidden_layers=layers))
        return model.eval().to(device)
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "linear_num_value_heads": 4}
    sizes = {"hidden_size": 512, "intermediate_size": 1792, "vocab_size": 1024}
    config = Qwen3_5TextConfig(num_hidden_layers=layers, linear_num_key_heads=4, **heads, **sizes)
    return Qwen3_5ForCausalLM(config).eval().to(device)


def _serve(folder: str, device: str) -> None:
    """Run each case that is named on stdin, and print its effects and its CPU time."""
    warnings.simplefilter("ignore")
    setting = Setting(folder, device, 1)
    model, (clean, corrupt, answers) = setting.plain, grids.ioi(setting)
    pairs, contexts = (model, clean, corrupt), causal.contexts(16)
    test = partial(lt.causal, contrast=causal.CONTRAST, placebos=False, tokenizer=setting.tokenizer)

    def residual(case: str, count: int, labels: Any) -> Any:
        other = _unreplayed(case, model.config.n_layer, device)
        return lt.sweep(other, clean[:count], corrupt[:count], answers=labels).effect

    cases: dict[str, Callable[[], Any]] = {
        "source": lambda: lt.__file__,
        "residual": lambda: lt.sweep(*pairs, answers=answers).effect,
        "heads": lambda: lt.sweep(*pairs, answers=answers, site="head").effect,
        "edges": lambda: lt.edges(*pairs, answers=answers, senders=["a1.h2"]).effect,
        "causal": lambda: test(model, contexts).effects.query("intervention == 'full'").effect,
        "bert": partial(residual, "bert", 4, (0, 1)),
        "hybrid": partial(residual, "hybrid", 8, (1, 2)),
    }
    for line in sys.stdin:
        started = time.process_time()
        value = np.asarray(cases[line.strip()]()).tolist()
        print(json.dumps([value, time.process_time() - started]), flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--serve"]:
        _serve(*sys.argv[2:])
    else:
        main()
