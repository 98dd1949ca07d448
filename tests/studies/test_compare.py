import copy
import os
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from click.testing import CliRunner
from scipy import stats

import lenstap as lt
from lenstap.cli.main import main
from lenstap.cli.options import ModelChoice
from lenstap.report.page import draw_page
from lenstap.report.pages.compare import findings
from tests.interventions.planted import planted_contexts, planted_model, planted_tokenizer
from tests.models import LAYERS, save_tiny, tiny_model, tiny_tokenizer

TEXTS = [
    "The suitcase felt surprisingly light in the light of day.",
    "She will lead the team to the river bank.",
    "the bank approved a loan for lead pipes, and the color looked slightly light",
] * 2 + ["The bank felt the light loan for the team"]
MEASURES = ["cosine", "cka", "effective_rank_a", "effective_rank_b"]


def tuned_copy(model, layer=1):
    tuned = copy.deepcopy(model)
    noise = torch.Generator().manual_seed(layer)
    for parameter in tuned.transformer.h[layer].parameters():
        parameter.data += 0.1 * torch.randn(parameter.shape, generator=noise)
    return tuned


def plain_states(model, tokenizer, skip):
    """[states, tokens, d] in float64, one unpadded text at a time."""
    last, states = [], []
    hook = model.transformer.ln_f.register_forward_pre_hook(lambda _, args: last.append(args[0]))
    for text in TEXTS:
        ids = tokenizer(text, return_tensors="pt").input_ids
        *inner, final = model(ids, output_hidden_states=True).hidden_states
        states.append(torch.cat([*inner, last[-1], final])[:, skip:])
    hook.remove()
    return torch.cat(states, dim=1).detach().double().numpy()


