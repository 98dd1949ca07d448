"""The main job, held against another run's tables, and what watching costs on a CUDA device.

    python -m benchmarks.main_job [--chats] [--random-weights] [--only tables probes capture]
    python -m benchmarks.main_job --device cpu --save cpu.pickle
    python -m benchmarks.main_job --only tables --against cpu.pickle
    torchrun --nproc-per-node 3 -m benchmarks.main_job --chats --split tensor --against cpu.pickle

The job is a watched training loop with Capture, probes and Memory, then drift, a sweep and the
causal test on the trained model. The exit status is 1 if a table differs.
"""

import argparse
import copy
import io
import json
import os
import sys
import tempfile
from dataclasses import dataclass
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.distributed as dist
from tokenizers import ByteLevelBPETokenizer
from torch.distributed.fsdp import fully_shard
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    GPTNeoXConfig,
    LlamaConfig,
    PreTrainedTokenizerFast,
)

import lenstap as lt
from benchmarks.capture import disk
from benchmarks.capture.setting import Setting
from benchmarks.timing import hardware, interleave, timed
from lenstap.core import ranks
from lenstap.core.statistics import ALPHA
from lenstap.instrument.model.tensor_parallel import share_of

PYTHIA, SMOLLM = "EleutherAI/pythia-160m", "HuggingFaceTB/SmolLM2-135M-Instruct"
#: Of each column's largest value, to which `SMALLEST_SCALE` is added for a column of mere rounding.
TOLERANCE, SMALLEST_SCALE = 1e-3, 1e-3
#: Times, peaks and devices are not meant to agree.
_MEMORY_COLUMNS = ["layer", "phase", "parameter_bytes", "gradient_bytes", "optimizer_bytes"]
#: What follows from a p-value's being below `ALPHA`.
_DECIDED_COLUMNS = ["verdict", "reason", "note"]
_CHAT_TEMPLATE = (
    "{% for turn in messages %}<s>{{ turn.role }}\n{{ turn.content }}<s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
Tables = dict[str, pd.DataFrame]


def sentences(per_sense: int) -> pd.DataFrame:
    every = pd.read_csv(str(files("lenstap.studies") / "data" / "light-causal.csv"))
    return every.groupby("sense").head(per_sense)[["text", "word", "sense"]]


def random_model(chats: bool, tiny: bool) -> tuple[Any, Any]:
    """Of Pythia-160M's or SmolLM2-135M's shape, with a tokenizer learnt from the sentences."""
    config: Any = GPTNeoXConfig(vocab_size=50304, hidden_size=768, intermediate_size=3072)
    config.update({"num_hidden_layers": 12, "num_attention_heads": 12})
    if chats:
        heads = {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}
        sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
        config = LlamaConfig(vocab_size=49152, **heads, **sizes)
    if tiny:
        config.update({"vocab_size": 512, "num_hidden_layers": 1, "intermediate_size": 64})
        config.update({"hidden_size": 32, "num_attention_heads": 4})
        config.update({"num_key_value_heads": 2, "head_dim": 8} if chats else {})
    pieces, texts = ByteLevelBPETokenizer(), sentences(1000).text
    pieces.train_from_iterator(
        texts, config.vocab_size, min_frequency=1, special_tokens=["<s>"], show_progress=False
    )
    special = dict.fromkeys(("bos_token", "eos_token", "pad_token"), "<s>")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=pieces._tokenizer, **special)
    tokenizer.chat_template = _CHAT_TEMPLATE
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config), tokenizer


def pretrained_model(chats: bool) -> tuple[Any, Any]:
    tokenizer = AutoTokenizer.from_pretrained(name := SMOLLM if chats else PYTHIA)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return lt.load_model(name, device="cpu"), tokenizer


def loop_probes() -> list[lt.Probe]:
    return [lt.Identity(), lt.Anisotropy(), lt.Norms()]


