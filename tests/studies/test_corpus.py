from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from click.testing import CliRunner

import lenstap as lt
from lenstap.cli.main import main
from lenstap.instrument.text.loading import tokenizer_for
from lenstap.studies.corpus import tally
from lenstap.studies.corpus.probes import TABLE_BYTES, Passes
from tests.models import LAYERS, save_tiny, shared_data, tiny_model

WORDS = ("the", "light", "bank", "lead", "river", "zebra", "of", "day", ".")
TEXTS = [" ".join(np.random.default_rng(n).choice(WORDS, 4 + n % 9)) for n in range(24)]


def run(*arguments):
    return CliRunner().invoke(main, ["corpus", *map(str, arguments)])


@pytest.fixture
def text_file(tmp_path):
    path = tmp_path / "texts.txt"
    path.write_text("\n".join(TEXTS))
    return path


def test_tables_equal_transformers_text_by_text_however_it_is_batched(tokenizer):
    model = tiny_model("llama")
    result = lt.corpus(model, TEXTS, tokenizer=tokenizer)
    with torch.no_grad():
        ids = [torch.tensor([tokenizer(text)["input_ids"]]) for text in TEXTS]
        final = torch.cat([model.model(row).last_hidden_state[0, 1:] for row in ids]).double()
    cosines = torch.cosine_similarity(final[:, None], final, dim=-1)
    wanted = cosines[~torch.eye(len(final), dtype=torch.bool)].mean()
    last = result.anisotropy.iloc[-1]
    assert (last.state, last.depth) == (LAYERS + 1, 1)
    assert last.without_first == pytest.approx(wanted.item(), abs=1e-6)
    assert set(result.half_life.groupby("by").n.sum()) == {sum(row.numel() for row in ids)}
    assert {"whole word", "first piece", "later piece"} < set(result.half_life.group)

    again = lt.corpus(model, TEXTS, tokenizer=tokenizer, batch_tokens=40)
    for name in ("anisotropy", "norms", "identity", "context", "half_life"):
        pd.testing.assert_frame_equal(again.tables[name], result.tables[name], atol=1e-5)


def test_models_stand_side_by_side(text_file, model_folder, tmp_path):
    rotary, out = save_tiny(tmp_path / "neox", "gpt_neox", num_hidden_layers=2), tmp_path / "out"
    outcome = run(text_file, "--model", model_folder, "--model", rotary, "--out", out)
    assert outcome.exit_code == 0, outcome.output
    depths = pd.read_csv(out / "anisotropy.csv").groupby("model").depth.agg(["size", "max"])
    assert depths.loc[[model_folder, rotary]].to_numpy().tolist() == [[LAYERS + 2, 1], [4, 1]]
    assert len(list(out.glob("*.png"))) == 6
    assert "so every figure is rough" in outcome.output


@pytest.mark.parametrize("embeddings", [True, False])
def test_a_stored_run_needs_no_model(embeddings, model_folder, tokenizer, tmp_path):
    model, out = lt.load_model(model_folder), tmp_path / "out"
    with lt.watch(model, lt.Capture(tmp_path / "run", embeddings=embeddings)), torch.no_grad():
        for text in TEXTS:
            model(torch.tensor([tokenizer(text)["input_ids"]]))
    outcome = run(tmp_path / "run", "--out", out)
    assert outcome.exit_code == 0, outcome.output
    assert ("identity is left out" in outcome.output) != embeddings
    live = lt.corpus(model, TEXTS)
    for name in ("anisotropy", "context") if embeddings else ("anisotropy",):
        pd.testing.assert_frame_equal(
            pd.read_csv(out / f"{name}.csv"), live.tables[name], atol=1e-5
        )
    assert "takes no --model" in run(tmp_path / "run", "--model", "x", "--out", out).output
    assert "has its own tokens" in run(tmp_path / "run", "--length", 9, "--out", out / "b").output


def test_one_short_text_still_gets_a_report(tokenizer, tmp_path):
    lt.save(lt.corpus(tiny_model(), ["The color looked light"], tokenizer=tokenizer), tmp_path)
    assert "Fewer than 30 sampled words" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", [], "texts.txt"),
        ("a\nb", [], "at least two tokens"),
        ("a b", ["--length", 999], "at most 128"),
    ],
)
def test_bad_input_writes_nothing(text, options, message, text_file, model_folder, tmp_path):
    text_file.write_text(text)
    outcome = run(text_file, "--model", model_folder, "--out", tmp_path / "out", *options)
    assert (outcome.exit_code, message in outcome.output) == (2, True)
    assert not (tmp_path / "out").exists()


