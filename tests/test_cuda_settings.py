"""What a user's script has set up for CUDA changes no result, or is refused with the reason."""

import copy
from contextlib import contextmanager, nullcontext

import pandas as pd
import pytest
import torch

import lenstap as lt
from benchmarks.main_job import difference
from tests.models import count_hooks, random_tokens, tiny_model, tiny_tokenizer
from tests.stand_in import tf32

TEXTS = [f"The {a} {b} felt" for a in ("river", "team") for b in ("bank", "loan", "color", "day")]
USES = [
    lt.WordInContext(f"{text} light", "light", "ab"[index % 2]) for index, text in enumerate(TEXTS)
]
MESSAGES = [{"text": text, "label": ("bank", "lead")[i % 2]} for i, text in enumerate(TEXTS)]
PAIRS = ([[5, 6, 7], [8, 9, 10, 11]], [[5, 12, 7], [8, 13, 10, 11]])
ANSWERS = {"answers": [(20, 21), (22, 23)]}
TOKENS = random_tokens()


def frame(tensor):
    return pd.DataFrame(tensor.detach().cpu().flatten(0, -2).numpy())


def captured(model, folder, **options):
    lt.capture_corpus(model, TEXTS, folder, **options)
    run = lt.load(folder)
    return {"states": frame(run.states(-1))} | lt.corpus(run).tables


def watched(model, folder, **_):
    probes = [lt.Identity(), lt.Anisotropy(), lt.IntraSentence(), lt.SelfSimilarity()]
    with lt.watch(model, lt.Capture(folder), lt.Memory(), *probes, positions=[1, 2, 4]):
        model(TOKENS.to(model.device)).logits.sum().backward()
    tables = {type(probe).__name__: probe.compute() for probe in probes}
    return tables | {"states": frame(lt.load(folder).states(-1))}


def patched(model, *_, **__):
    with lt.patch(model, 1, torch.ones(model.config.hidden_size), position=[1, 3, 4]):
        return frame(model(TOKENS.to(model.device)).logits)


def compared(model, _, **options):
    other = copy.deepcopy(model)
    other.model.layers[0].mlp.down_proj.weight.data *= 2
    return lt.compare(model, other, TEXTS, **options)


def traced(model, _, **options):
    facts = [{"subject": prompt[:2], "rest": prompt[2:]} for prompt in PAIRS[0]]
    return lt.causal_trace(model, facts, answers=20, samples=2, **options)


STUDIES = {
    "drift": lambda model, _, **o: lt.drift(model, USES, permutations=9, **o),
    "corpus": lambda model, _, **o: lt.corpus(model, TEXTS, **o),
    "capture": captured,
    "sweep": lambda model, _, **o: lt.sweep(model, *PAIRS, site="head", **ANSWERS, **o),
    "trace": traced,
    "cache": lambda model, _, **o: frame(lt.cache(model, TEXTS, ["head"], **o)["head", 0]),
    "compare": compared,
    "edges": lambda model, _, **o: lt.edges(model, *PAIRS, method="eap-ig", **ANSWERS, **o),
    "circuit": lambda model, _, **o: lt.circuit(model, *PAIRS, sizes=[3], steps=2, **ANSWERS, **o),
    "causal": lambda model, _, **o: lt.causal(model, USES, folds=2, **o),
    "decide": lambda model, _, **o: lt.decide(model, MESSAGES, max_new_tokens=2, **o).label_scores,
    "check": lambda model, _, **o: lt.check(model).checks.iloc[:, :2],
    "estimate": lambda model, _, **o: lt.estimate_memory(model.config, length=8).totals,
}
#: These run the user's own forward, at the user's own precision.
LOOPS = {"watch": watched, "patch": patched}


@contextmanager
def cuda_by_default():
    torch.set_default_device("cuda")
    try:
        yield
        assert torch.empty(0).is_cuda
    finally:
        torch.set_default_device(None)


def tables_of(result):
    if isinstance(result, pd.DataFrame):
        return {"table": result}
    return result if isinstance(result, dict) else result.tables


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore::lenstap.LenstapWarning")
@pytest.mark.parametrize("name", STUDIES | LOOPS)
def test_a_default_device_and_tf32_change_no_table(name, tmp_path):
    run, options = (STUDIES | LOOPS)[name], {"tokenizer": tiny_tokenizer()}
    model = tiny_model("llama", num_hidden_layers=1, max_position_embeddings=400)
    expected = tables_of(run(model, tmp_path / "cpu", **options))
    with cuda_by_default(), tf32() if name in STUDIES else nullcontext():
        found = tables_of(run(model.cuda(), tmp_path / "cuda", **options))
    gaps = {table: difference(found[table], expected[table]) for table in expected}
    assert not {table: gap for table, gap in gaps.items() if gap > 5e-5}


def test_a_watch_refuses_to_be_captured_in_a_cuda_graph(stand_in):
    model, tokens = tiny_model().cuda(), TOKENS.cuda()
    with (
        pytest.raises(lt.LenstapError, match="CUDA graph"),
        lt.watch(model, lt.Identity()),
        stand_in.capturing(),
    ):
        model(tokens)
    assert count_hooks(model) == 0


@pytest.mark.parametrize("name", ["drift", "sweep", "corpus", "watch"])
def test_mps_is_refused_with_the_reason(name, monkeypatch, tmp_path):
    model = tiny_model()
    monkeypatch.setattr(torch.nn.Parameter, "device", torch.device("mps"))
    with pytest.raises(lt.InputError, match="MPS has no float64"):
        (STUDIES | LOOPS)[name](model, tmp_path, tokenizer=tiny_tokenizer())
