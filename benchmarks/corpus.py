"""What the default corpus probes cost beside the bare blocks, in time and in memory.

    python -m benchmarks.corpus valid.txt

One call of `lt.corpus` is timed from start to finish, with its tokenising, its first pass and its
tables. Inside it, right before or after a watched forward, a twin of the model with the same
weights and no hooks runs the same batch. That time is the bare blocks', and is taken off ours.
"""

import argparse
import copy
import threading
import time
from pathlib import Path

import psutil
import torch
from transformers import AutoModelForCausalLM, GPT2Config

import lenstap as lt
from benchmarks.timing import hardware, synchronize, timed


class BareTwin:
    """Repeats every n-th batch without hooks, and notes the peak memory after each batch."""

    def __init__(self, model, every):
        shared = {id(parameter): parameter for parameter in model.parameters()}
        self.trunk = copy.deepcopy(model.base_model, shared)
        self.every, self.calls, self.peaks = every, 0, []
        self.bare, self.watched, self.timed_slots, self.slots = [], [], 0, []
        self._peak, self._process = 0, psutil.Process()
        self._cuda = model.device.type == "cuda"
        model.base_model.register_forward_pre_hook(self._before, with_kwargs=True)
        model.base_model.register_forward_hook(self._after, with_kwargs=True)
        threading.Thread(target=self._follow_memory, daemon=True).start()

    def _before(self, module, args, kwargs):
        if self.calls % (2 * self.every) == 0:
            self._run(args, kwargs)
        self._start = time.perf_counter()

    def _after(self, module, args, kwargs, output):
        synchronize()
        if self.calls % self.every == 0:
            self.watched.append(time.perf_counter() - self._start)
        if self.calls % (2 * self.every) == self.every:
            self._run(args, kwargs)
        self.calls += 1
        self.slots.append(output[0].shape[:2].numel())
        self.peaks.append(self.peak())

    def _run(self, args, kwargs):
        synchronize()
        start = time.perf_counter()
        output = self.trunk(*args, **kwargs)
        synchronize()
        self.bare.append(time.perf_counter() - start)
        self.timed_slots += output[0].shape[:2].numel()

    def peak(self):
        return torch.cuda.max_memory_allocated() if self._cuda else self._peak

    def _follow_memory(self):
        while True:
            self._peak = max(self._peak, self._process.memory_info().rss)
            time.sleep(0.05)


class ByteTokenizer:
    """Stands in for a tokenizer where nothing may be downloaded."""

    bos_token_id = None

    def __len__(self):
        return 256

    def __call__(self, texts, **_):
        if isinstance(texts, str):
            return {"input_ids": list(texts.encode())}
        return {"input_ids": [list(text.encode()) for text in texts]}

    def decode(self, token_ids, **_):
        return bytes(token_ids).decode(errors="replace")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", nargs="?", help="a corpus; by default lenstap's own source")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--random-weights", action="store_true", help="download nothing")
    parser.add_argument("--max-tokens", type=int)
    parser.add_argument("--batch-tokens", type=int, default=2048)
    parser.add_argument("--bare-every", type=int, default=1, help="time the twin on every n-th")
    parser.add_argument("--out", help="also save the study's report here")
    given = parser.parse_args()
    if given.random_weights:
        model = AutoModelForCausalLM.from_config(GPT2Config(n_layer=6)).to(given.device).eval()
        tokenizer = ByteTokenizer()
    else:
        model, tokenizer = lt.load_model(given.model, device=given.device), None
    sources = sorted(Path(lt.__file__).parent.glob("*/*.py"))
    texts = given.file or [path.read_text(encoding="utf-8") for path in sources]
    options = {"tokenizer": tokenizer, "batch_tokens": given.batch_tokens}

    lt.corpus(model, texts, max_tokens=256, **options)
    twin = BareTwin(model, given.bare_every)
    total, result = timed(lambda: lt.corpus(model, texts, max_tokens=given.max_tokens, **options))

    # The first pass repeats a few batches, which the bare blocks would not: count each token once.
    n_tokens, first_pass = int(result.norms["n"].max()), result.manifest["baseline_tokens"]
    slots = sum(twin.slots) * n_tokens / (n_tokens + first_pass)
    bare, ours = sum(twin.bare) * slots / twin.timed_slots, total - sum(twin.bare)
    tenth, whole = twin.peaks[len(twin.peaks) // 10], twin.peak()
    print(f"{hardware(given.device)}; {n_tokens:,} tokens in {twin.calls} forward calls")
    print(f"bare blocks {bare:.1f} s, lt.corpus {ours:.1f} s: {ours / bare:.3f}×")
    later = len(twin.bare) // 4
    steady = sum(twin.watched[later:]) / sum(twin.bare[later:])
    print(f"the same batches, watched and bare, after the first quarter: {steady:.3f}×")
    print(f"peak memory {tenth / 1e6:,.0f} MB after a tenth, {whole / 1e6:,.0f} MB at the end")
    print("by fifth:", [round(twin.peaks[(n * twin.calls - 1) // 5] / 1e6) for n in range(1, 6)])
    if given.out:
        lt.save(result, given.out)


if __name__ == "__main__":
    main()
