"""Can the causal test be fooled, and does it find what is there?

    python -m benchmarks.causal_validity DATA [PART ...] [--out out/validity]

DATA holds coarsewsd-20/ and geometry-of-truth/cities.csv. Each case is written to --out as it
finishes, so the same command resumes; empty it after a change to the test.
CoarseWSD-20's contexts are cut to 12 tokens, unless --whole is given. All parts together take
about an hour on one core.
"""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import lenstap as lt
from benchmarks import causal_nulls
from lenstap.cli.main import main as command
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.running import evaluating
from lenstap.interventions.causal.contrast import Clues, choose_contrast
from lenstap.interventions.causal.estimates import estimate
from lenstap.interventions.causal.fits import fit_subspaces
from lenstap.interventions.causal.patcher import Patcher
from lenstap.interventions.causal.runs import Chunk, WordRuns
from lenstap.interventions.causal.verdicts import DRIVES, SMALL
from lenstap.interventions.engine.engine import Engine
from lenstap.interventions.engine.journal import Journal
from lenstap.readers.contexts import Contexts
from lenstap.report.style import COLORS, GREY, new_figure, styled
from lenstap.studies.builtin import read_contexts
from lenstap.studies.causal.tables import judged
from lenstap.studies.causal.uses import Excerpt
from lenstap.studies.causal.words import Sampling, prepare_words
from lenstap.studies.contexts import ContextReader

MODELS = {
    "pythia-70m": "EleutherAI/pythia-70m",
    "pythia-160m": "EleutherAI/pythia-160m",
    "distilgpt2": "distilbert/distilgpt2",
    "gpt2": "openai-community/gpt2",
}
LIGHT: dict[str, Any] = {"suffix": " in", "contrast": {"weight": " weight", "color": " color"}}
TRIALS, NULL_RUNS = 200, 100
GUIDE = Path(__file__).parents[1] / "docs" / "guide.md"


@lru_cache(maxsize=1)
def load(name: str, seed: int | None) -> tuple[Any, Any]:
    """The trained model or, with a seed, the same architecture as it is before training."""
    tokenizer = AutoTokenizer.from_pretrained(MODELS[name])
    if seed is None:
        return lt.load_model(MODELS[name], device="cpu"), tokenizer
    torch.manual_seed(seed)
    config = AutoConfig.from_pretrained(MODELS[name])
    return AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval(), tokenizer


def verdicts(name: str, untrained: int | None, contexts: Any, **options: Any) -> pd.DataFrame:
    """`detail=False` leaves out patches that no verdict rests on."""
    model, tokenizer = load(name, untrained)
    options = {"detail": False, "placebos": False} | options
    table = lt.causal(model, contexts, tokenizer=tokenizer, **options).verdicts
    return table.assign(model=name, untrained="no" if untrained is None else f"seed {untrained}")


@dataclass
class Cases:
    data: Path
    out: Path
    whole: bool

    @property
    def window(self) -> int | None:
        return None if self.whole else 12

    @cached_property
    def words(self) -> dict[str, Contexts]:
        contexts = lt.read_contexts(self.data / "coarsewsd-20")
        return {word: contexts.subset(own) for word, own in contexts.by_word().items()}

    def run(self, name: str, compute: Callable[[], pd.DataFrame]) -> pd.DataFrame:
        path = self.out / f"{name}.csv"
        if not path.exists():
            compute().to_csv(path.with_suffix(".part"), index=False)
            path.with_suffix(".part").rename(path)
        return pd.read_csv(path)

    def every_word(
        self, part: str, name: str, seed: int | None, test: Any = verdicts, **options: Any
    ) -> pd.DataFrame:
        test = partial(test, name, seed, window=self.window)
        return pd.concat(
            self.run(f"{part}-{name}-{seed}-{word}", partial(test, own, **options))
            for word, own in self.words.items()
        )


def driving_states(table: pd.DataFrame) -> pd.DataFrame:
    """How many states drive, for each model and word. Those fixed by construction do not count."""
    drives = (table.verdict == DRIVES) & ~table.by_construction
    counts = drives.groupby([table.model, table.untrained, table.word]).sum().unstack()
    anywhere = (table.verdict == DRIVES).groupby([table.model, table.untrained, table.word]).any()
    return counts.assign(
        words=(counts > 0).sum(axis=1), with_last_states=anywhere.unstack().sum(axis=1)
    )


def _gap_first(name: str, seed: int, contexts: Contexts, **options: Any) -> pd.DataFrame:
    """No state can drive without a clear, positive gap, and the last state alone shows the gap."""
    last = verdicts(name, seed, contexts, states=[-1], **options)
    return last if last.recovery.isna().all() else verdicts(name, seed, contexts, **options)