def over_ranks(model: Any, how: str, device: str, folder: Path) -> Any:
    """Split by tensor parallelism, or sharded by FSDP2. The folder is one that all ranks see."""
    if how == "tensor":
        model.save_pretrained(folder)  # By the first rank.
        ranks.gather(None)
        dtype = str(model.dtype).removeprefix("torch.")
        return lt.load_model(str(folder), dtype=dtype, tensor_parallel=ranks.world_size())
    mesh = dist.init_device_mesh(device, (ranks.world_size(),))
    for module in (*model.base_model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def train(model: Any, optimizer: torch.optim.Optimizer, batches: list[dict[str, Any]]) -> None:
    for batch in batches:
        model(**batch, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


@dataclass(frozen=True)
class MainJob:
    """The inputs. `run` takes a model wherever and however its caller has placed it."""

    tokenizer: Any
    chats: bool
    per_sense: int
    #: How many states the causal test takes, evenly spread. None is all of them.
    n_states: int | None = None

    def run(self, model: Any, folder: Path) -> Tables:
        """Trains the model."""
        uses = sentences(self.per_sense).to_dict("records")
        uses = [use | {"text": self._prompt(use["text"])} for use in uses]
        tables = self._train(model, [use["text"] for use in uses], folder / "run")
        model.eval()
        with tempfile.TemporaryDirectory() as own:
            (file := Path(own) / "contexts.json").write_text(json.dumps(uses))
            contexts = lt.read_contexts(file)
        clean, corrupt = ([self._prompt(f"The {noun} was light")] for noun in ("bag", "paint"))
        answers = [tuple(self.tokenizer(word).input_ids[0] for word in (" was", " is"))]
        options = {"tokenizer": self.tokenizer}
        drift = lt.drift(model, contexts, permutations=99, **options)
        tables["sweep"] = lt.sweep(model, clean, corrupt, answers=answers, align="end", **options)
        if self.n_states is not None:
            spread = np.linspace(0, model.config.num_hidden_layers, self.n_states + 2)[1:-1]
            options["states"] = np.unique(np.ceil(spread).astype(int)).tolist()
        causal = lt.causal(model, contexts, folds=2, placebos=False, **options)
        for study in (drift, causal):
            tables |= {f"{study.kind}.{name}": table for name, table in study.tables.items()}
        return tables

    def _prompt(self, text: str) -> Any:
        """As a chat, it ends inside the assistant's reply."""
        turns = {"user": "Say something.", "assistant": text}
        return [{"role": r, "content": said} for r, said in turns.items()] if self.chats else text

    def _train(self, model: Any, prompts: list[Any], folder: Path) -> Tables:
        encode, batches, share = self.tokenizer, [], share_of(model)
        if self.chats:
            encode = partial(self.tokenizer.apply_chat_template, return_dict=True)
        for step in range(3):
            batch = encode(prompts[step::3], padding=True, return_tensors="pt").to(model.device)
            labels = batch.input_ids.where(batch.attention_mask > 0, -100)
            # Each rank's loss is its part of the whole batch's, and FSDP2 takes their mean.
            n_targets = (labels[:, 1:] >= 0).sum() / share.out_of
            batch = {**batch, "labels": labels}
            own = {
                name: rows.tensor_split(share.out_of)[share.number] for name, rows in batch.items()
            }
            batches.append(own | {"num_items_in_batch": n_targets})
        # Adam would turn the rounding of a gradient near zero into a whole step.
        optimizer = torch.optim.SGD(
            model.train().parameters(), lr=1e-5, momentum=0.9, foreach=False
        )
        probes, memory = loop_probes(), lt.Memory()
        with lt.watch(model, lt.Capture(folder), *probes, memory):
            train(model, optimizer, batches)
        tables = {type(probe).__name__: probe.merged_across_ranks().compute() for probe in probes}
        run = lt.load(folder)
        held = memory.compute().query("parameter_bytes + gradient_bytes > 0")
        tables["Memory"] = held[_MEMORY_COLUMNS].reset_index(drop=True)
        tables["tokens"] = run.tokens[["step", "position", "token_id"]]
        return tables | {"states": pd.DataFrame(run.states(-1).numpy())}


def column_gaps(found: pd.DataFrame, expected: pd.DataFrame, floor: float) -> pd.Series:
    """Each column's largest gap, over `floor` plus its largest value.

    Infinite where labels or counts differ, or where only one of two values is missing.
    """
    if len(found) != len(expected) or list(found) != list(expected):
        return pd.Series({"the shape": np.inf})
    gaps = {}
    for name, column in expected.items():
        # Two of 50,000 logits may lie within rounding of each other, so a rank is a measure too.
        if column.dtype.kind != "f" and name != "output_rank":
            gaps[name] = 0.0 if found[name].equals(column) else np.inf
            continue
        a, b = (values.to_numpy(float, na_value=np.nan) for values in (found[name], column))
        finite, gaps[name] = np.isfinite(b), np.inf
        if np.array_equal(a[~finite], b[~finite], equal_nan=True) and np.isfinite(a[finite]).all():
            scale = floor + abs(b[finite]).max(initial=0)
            gaps[name] = abs(a[finite] - b[finite]).max(initial=0) / scale
    return pd.Series(gaps, dtype=float)


def difference(found: pd.DataFrame, expected: pd.DataFrame, floor: float = 1.0) -> float:
    return float(column_gaps(found, expected, floor).to_numpy().max(initial=0))


def compare(found: Tables, expected: Tables, *, exact: bool = False) -> pd.DataFrame:
    """For each table, its worst column and that column's gap, and how far its p-values moved.

    A p-value from permutations jumps when rounding reorders near ties. So unless `exact`, only the
    statistics behind it are judged, and no verdict is where a p-value crossed the level.
    """
    rows = {}
    for name in expected | found:
        a, b = (tables.get(name, pd.DataFrame({"the table": []})) for tables in (found, expected))
        p_columns = [c for c in b if c == "p" or str(c).endswith("_p")]
        moved = 0.0
        if p_columns and a.shape == b.shape and list(a) == list(b):
            ours, theirs = (table[p_columns].to_numpy(float, na_value=np.nan) for table in (a, b))
            moved = np.nan_to_num(abs(ours - theirs)).max(initial=0)
            if not exact:
                crossed = ((ours < ALPHA) != (theirs < ALPHA)).any(1)
                a = a.assign(**{c: a[c].mask(crossed, b[c]) for c in _DECIDED_COLUMNS if c in b})
                a = a.assign(**{c: a[c].mask(a[c].notna() & b[c].notna(), b[c]) for c in p_columns})
        gaps = column_gaps(a, b, SMALLEST_SCALE)
        worst = gaps.idxmax() if gaps.any() else ""
        rows[name] = {"column": worst, "gap": gaps.get(worst, 0.0), "p_moved": moved}
    return pd.DataFrame.from_dict(rows, orient="index")


def held_share(model: Any) -> float:
    """Of the weights' bytes, on this rank."""
    weights = list(model.parameters())
    own = (weight.to_local() if hasattr(weight, "to_local") else weight for weight in weights)
    return float(sum(part.nbytes for part in own) / sum(w.numel() * w.itemsize for w in weights))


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


def report_tables(model: Any, job: MainJob, given: argparse.Namespace, folder: Path) -> list[str]:
    """Returns the tables that differ."""

    def run_on(device: str) -> Tables:
        own = over_ranks(model, given.split, device, folder / "model") if given.split else None
        own = own or copy.deepcopy(model).to(device)
        seconds, tables = timed(lambda: job.run(own, folder / device))
        print(f"The job took {seconds:.0f} s on {device}, for {len(tables)} tables.", flush=True)
        if given.split:
            print(f"This rank holds {held_share(own):.1%} of the weights.")
        return tables

    found = run_on(given.device)
    print(found["causal.verdicts"].verdict.value_counts().to_string(), end="\n\n")
    if given.save:
        pd.to_pickle(found, given.save)
    if not given.against and given.device == "cpu":
        return []
    expected = pd.read_pickle(given.against) if given.against else run_on("cpu")
    gaps = compare(found, expected, exact=given.float64)
    if given.split:  # A rank's memory is not meant to equal one process's.
        gaps = gaps.drop("Memory")
    print(gaps.to_string(float_format="{:.1e}".format), end="\n\n")
    return list(gaps.index[gaps.gap > TOLERANCE])


def main() -> None:
    parts = ("tables", "probes", "capture")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument(
        "--device", choices=("cuda", "cpu"), default="cuda", help="cpu: only tables"
    )
    parser.add_argument("--chats", action="store_true", help="on chats, with SmolLM2-135M-Instruct")
    parser.add_argument("--per-sense", type=int, default=12, help="contexts of each sense")
    parser.add_argument("--states", type=int, help="for the causal test; by default all")
    parser.add_argument("--save", type=Path, help="a file for this run's tables")
    parser.add_argument("--against", type=Path, help="saved tables, in place of a run on the CPU")
    parser.add_argument("--random-weights", action="store_true", help="download nothing")
    parser.add_argument("--tiny", action="store_true", help="a rehearsal, on random weights")
    parser.add_argument("--float64", action="store_true", help="tells a fault from rounding")
    parser.add_argument("--split", choices=("tensor", "fsdp2"), help="under torchrun: only tables")
    given = parser.parse_args()
    if (on_gpu := given.device == "cuda") and not torch.cuda.is_available():
        sys.exit("No GPU. `python -m tests.stand_in -m benchmarks.main_job` uses the stand-in.")
    if given.split:
        if not given.against or "RANK" not in os.environ:
            parser.error("--split needs torchrun, and one process's tables as --against")
        given.only = ["tables"]
        if on_gpu:
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl" if on_gpu else "gloo")
        if ranks.rank():
            sys.stdout = io.StringIO()
    print(hardware(given.device), end="\n\n")
    if given.tiny or given.random_weights:
        model, tokenizer = random_model(given.chats, given.tiny)
    else:
        model, tokenizer = pretrained_model(given.chats)
    if given.float64:
        model.double()

    differing = []
    with tempfile.TemporaryDirectory() as name:
        folder, repeats = Path(ranks.gather(name)[0]), 1 if given.tiny else 5
        if "tables" in given.only:
            job = MainJob(tokenizer, given.chats, given.per_sense, given.states)
            differing = report_tables(model, job, given, folder)
        if on_gpu and "probes" in given.only:
            report_probes(model.cuda(), *((2, 16) if given.tiny else (8, 1024)), repeats)
        if on_gpu and "capture" in given.only:
            print("The aim is 80% at least.", flush=True)
            disk.report(Setting("cuda", True, folder, 1 if given.tiny else 12, 1, repeats))
    if given.split:
        dist.destroy_process_group()
    if differing:
        hint = "" if given.float64 else ". If rounding is the cause, --float64 passes."
        sys.exit(f"These differ by over {TOLERANCE} of a column: {', '.join(differing)}{hint}")


if __name__ == "__main__":
    main()