def plain_measures(a, b):
    cosine = (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
    centring = np.eye(len(a)) - 1 / len(a)
    gram_a, gram_b = (centring @ x @ x.T @ centring for x in (a, b))
    cka = (gram_a * gram_b).sum() / np.linalg.norm(gram_a) / np.linalg.norm(gram_b)
    ranks = [np.exp(stats.entropy(np.linalg.svd(centring @ x, compute_uv=False))) for x in (a, b)]
    return [cosine.mean(), cka, *ranks]


@pytest.mark.parametrize(("skip_first", "memory_mb"), [(False, None), (True, 0.05)])
def test_compare_equals_the_plain_formulas(tokenizer, skip_first, memory_mb, monkeypatch):
    base = tiny_model().double()
    base.transformer.wpe.weight.data += 1e4  # Sums about zero would lose most of their digits.
    tuned = tuned_copy(base)
    monkeypatch.setattr("lenstap.studies.sources.BATCH_TOKENS", 40)
    options = {"skip_first": skip_first, "memory_mb": memory_mb, "tokenizer": tokenizer}
    table = lt.compare(base, tuned, TEXTS, **options).similarity
    both = (plain_states(model, tokenizer, int(skip_first)) for model in (base, tuned))
    expected = [plain_measures(a, b) for a, b in zip(*both, strict=True)]
    np.testing.assert_allclose(table[MEASURES], expected, rtol=1e-8)
    assert (table.cosine[:2] > 1 - 1e-12).all() and table.cka[2] < 0.99


@pytest.mark.parametrize(("extra_tokens", "memory_mb"), [(0, None), (5, 0.5)])
def test_loss_and_kl_are_those_of_the_models_own_logits(tokenizer, extra_tokens, memory_mb):
    base = tiny_model()
    tuned = tuned_copy(base)
    tuned.resize_token_embeddings(base.config.vocab_size + extra_tokens, mean_resizing=False)
    rows = []
    for text in TEXTS:
        ids = tokenizer(text, return_tensors="pt").input_ids
        a, b = (model(ids, labels=ids) for model in (base, tuned))
        log_a, log_b = (output.logits[0, :-1].double().log_softmax(-1) for output in (a, b))
        kl = (log_a.exp() * (log_a - log_b[:, : log_a.shape[1]])).sum(-1).mean()
        rows.append([a.loss.item(), b.loss.item(), kl.item(), len(log_a)])
    rows = np.array(rows)
    options = {"tokenizer": tokenizer, "states": [0, 2], "memory_mb": memory_mb, "skip_first": True}
    found = lt.compare(base, tuned, TEXTS, **options).output.iloc[0]
    wanted = np.average(rows[:, :3], 0, weights=rows[:, 3])
    np.testing.assert_allclose([found.loss_a, found.loss_b, found.kl], wanted, rtol=1e-4)
    others = [np.delete(rows, at, 0) for at in range(len(rows))]
    left_out = [np.average(part[:, 1] - part[:, 0], weights=part[:, 3]) for part in others]
    margin = np.std(left_out) * np.sqrt(len(rows) - 1) * stats.t.ppf(0.975, len(rows) - 1)
    bounds = wanted[1] - wanted[0] + np.array([-margin, 0, margin])
    np.testing.assert_allclose([found.low, found.difference, found.high], bounds, atol=1e-5)
    assert found.n == rows[:, 3].sum()


def test_a_model_without_a_next_token_has_no_loss_and_says_so(tokenizer):
    base = tiny_model()
    result = lt.compare(base.transformer, tuned_copy(base).transformer, TEXTS, tokenizer=tokenizer)
    assert result.output is None and "does not predict the next token" in " ".join(result.caveats)


@pytest.mark.parametrize("keep", ["mean", "last"])
def test_runs_of_one_row_a_text_must_be_of_the_same_texts(keep, tokenizer, tmp_path):
    base, texts = tiny_model(), ["the light bank.", "the river bank."]
    for name, model, own in [
        ("a", base, texts),
        ("b", tuned_copy(base), texts),
        ("c", base, texts[::-1]),
    ]:
        lt.capture_corpus(model, own, tmp_path / name, tokenizer=tokenizer, keep=keep)
    a, b, c = (lt.load(tmp_path / name) for name in "abc")
    assert lt.compare(a, b).similarity.cosine[0] == pytest.approx(1)
    with pytest.raises(lt.InputError, match="differ in corpus"):
        lt.compare(a, c)


def test_runs_that_record_no_corpus_and_keep_one_token_are_doubted(tmp_path):
    model = tiny_model()
    for name, first in (("a", 1), ("b", 2)):
        with lt.watch(model, lt.Capture(tmp_path / name), positions=-1):
            model(torch.tensor([[first, 5, 6], [first, 7, 8]]))
    with pytest.warns(lt.LenstapWarning, match="could not be checked"):
        lt.compare(lt.load(tmp_path / "a"), lt.load(tmp_path / "b"))


def test_the_token_whose_embedding_was_changed_moved_most(tokenizer):
    base = tiny_model()
    tuned = copy.deepcopy(base)
    tuned.transformer.wte.weight.data[tokenizer(" bank").input_ids] *= -1
    with pytest.warns(lt.LenstapWarning, match="same weights"):
        others = {"same": base, "tuned": tuned}
        result = lt.compare(base, others, TEXTS, tokenizer=tokenizer, states=[0])
    first = result.moved[result.moved.checkpoint == "tuned"].iloc[0]
    assert (first.token, first.n) == (" bank", 5)
    assert "tokens that turned most are ' bank'" in " ".join(lt.show(result).findings)
    assert [caveat.split()[0] for caveat in result.caveats] == ["same"]


def test_stored_runs_give_the_models_table(tokenizer, tmp_path):
    base = tiny_model()
    tuned = tuned_copy(base)
    for name, model, texts in [("a", base, TEXTS), ("b", tuned, TEXTS), ("c", tuned, TEXTS[::-1])]:
        lt.capture_corpus(model, texts, tmp_path / name, tokenizer=tokenizer)
    a, b, c = (lt.load(tmp_path / name) for name in "abc")
    live = lt.compare(base, tuned, TEXTS, tokenizer=tokenizer).similarity
    np.testing.assert_allclose(lt.compare(a, b).similarity[MEASURES], live[MEASURES], rtol=1e-5)
    with pytest.raises(lt.InputError, match="hold different tokens, first in row"):
        lt.compare(a, c)
    with pytest.warns(lt.LenstapWarning, match="same states"):
        lt.compare(a, a)
    with pytest.raises(lt.InputError, match="models with models"):
        lt.compare(a, tuned)
    arguments = ["compare", str(a.path), str(b.path), "--out", str(tmp_path / "out")]
    assert "The states of b have turned most" in CliRunner().invoke(main, arguments).output


def test_a_checkpoint_that_splits_the_texts_otherwise_is_refused(model_folder, tmp_path):
    other = save_tiny(tmp_path / "other", seed=1)
    planted_tokenizer().save_pretrained(other)
    with pytest.raises(lt.InputError, match="into other tokens"):
        lt.compare(model_folder, other, TEXTS, bos=False)


def test_a_copy_is_warned_of_and_another_shape_refused(tokenizer):
    base = tiny_model()
    with pytest.warns(lt.LenstapWarning, match="same weights"):
        lt.compare(base, copy.deepcopy(base), TEXTS, tokenizer=tokenizer)
    with pytest.raises(lt.InputError, match=f"has {LAYERS} blocks"):
        lt.compare(base, tiny_model(num_hidden_layers=1), TEXTS, tokenizer=tokenizer)


def test_two_later_checkpoints_that_are_one_model_are_warned_of(tokenizer, tmp_path):
    base = tiny_model()
    others = {500: tuned_copy(base), 1000: partial(tuned_copy, base), 2000: tuned_copy(base, 0)}
    with pytest.warns(lt.LenstapWarning, match="1000 has the same weights as 500") as warned:
        lt.compare(base, others, TEXTS, tokenizer=tokenizer)
    assert len(warned) == 1

    for name, model, states in [("a", base, None), ("b", others[500], [1, 2]), ("c", base, [0])]:
        lt.capture_corpus(model, TEXTS, tmp_path / name, tokenizer=tokenizer, states=states)
    a, b, c = (lt.load(tmp_path / name) for name in "abc")
    with pytest.warns(lt.LenstapWarning, match="again has the same states as b"):
        result = lt.compare(a, {"b": b, "again": b})
    assert list(result.similarity.state) == [1, 2, 1, 2]
    with pytest.raises(lt.InputError, match="shares no state"):
        lt.compare(b, c)


def test_a_small_turn_does_not_read_as_none_and_its_row_is_never_cut(tokenizer):
    base = tiny_model().double()
    tuned = copy.deepcopy(base)
    tuned.transformer.ln_f.bias.data[0] += 0.02
    result = lt.compare(base, [tuned_copy(base), tuned], TEXTS, tokenizer=tokenizer)
    page = draw_page(result.kind, result.tables, result.manifest, ())
    assert "mean cosine of 0.9999" in page.findings[0]
    assert page.tables[0].named[0] == len(result.similarity) - 1


def test_only_the_checkpoint_that_reads_the_sense_differs_in_use():
    test = {"contrast": {"a": "saysa", "b": "saysb"}, "suffix": " then"}
    base, contexts = planted_model(read=False), planted_contexts()
    others = {"reads": planted_model(read=True), "same": base}
    with pytest.warns(lt.LenstapWarning, match="same weights"):
        result = lt.compare(
            base, others, contexts=contexts, test=test, states=[1], tokenizer=planted_tokenizer()
        )
    reads, same = result.use.itertuples()
    assert reads.verdict_b == "drives the logits" != reads.verdict_a
    assert 0 < reads.low < reads.effect_b - reads.effect_a < reads.high
    assert same.low == same.high == 0
    assert "Neither model is shown to use" in " ".join(lt.show(result).findings)
    assert result.manifest["test"]["suffix"] == " then"

    def said(use):
        manifest = result.manifest | {"checkpoints": ["reads"]}
        return " ".join(draw_page("compare", result.tables | {"use": use}, manifest, ()).findings)

    assert "senses of 'light' has a larger effect than in the base" in said(result.use)
    assert "cannot be said" in said(result.use.assign(by_construction=True))


def test_an_effect_that_is_lost_with_its_gap_is_reported():
    test = {"contrast": {"a": "saysa", "b": "saysb"}, "suffix": " then", "detail": False}
    wiped = tiny_model("llama", num_hidden_layers=2, num_key_value_heads=4)
    options = {"contexts": planted_contexts(), "test": test, "tokenizer": planted_tokenizer()}
    result = lt.compare(planted_model(read=True), wiped, states=[1], **options)
    assert result.use.verdict_a.item() == "drives the logits" != result.use.verdict_b.item()
    said = " ".join(findings(result.tables, result.manifest))
    assert "a smaller effect than in the base" in said


def test_logits_that_only_grew_are_no_change_in_use():
    test = {"contrast": {"a": "saysa", "b": "saysb"}, "suffix": " then", "detail": False}
    base, louder = planted_model(read=True), planted_model(read=True)
    louder.lm_head.weight.data *= 1.02
    options = {"test": test, "states": [1], "tokenizer": planted_tokenizer()}
    result = lt.compare(base, louder, contexts=planted_contexts(), **options)
    assert result.use.low.item() > 0 and abs(result.use.recovery_difference.item()) < 1e-4
    assert "no clearly different share of the gap" in " ".join(lt.show(result).findings)


def test_contexts_without_a_readout_of_their_own_are_refused():
    models = planted_model(read=False), planted_model(read=True)
    with pytest.raises(lt.InputError, match="no readout that the checkpoints could share"):
        lt.compare(*models, contexts=planted_contexts(), states=[1], tokenizer=planted_tokenizer())


def test_the_command_takes_several_folders(model_folder, tokenizer, tmp_path):
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS))
    folders = [
        model_folder,
        save_tiny(tmp_path / "one", seed=1),
        save_tiny(tmp_path / "two", seed=2),
    ]
    flags = [flag for folder in folders for flag in ("--model", folder)]
    out = ["--out", str(tmp_path / "out")]
    done = CliRunner().invoke(main, ["compare", str(tmp_path / "texts.txt"), *flags, *out])
    assert done.exit_code == 0, done.output
    expected = lt.compare(folders[0], folders[1:], TEXTS).similarity
    saved = np.genfromtxt(tmp_path / "out" / "similarity.csv", delimiter=",", names=True)
    np.testing.assert_allclose(saved["cka"], expected.cka)