def untrained(cases: Cases) -> object:
    models = [(name, seed) for seed in range(3) for name in ("pythia-70m", "distilgpt2")]
    tables = (cases.every_word("untrained", *model, test=_gap_first) for model in models)
    table = pd.concat(tables)
    patched = (table.state == 0).groupby([table.model, table.untrained]).sum()
    return driving_states(table).assign(with_a_gap=patched)


def _ten_words(cases: Cases, part: str, name: str, test: Any = verdicts) -> pd.DataFrame:
    """Placebos take half of the time, so only Pythia-160M gets them."""
    options = {"max_per_sense": 40, "placebos": None if name == "pythia-160m" else False}
    states = None if cases.whole else [2, 4, 6, 8, 10]
    return cases.every_word(part, name, None, test, states=states, **options)


def _placebo_ranks(table: pd.DataFrame) -> pd.DataFrame:
    """Only a word that drives has one."""
    ranks = table.groupby(["model", "word"]).placebo_rank.min().unstack()
    return ranks.assign(first=(ranks == 1).sum(axis=1))


def trained(cases: Cases) -> object:
    table = pd.concat(_ten_words(cases, "trained", name) for name in ("pythia-160m", "gpt2"))
    return f"{driving_states(table)}\n\n{_placebo_ranks(table)}"


def _thing_instead(name: str, seed: None, contexts: Contexts, **options: Any) -> pd.DataFrame:
    def swapped(context: lt.WordInContext) -> lt.WordInContext:
        start, end = context.span()
        text = f"{context.text[:start]}thing{context.text[end:]}"
        return replace(context, text=text, word="thing", start=start, occurrence=None)

    return verdicts(name, seed, replace(contexts, items=tuple(map(swapped, contexts))), **options)


def stand_in(cases: Cases) -> object:
    """The same contexts, with "thing" in each word's place."""
    table = _ten_words(cases, "thing", "pythia-160m", _thing_instead)
    return f"{driving_states(table)}\n\n{_placebo_ranks(table)}"


def power(cases: Cases) -> object:
    """How often a sample of a word's contexts drives at some state, by the sample's size."""
    found = {}
    for size, seed in ((size, seed) for size in (20, 40) for seed in range(3)):
        test = partial(verdicts, max_per_sense=size, states=[2, 3, 4], seed=seed)
        table = cases.every_word(f"power-{size}-{seed}", "pythia-70m", None, test)
        found[size, seed] = (table.verdict == DRIVES).groupby(table.word).any()
    counts = pd.DataFrame(found).T.groupby(level=0).sum()
    return counts.assign(runs=counts.sum(axis=1))


def guide(cases: Cases) -> object:
    """The guide's task on one word, on its model and on five untrained ones."""
    task, names = GUIDE.read_text().split("## My word")[1].split("```python")[1], dict[str, Any]()
    exec(task[: task.index("pd.DataFrame(rows)")], names)
    test = partial(verdicts, contexts=names["rows"], contrast=names["contrast"], placebos=None)
    runs = (cases.run(f"guide-{s}", partial(test, "distilgpt2", s)) for s in (None, *range(5)))
    table = pd.concat(runs)
    return f"{driving_states(table)}\n\n{_placebo_ranks(table)}"


def _null_runs(cases: Cases, name: str, test: Callable[[int], pd.DataFrame]) -> pd.DataFrame:
    """How many runs are separated, and how many pass, at some state."""
    runs = (test(seed).assign(run=seed) for seed in range(NULL_RUNS))
    table = cases.run(name, lambda: pd.concat(runs))
    found = {"separated": table.separation_p < 0.05, "pass": table.verdict.isin([DRIVES, SMALL])}
    by_run = pd.DataFrame(found).assign(runs=True).groupby([table.kind, table.run]).any()
    return by_run.groupby("kind").sum()


def copying(cases: Cases) -> object:
    return _null_runs(cases, "copying", causal_nulls.copying)


def heads(cases: Cases) -> object:
    fitted = cases.run("trained-head", causal_nulls.trained_head)
    fitted = fitted[["state", "verdict", "specificity_p"]]
    return f"{_null_runs(cases, 'heads', causal_nulls.random_head)}\n\nA trained head:\n{fitted}"


def near_duplicates(cases: Cases) -> object:
    """The labels are random, so here "separated" is the error."""
    banks = [context for context in cases.words["bank"] if context.start]
    return _null_runs(cases, "near", partial(causal_nulls.near_duplicates, sentences=banks))