@pytest.mark.pretrained
def test_gpt2_has_its_known_anisotropy_and_rogue_dimensions():
    path = shared_data("wikitext-2/valid.txt")
    model = lt.load_model("openai-community/gpt2")
    tokens = tokenizer_for(model)(path.read_text()[:30_000], verbose=False)["input_ids"][:4096]
    anisotropy, rogue = lt.Anisotropy(), lt.WithoutSinks(lt.RogueDimensions(top=3))
    with lt.watch(model, anisotropy, rogue), torch.no_grad():
        for rows in torch.tensor(tokens).view(4, 8, 128):
            model.base_model(rows, use_cache=False)
    known = [489, 631, 619, 590, 548, 523, 500, 485, 483, 498, 536, 667, 848, 901]
    np.testing.assert_allclose(
        anisotropy.compute().without_first, np.divide(known, 1000), atol=0.005
    )
    assert rogue.compute().dimension[-3:].tolist() == [496, 430, 36]


def test_depth_and_unlike_settings_are_as_in_a_comparison_of_drift(tokenizer):
    model, options = tiny_model(), {"tokenizer": tokenizer}
    corpora = [lt.corpus(model, TEXTS, threshold=t, **options) for t in (0.1, 0.5)]
    drifts = [lt.drift(model, "builtin:light", threshold=t, **options) for t in (0.1, 0.5)]
    joined, compared = lt.CorpusResult.join(corpora), lt.compare_models(drifts)
    assert list(joined.norms.depth) == list(compared.by_depth.depth)
    for result in (joined, compared):
        assert any("differ in" in caveat and "threshold" in caveat for caveat in result.caveats)


def test_a_state_that_is_never_finite_stops_the_run(tokenizer):
    model = tiny_model()
    model.transformer.h[1].mlp.c_proj.bias.data[0] = torch.nan
    with (
        pytest.warns(lt.LenstapWarning, match="NaN or infinity, first at state 2"),
        pytest.raises(lt.InputError, match=r"finite .* state 2 has 0"),
    ):
        lt.corpus(model, TEXTS, tokenizer=tokenizer)


def test_tokens_that_overflow_are_left_out_and_named(tokenizer):
    def overflow(module, inputs, output):
        output[:, 2] = torch.inf

    model = tiny_model()
    model.transformer.h[-1].mlp.register_forward_hook(overflow)
    with pytest.warns(lt.LenstapWarning, match=f"state {LAYERS} and at most {len(TEXTS)} at"):
        result = lt.corpus(model, TEXTS, tokenizer=tokenizer)
    assert f"State {LAYERS} of" in " ".join(result.caveats)
    assert result.norms.n.iloc[0] - result.norms.n.iloc[-1] == len(TEXTS)
    assert np.isfinite(result.norms.norm).all()


def test_token_ids_need_no_tokenizer_in_either_study():
    base, other, rows = tiny_model(), tiny_model(seed=1), [[5, 6, 7, 8], [9, 10, 11]]
    with torch.no_grad():
        finals = [base.transformer(torch.tensor([row])).last_hidden_state[0] for row in rows]
        losses = [other(ids := torch.tensor([row]), labels=ids).loss.item() for row in rows]
    norms = lt.corpus(base, rows).norms
    assert norms.norm.iloc[-1] == pytest.approx(torch.cat(finals).norm(dim=1).mean().item())
    loss = lt.compare(base, other, rows).output.loss_b.item()
    assert loss == pytest.approx(np.average(losses, weights=[3, 2]))


def test_python_can_name_the_column(tokenizer, tmp_path):
    pd.DataFrame({"body": TEXTS}).to_csv(tmp_path / "c.csv")
    read = lt.corpus(tiny_model(), lt.read_corpus(tmp_path / "c.csv", "body"), tokenizer=tokenizer)
    assert read.norms.n.max() == sum(len(tokenizer.encode(text)) for text in TEXTS)


def test_tokens_that_are_not_finite_at_any_state_are_named(tokenizer):
    def spoil(module, inputs, output):
        output[0] = torch.nan

    model = tiny_model()
    model.transformer.wte.register_forward_hook(spoil)
    with pytest.warns(lt.LenstapWarning, match="first at state 0"):
        result = lt.corpus(model, TEXTS, tokenizer=tokenizer)
    assert "State 0 of" in " ".join(result.caveats)