def test_the_command_takes_revisions_of_one_hub_model(tokenizer, tmp_path, monkeypatch):
    steps = {None: tiny_model(), "step1": tiny_model(seed=1), "step2": tiny_model(seed=2)}
    monkeypatch.setattr(ModelChoice, "load_weights", lambda choice: steps[choice.revision])
    monkeypatch.setattr(ModelChoice, "load", lambda choice: (choice.load_weights(), tokenizer))
    monkeypatch.setattr("lenstap.instrument.model.loading.load_config", lambda *_, **__: None)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS))
    flags = ["--model", "org/m@step1", "--model", "org/m@step2", "--model", "org/m"]
    done = CliRunner().invoke(main, ["compare", "texts.txt", *flags])
    assert done.exit_code == 0, done.output
    others = {"org/m@step2": steps["step2"], "org/m": steps[None]}
    expected = lt.compare(steps["step1"], others, TEXTS, tokenizer=tokenizer).similarity
    saved = pd.read_csv("out/compare/similarity.csv")
    pd.testing.assert_frame_equal(saved[["checkpoint", "cka"]], expected[["checkpoint", "cka"]])


@pytest.mark.cuda
def test_cuda_gives_the_cpus_table(tokenizer):
    base = tiny_model()
    tuned = tuned_copy(base)
    cpu = lt.compare(base, tuned, TEXTS, tokenizer=tokenizer).similarity
    cuda = lt.compare(base.cuda(), tuned, TEXTS, tokenizer=tokenizer).similarity
    np.testing.assert_allclose(cuda[MEASURES], cpu[MEASURES], rtol=1e-4)