def light(cases: Cases) -> object:
    """Also draws the README's figure."""
    swapped = LIGHT | {"contrast": {"weight": " color", "color": " weight"}}
    runs = {"right": (None, LIGHT), "reversed": (None, swapped), "untrained": (0, LIGHT)}
    tables = {
        key: cases.run(
            f"light-{key}", partial(verdicts, "pythia-160m", seed, "builtin:light-causal", **how)
        )
        for key, (seed, how) in runs.items()
    }
    with styled():
        figure, axes = new_figure(2, height=5.4, sharex=True)
        for name, key, ink in (("trained", "right", COLORS[1]), ("untrained", "untrained", GREY)):
            table = tables[key].query("not by_construction")
            curves = ("separation", "separation_low", "separation_high"), ("effect", "low", "high")
            for ax, (middle, low, high) in zip(axes[:, 0], curves, strict=True):
                ax.fill_between(table.state, table[low], table[high], color=ink, alpha=0.15, lw=0)
                ax.plot(table.state, table[middle], color=ink, label=name)
            drives = table[table.verdict == DRIVES]
            ax.plot(
                drives.state, drives.effect, "o", color=ink, ms=7, label=DRIVES * (key == "right")
            )
        above, below = axes[:, 0]
        above.set(
            title="Pythia-160M: how far apart are the senses of “light”?",
            ylabel="cosine separation",
        )
        below.set(
            title="Does swapping the sense move “light in weight / color”?",
            ylabel="effect, in logits",
        )
        below.set(xlabel="state (0 is the embedding)", xticks=table.state)
        below.legend()
        figure.savefig(cases.out / "causal.png")
    return pd.DataFrame({key: table.verdict for key, table in tables.items()})


def components(cases: Cases) -> object:
    def compute() -> pd.DataFrame:
        model, tokenizer = load("pythia-160m", None)
        options = LIGHT | {"states": [6], "components": 6, "detail": False, "tokenizer": tokenizer}
        options["placebos"] = False
        return lt.causal(model, "builtin:light-causal", **options).components

    table = cases.run("components", compute)
    return table.sort_values("effect", ascending=False).groupby("role").head(5)


class _Remembered(WordRuns):
    """The patched states do not depend on a given contrast, so 200 contrasts can share them.

    It gives no gradients. They set only the interval that tells a small effect from a large one,
    and both count as passing here.
    """

    @cached_property
    def _done(self) -> dict[object, Any]:
        return {}

    def nudged(self, chunk: Chunk, index: int, place: Tensor, added: Tensor) -> Iterator[Any]:
        key = tuple(chunk), index, tuple(place.tolist())
        if key not in self._done:
            self._done[key] = list(super().nudged(chunk, index, place, added))
        return iter(self._done[key])

    def slopes(self, chunk: Chunk, place: Tensor, read: Any, count: int) -> Tensor:
        return torch.zeros(0)


def _random_contrasts() -> pd.DataFrame:
    model, tokenizer = load("pythia-160m", None)
    contexts, anatomy = read_contexts("builtin:light-causal"), Anatomy.of(model)
    reader = ContextReader(model, anatomy, tokenizer, None)
    excerpt = Excerpt(read="word", suffix=" in", window=None)
    sampling = Sampling(folds=5, max_per_sense=100, seed=0)
    [word], _ = prepare_words(
        contexts, [excerpt.of(reader, context) for context in contexts], sampling
    )
    apart = verdicts("pythia-160m", None, contexts, **LIGHT)
    apart = apart.rename(columns=lambda name: name.removeprefix("separation_"))
    apart = apart.loc[:, ~apart.columns.duplicated()]  # The separation's come first.
    prompts, design, rng = [use.prompt for use in word.uses], word.design, np.random.default_rng(0)
    right = [tokenizer(LIGHT["contrast"][sense]).input_ids for sense in word.senses]
    with evaluating(anatomy):
        position, journal = torch.tensor([u.last for u in word.uses]), Journal(anatomy, None)
        runs = _Remembered(Engine(anatomy, prompts), prompts, position, range(anatomy.n_states))
        first = choose_contrast(Clues(given=right), runs, design, 0)
        fits = fit_subspaces(runs, design, first, "means", 0, journal)

        def judge(kind: str, trial: int, tokens: Any) -> pd.DataFrame:
            contrast = choose_contrast(Clues(given=tokens), runs, design, trial)
            patcher = Patcher(runs, design, contrast, fits, detail=False, seed=0)
            found = estimate(design, patcher.measure(journal, None, ""), 0)
            table = judged(word, found, apart, contrast, anatomy.n_layers)["verdicts"]
            return table.assign(tokens=kind, trial=trial)

        pools = {"any": np.arange(len(tokenizer)), "likely": first.pool.numpy()}
        tables = [judge("the right ones", 0, right)] + [
            judge(kind, trial, rng.choice(pool, (2, 1), replace=False).tolist())
            for kind, pool in pools.items()
            for trial in range(TRIALS)
        ]
    return pd.concat(tables)[["tokens", "trial", "state", "verdict", "p", "specificity_p"]]