def assert_same(result, wanted, **tolerance):
    assert (list(result.tables), result.caveats) == (list(wanted.tables), wanted.caveats)
    for name, table in wanted.tables.items():
        pd.testing.assert_frame_equal(result.tables[name], table, obj=name, **tolerance)


@contextmanager
def counting_blocks(model, fail_at=None):
    """The list gets the number of each block that runs."""
    ran = []

    def note(number):
        ran.append(number)
        if len(ran) == fail_at:
            raise KeyboardInterrupt

    with ExitStack() as stack:
        for number, block in enumerate(model.transformer.h):
            stack.enter_context(block.register_forward_hook(lambda *_, n=number: note(n)))
        yield ran


def test_a_small_budget_reads_the_corpus_more_often_and_changes_no_result(tokenizer):
    model, options = tiny_model(), {"tokenizer": tokenizer, "length": 32, "batch_tokens": 256}
    with counting_blocks(model) as once:
        wanted = lt.corpus(model, TEXTS, **options)
    with counting_blocks(model) as thrice:
        assert_same(lt.corpus(model, TEXTS, memory_mb=6.5, **options), wanted, check_exact=True)
    # Beside the survey, states 0 and 1 stop before the last block, and the other two passes do not.
    batches = once.count(0) // 2
    assert (thrice.count(0), thrice.count(2)) == (4 * batches, 3 * batches)
    with pytest.raises(lt.InputError, match="one state of width 32 needs 4 MB"):
        lt.corpus(model, TEXTS, memory_mb=1, **options)


@pytest.mark.cuda
def test_a_gpu_stays_within_the_budget_and_gives_the_cpus_tables(tokenizer):
    """A 7B model's 2,000 MB and width of 4,096, both scaled down by 128."""
    model = tiny_model(num_hidden_layers=5, n_inner=8, n_head=1)
    options = {"tokenizer": tokenizer, "length": 16, "concatenate": True, "max_tokens": 2048}
    texts, budget = TEXTS * 10, 2000 / 128
    wanted = lt.corpus(model, texts, **options)
    model.cuda()(torch.ones(1, 4, dtype=torch.long).cuda())  # cuBLAS takes its workspace.
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = lt.corpus(model, texts, memory_mb=budget, **options)
    assert 0.5 < (torch.cuda.max_memory_allocated() - before) / (2**20 * budget) <= 1
    assert_same(result, wanted, atol=1e-4)


def test_the_default_plan_for_a_7b_model_fits_2_gb_and_names_the_budget_for_one_pass():
    plan = partial(Passes, range(34), 4096, 2048, range(32_000))
    with pytest.warns(lt.LenstapWarning, match="read 6 times") as heard:
        passes = plan(None)
    assert [state for group in passes.groups for state in group] == list(range(34))
    tables = TABLE_BYTES * 4096 * max(map(len, passes.groups))
    assert passes.working_bytes >= lt.Probe.bytes_per_number * 2048 * 4096
    assert tables + passes.working_bytes <= 2000 * 2**20
    once = int(str(heard[0].message).split("memory_mb=")[1].split()[0])
    assert (len(plan(once).groups), len(plan(once - 1).groups)) == (1, 2)


def test_an_interrupted_study_resumes_and_only_for_the_same_model(tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(tally, "SAVE_EVERY", 0)
    monkeypatch.setattr(tally, "_WORK_PER_SAVE", 0)
    model, options = tiny_model(), {"tokenizer": tokenizer, "batch_tokens": 160}
    study = partial(lt.corpus, model, TEXTS, checkpoint=tmp_path, **options)
    with counting_blocks(model) as whole:
        wanted = lt.corpus(model, TEXTS, **options)
    # In the middle of the last forward, when some of its states have been counted.
    with counting_blocks(model, fail_at=len(whole) - 1), pytest.raises(KeyboardInterrupt):
        study()
    monkeypatch.undo()
    with counting_blocks(model) as rest:
        assert_same(study(), wanted, check_exact=True)
    assert len(rest) == LAYERS < len(whole) / 2

    (file,) = tmp_path.glob("*/states-*.npz")
    file.write_bytes(file.read_bytes()[:-99])
    with pytest.warns(lt.LenstapWarning, match="is read again"):
        assert_same(study(), wanted, check_exact=True)
    model.transformer.h[0].mlp.c_proj.weight.data[5] = 0
    assert study().norms.norm[1] != wanted.norms.norm[1]