@pytest.mark.filterwarnings("ignore")
def test_two_untrained_checkpoints_seldom_differ_in_use():
    """LENSTAP_NULL_RUNS=100 gives the manual's figure. Otherwise three whose effects differ."""
    seeds = range(int(os.environ.get("LENSTAP_NULL_RUNS", 0))) or (17, 18, 19)
    runs, claimed, unequal = len(seeds), 0, 0
    test = {"contrast": {"a": "saysa", "b": "saysb"}, "suffix": " then", "detail": False}
    options = {"test": test, "states": [1, 2], "tokenizer": planted_tokenizer()}
    for run in seeds:
        models = (tiny_model(seed=2 * run + side) for side in range(2))
        result = lt.compare(*models, contexts=planted_contexts(seed=run), **options)
        claimed += "effect than in the base" in " ".join(findings(result.tables, result.manifest))
        unequal += ((result.use.low > 0) | (result.use.high < 0)).any()
    print(f"Of {runs} runs, {unequal} have an interval without 0, and {claimed} claim a change.")
    assert claimed <= 0.08 * runs < unequal


@pytest.mark.parametrize("kind", ["chats", "ids", "pairs"])
def test_contexts_are_compared_in_the_form_that_the_model_gets(kind):
    tokenizer = tiny_tokenizer(chat_template="{% for m in messages %}<{{ m.content }}>{% endfor %}")
    texts = [f"{word} {label}" for word in ("The", "She", "the") for label in ("bank", "lead")]
    given = {
        "chats": [[{"role": "user", "content": text}] for text in texts],
        "ids": tokenizer(texts).input_ids,
        "pairs": [("The light", text) for text in texts],
    }[kind]
    rows = [{"text": text, "label": "ab"[n % 2]} for n, text in enumerate(given)]
    test = {"contrast": {"a": 5, "b": 6}, "detail": False, "folds": 2}
    run = partial(lt.compare, tiny_model(), tiny_model(seed=1), tokenizer=tokenizer, states=[1])
    if kind == "pairs":
        with pytest.raises(lt.InputError, match="give texts too"):
            run(contexts=rows, test=test)
        assert len(run(texts, contexts=rows, test=test).use) == 1
        return
    found, expected = run(contexts=rows, test=test), run(given)
    pd.testing.assert_frame_equal(found.similarity, expected.similarity)
    pd.testing.assert_frame_equal(found.output, expected.output)
