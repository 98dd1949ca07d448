"""The main job on a CUDA device, held against the CPU's tables, and what watching costs there.

    python -m benchmarks.main_job [--random-weights] [--float64] [--only tables probes capture]

The job is a watched training loop with Capture, probes and Memory, then drift, a sweep and the
causal test on the trained model. The exit status is 1 if a table differs.
"""

import argparse
import copy
import sys
import tempfile
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer, GPTNeoXConfig, PreTrainedTokenizerFast

import lenstap as lt
from benchmarks.capture import disk
from benchmarks.capture.setting import Setting
from benchmarks.timing import hardware, interleave

PYTHIA = "EleutherAI/pythia-160m"
TOLERANCE = 1e-3
#: Times, peaks and devices are not meant to agree.
_MEMORY_COLUMNS = ["layer", "phase", "parameter_bytes", "gradient_bytes", "optimizer_bytes"]
Tables = dict[str, pd.DataFrame]


def contexts(per_sense: int) -> list[lt.WordInContext]:
    every = pd.read_csv(str(files("lenstap.studies") / "data" / "light-causal.csv"))
    rows = every.groupby("sense").head(per_sense).itertuples()
    return [lt.WordInContext(row.text, row.word, row.sense) for row in rows]


def random_pythia(layers: int = 12, width: int = 768, vocabulary: int = 50304) -> tuple[Any, Any]:
    """By default of Pythia-160M's shape, with a tokenizer learnt from the contexts."""
    pieces, texts = ByteLevelBPETokenizer(), [context.text for context in contexts(1000)]
    pieces.train_from_iterator(
        texts, vocabulary, min_frequency=1, special_tokens=["<s>"], show_progress=False
    )
    special = dict.fromkeys(("bos_token", "eos_token", "pad_token"), "<s>")
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "vocab_size": vocabulary}
    config = GPTNeoXConfig(num_hidden_layers=layers, num_attention_heads=-(-width // 64), **sizes)
    torch.manual_seed(0)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=pieces._tokenizer, **special)
    return AutoModelForCausalLM.from_config(config), tokenizer


def loop_probes() -> list[lt.Probe]:
    return [lt.Identity(), lt.Anisotropy(), lt.Norms()]


def train(model: Any, optimizer: torch.optim.Optimizer, batches: list[dict[str, Any]]) -> None:
    for batch in batches:
        model(**batch, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def watched_training(model: Any, tokenizer: Any, texts: list[str], folder: Path) -> Tables:
    batches = []
    for step in range(3):
        batch = tokenizer(texts[step::3], padding=True, return_tensors="pt").to(model.device)
        batches.append({**batch, "labels": batch.input_ids.where(batch.attention_mask > 0, -100)})
    # Adam would turn the rounding of a gradient near zero into a whole step.
    optimizer = torch.optim.SGD(model.train().parameters(), lr=1e-5, momentum=0.9)
    probes, memory = loop_probes(), lt.Memory()
    with lt.watch(model, lt.Capture(folder), *probes, memory):
        train(model, optimizer, batches)
    run = lt.load(folder)
    tables = {type(probe).__name__: probe.compute() for probe in probes}
    tables["Memory"] = memory.compute().query("parameter_bytes + gradient_bytes > 0")
    tables["Memory"] = tables["Memory"][_MEMORY_COLUMNS].reset_index(drop=True)
    return tables | {"tokens": run.tokens, "states": pd.DataFrame(run.states(-1).numpy())}


def main_job(model: Any, tokenizer: Any, folder: Path, per_sense: int) -> Tables:
    """Trains the model."""
    uses = contexts(per_sense)
    tables = watched_training(model, tokenizer, [use.text for use in uses], folder)
    model.eval()
    clean, corrupt = ([f"The {noun} was light"] for noun in ("bag", "paint"))
    answers = [tuple(tokenizer(word).input_ids[0] for word in (" was", " is"))]
    options = {"tokenizer": tokenizer}
    drift = lt.drift(model, uses, permutations=99, **options)
    tables["sweep"] = lt.sweep(model, clean, corrupt, answers=answers, align="end", **options)
    causal = lt.causal(model, uses, folds=2, **options)
    for study in (drift, causal):
        tables |= {f"{study.kind}.{name}": table for name, table in study.tables.items()}
    return tables


def difference(found: pd.DataFrame, expected: pd.DataFrame) -> float:
    """The largest gap, over 1 + the column's largest value. Infinite if anything else differs."""
    # Two of 50,000 logits may lie within rounding of each other, so a rank is a measure too.
    floats = expected.select_dtypes("floating").columns
    numbers = floats.union(expected.columns.intersection(["output_rank"]))
    if found.shape != expected.shape:
        return np.inf
    a, b = (table[numbers].to_numpy(float, na_value=np.nan) for table in (found, expected))
    finite = np.isfinite(b)
    rest = [table.drop(columns=numbers) for table in (found, expected)]
    if not (rest[0].equals(rest[1]) and np.array_equal(a[~finite], b[~finite], equal_nan=True)):
        return np.inf
    a, b = np.where(finite, a, 0), np.where(finite, b, 0)
    gaps = np.nan_to_num(abs(a - b), nan=np.inf) / (1 + abs(b).max(axis=0, initial=0))
    return float(gaps.max(initial=0))


def differences(model: Any, tokenizer: Any, folder: Path, per_sense: int) -> dict[str, float]:
    """For each table, between the device and the CPU."""
    found, expected = (
        main_job(copy.deepcopy(model).to(device), tokenizer, folder / device, per_sense)
        for device in ("cuda", "cpu")
    )
    return {name: difference(found[name], table) for name, table in expected.items()}


def report_probes(model: Any, rows: int, length: int, repeats: int) -> None:
    tokens = torch.randint(model.config.vocab_size, (8, rows, length), device=model.device)
    batches = [{"input_ids": batch, "labels": batch} for batch in tokens]
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-5)
    plain = partial(train, model, optimizer, batches)

    def watched(probes: list[lt.Probe]) -> None:
        with lt.watch(model, *probes):
            plain()

    rivals = {
        "plain": plain,
        "Identity": lambda: watched([lt.Identity()]),
        "Identity, Anisotropy, Norms": lambda: watched(loop_probes()),
    }
    print(f"{len(batches)} AdamW steps of {rows} × {length} tokens. The aim is 1.05× at most.\n")
    print(interleave(rivals, repeats=repeats).table("plain"), end="\n\n", flush=True)


def main() -> None:
    parts = ("tables", "probes", "capture")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--random-weights", action="store_true", help="download nothing")
    parser.add_argument("--tiny", action="store_true", help="a rehearsal, on random weights")
    parser.add_argument("--float64", action="store_true", help="tells a fault from rounding")
    given = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("No GPU. `python -m tests.stand_in -m benchmarks.main_job` uses the stand-in.")
    print(hardware("cuda"), end="\n\n")
    if given.tiny or given.random_weights:
        model, tokenizer = random_pythia(2, 64, 1024) if given.tiny else random_pythia()
    else:
        model = lt.load_model(PYTHIA, device="cpu")
        tokenizer = AutoTokenizer.from_pretrained(PYTHIA)
        tokenizer.pad_token = tokenizer.eos_token
    if given.float64:
        model.double()

    gaps = {}
    with tempfile.TemporaryDirectory() as name:
        folder, repeats = Path(name), 1 if given.tiny else 5
        if "tables" in given.only:
            gaps = differences(model, tokenizer, folder, per_sense=12)
            print("| table | difference from the CPU's |\n|---|---|")
            print(*(f"| {table} | {gap:.1e} |" for table, gap in gaps.items()), "", sep="\n")
        if "probes" in given.only:
            report_probes(model.cuda(), *((2, 16) if given.tiny else (8, 1024)), repeats)
        if "capture" in given.only:
            print("The aim is 80% at least.", flush=True)
            disk.report(Setting("cuda", True, folder, 1 if given.tiny else 12, 1, repeats))
    if differing := [table for table, gap in gaps.items() if gap > TOLERANCE]:
        hint = "" if given.float64 else ". If rounding is the cause, --float64 passes."
        sys.exit(
            f"These differ from the CPU's by more than {TOLERANCE}: {', '.join(differing)}{hint}"
        )


if __name__ == "__main__":
    main()