def contrasts(cases: Cases) -> object:
    table = cases.run("contrasts", _random_contrasts)
    passes = {"pass": table.verdict.isin([DRIVES, SMALL]), "sign flips alone": table.p < 0.05}
    return pd.DataFrame(passes).groupby([table.tokens, table.trial]).any().groupby("tokens").sum()


def coverage(cases: Cases) -> object:
    """The truth is the mean over all samples, each of which has its own subspace and readout."""
    apple = cases.words["apple"]
    usable = pd.Series({n: context.sense for n, context in enumerate(apple) if context.start})

    def sample(seed: int) -> pd.DataFrame:
        drawn = usable.groupby(usable).sample(20, random_state=seed).index
        return verdicts("pythia-70m", None, apple.subset(drawn), window=cases.window, seed=seed)

    table = pd.concat(
        cases.run(f"coverage-{seed}", partial(sample, seed)) for seed in range(TRIALS)
    ).query("state > 0")
    by_state, found = table.groupby("state"), {}
    for name, low, high in (
        ("effect", "low", "high"),
        ("recovery", "recovery_low", "recovery_high"),
    ):
        truth, known = by_state[name].transform("mean"), table[name].notna()
        covers = ((table[low] <= truth) & (truth <= table[high]))[known]
        found[f"{name} covered"] = covers.groupby(table.state[known]).mean()
        found[f"{name} samples"] = by_state[name].count()
        width = (table[high] - table[low]).groupby(table.state).median()
        found[f"{name} width / ideal"] = width / (2 * 1.96 * by_state[name].std())
    return pd.DataFrame(found)


def das(cases: Cases) -> object:
    """Both ways round, since one of them could fail merely by the sign of its gap."""
    options = {"subspace": "das", "max_per_sense": 20, "states": [3, 5], "window": cases.window}
    tables = []
    for name, days in (("das", (" Tuesday", " Thursday")), ("das-2", (" Thursday", " Tuesday"))):
        contrast = dict(zip(("apple_inc.", "apple"), days, strict=True))
        test = partial(verdicts, "pythia-70m", None, cases.words["apple"], contrast=contrast)
        tables.append(cases.run(name, partial(test, **options)))
    return pd.concat(tables)[["state", "verdict", "gap", "effect", "reason"]]


def cities(cases: Cases) -> object:
    """By the command, with flags alone."""
    file, out = cases.data / "geometry-of-truth" / "cities.csv", cases.out / "cities"
    flags = ["--columns", "text=statement,group=city", "--suffix", " This statement is"]
    flags += ["--contrast", "1= true", "--contrast", "0= false", "--model", MODELS["pythia-70m"]]
    if not (out / "verdicts.csv").exists():
        command(["causal", str(file), *flags, "--out", str(out)], standalone_mode=False)
    table = pd.read_csv(out / "verdicts.csv")
    return table[["state", "verdict", "separation_p", "accuracy", "gap", "effect"]]


PARTS = {
    part.__name__: part
    for part in (
        *(trained, stand_in, untrained, power, light, components, cities, guide),
        *(copying, heads, near_duplicates, contrasts, coverage, das),
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", help=f"some of {', '.join(PARTS)}; by default all")
    parser.add_argument("--out", type=Path, default=Path("out/validity"))
    parser.add_argument("--whole", action="store_true", help="no window, and every state")
    given = parser.parse_args()
    if unknown := set(given.parts) - set(PARTS):
        parser.error(f"unknown parts: {', '.join(sorted(unknown))}")
    cases = Cases(given.data, given.out / ("whole" if given.whole else "cut"), given.whole)
    cases.out.mkdir(parents=True, exist_ok=True)
    with pd.option_context("display.width", 200, "display.max_columns", 30, "max_colwidth", 130):
        for part in given.parts or PARTS:
            print(f"\n## {part}\n\n{PARTS[part](cases)}", flush=True)


if __name__ == "__main__":
    main()
