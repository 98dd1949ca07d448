"""Sites, ablations, spans, answers and traces, against plain torch hooks on unbatched forwards."""

import warnings
from contextlib import ExitStack, contextmanager

import numpy as np
import pandas as pd
import pytest
import torch
from transformer_lens.utilities.statistics import derive_generator

import lenstap as lt
from lenstap.instrument.model.sites import block_site
from lenstap.interventions.sweeps.tracing import causal_trace
from tests.interventions.test_sweep import ANSWERS, CLEAN, CORRUPT
from tests.models import HEADS, WIDTH, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::lenstap.LenstapWarning")
D_HEAD = WIDTH // HEADS
FAMILIES = ("gpt2", "gpt_neox", "llama", "gemma2")
SPANS = [
    {"start": [5], "subject": [6, 7, 8], "relation": [9, 10]},
    {"start": [], "subject": [11], "relation": [12, 13, 14]},
]
OTHER_SPANS = [
    {"start": [5], "subject": [60, 80], "relation": [9, 10]},
    {"start": [], "subject": [110, 111], "relation": [12, 13, 14]},
]


def joined(spans):
    return [token for part in spans.values() for token in part]


def end_of(spans, name):
    names = list(spans)
    return sum(len(spans[key]) for key in names[: names.index(name) + 1]) - 1


def locate(model, site, layer):
    """The module, whether its input is meant, and a view of that tensor as [token, part, width]."""
    family = model.config.model_type
    block = getattr(model.base_model, "h" if family == "gpt2" else "layers")[layer]
    by_head = lambda tensor: tensor[0].unflatten(-1, (-1, D_HEAD))  # noqa: E731
    whole = lambda tensor: tensor[0, :, None]  # noqa: E731
    if site in "qkv":
        at = "qkv".index(site)
        if family == "gpt2":
            return block.attn.c_attn, False, lambda t: by_head(t.split(WIDTH, -1)[at])
        if family == "gpt_neox":
            view = lambda t: t[0].unflatten(-1, (HEADS, 3, D_HEAD))[:, :, at]  # noqa: E731
            return block.attention.query_key_value, False, view
        return getattr(block.self_attn, f"{site}_proj"), False, by_head
    if site in ("resid_pre", "resid_post"):
        return block, site == "resid_pre", whole
    names = {
        "gpt2": ("attn.c_proj", "mlp.c_proj", "ln_2"),
        "gpt_neox": ("attention.dense", "mlp.dense_4h_to_h", "post_attention_layernorm"),
        "llama": ("self_attn.o_proj", "mlp.down_proj", "post_attention_layernorm"),
        "gemma2": ("self_attn.o_proj", "mlp.down_proj", "pre_feedforward_layernorm"),
    }[family]
    if site == "mlp_out":
        return getattr(block, "post_feedforward_layernorm", block.mlp), False, whole
    module = block.get_submodule(names[("head", "neurons", "resid_mid").index(site)])
    return module, True, by_head if site == "head" else whole


@contextmanager
def visiting(model, site, layer, visit):
    """`visit` gets the activation as [token, part, width], and may write to it."""
    if site == "pattern":
        # Eager attention passes each block's pattern through dropout, just before it is used.
        dropout, seen = torch.nn.functional.dropout, []

        def spy(tensor, *args, **kwargs):
            if tensor.ndim == 4:
                seen.append(True)
                if len(seen) == layer + 1:
                    visit(tensor[0].transpose(0, 1))
            return dropout(tensor, *args, **kwargs)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.nn.functional, "dropout", spy)
            yield
        return
    module, is_input, view = locate(model, site, layer)

    def hook(_, args, output=None):
        visit(view(args[0] if is_input else output))

    add = module.register_forward_pre_hook if is_input else module.register_forward_hook
    with add(hook):
        yield


@torch.no_grad()
def logits_of(model, prompt):
    return model(torch.tensor([prompt])).logits[0]


def read(model, site, layer, prompt):
    kept = []
    with visiting(model, site, layer, lambda tensor: kept.append(tensor.clone())):
        logits_of(model, prompt)
    return kept[0]


def patched_logits(model, site, layer, prompt, where, value):
    with visiting(model, site, layer, lambda tensor: tensor.__setitem__(where, value)):
        return logits_of(model, prompt)


def difference(logits, pair):
    return float(logits[-1, ANSWERS[pair][0]] - logits[-1, ANSWERS[pair][1]])


def rows_of(model, clean=CLEAN, corrupt=CORRUPT, *, engine="replay", most=14, **options):
    options = {"answers": ANSWERS[: len(clean)]} | options
    result = lt.sweep(model, clean, corrupt, details=True, **options)
    assert result.manifest["engine"] == engine
    rows = result.patching_pairs
    assert rows.effect.abs().max() > 1e-3
    moved = rows.sample(frac=1, random_state=0).sort_values("effect", key=lambda e: e == 0)
    return pd.concat([moved.head(most - 3), moved.tail(3)])


def eager(family, **settings):
    model = tiny_model(family, **settings)
    model.set_attn_implementation("eager")
    return model


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("site", ["q", "k", "v", "pattern", "resid_mid", "neurons"])
def test_each_site_equals_plain_hooks(family, site):
    settings = (
        {"use_parallel_residual": False} if (family, site) == ("gpt_neox", "resid_mid") else {}
    )
    model, plain = tiny_model(family, **settings), eager(family, **settings)
    if family == "gemma2":  # Only its eager attention caps the scores.
        model = eager(family)
    for row in rows_of(model, site=site, by_position=True).itertuples():
        where = row.position, getattr(row, "head", 0)
        value = read(plain, site, row.layer, CLEAN[row.pair])[where]
        logits = patched_logits(plain, site, row.layer, CORRUPT[row.pair], where, value)
        assert row.patched == pytest.approx(difference(logits, row.pair), abs=1e-4)


@pytest.mark.parametrize("site", ["k", "pattern"])
def test_the_ordinary_way_and_a_small_budget_give_the_same_table(site):
    model = tiny_model("llama")
    expected, *others = (
        lt.sweep(model, CLEAN, CORRUPT, answers=ANSWERS, site=site, **how)
        for how in ({}, {"fast": False}, {"memory_mb": 0.05})
    )
    assert set(expected["head"]) == set(range(2 if site == "k" else HEADS))
    assert expected.query("layer == 2").effect.abs().max() > 1e-3
    for table in others:
        np.testing.assert_allclose(table.patched, expected.patched, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "site", "staggered"),
    [("llama", "resid_post", True), ("opt", "neurons", True), ("gpt2", "v", False)],
)
def test_layers_share_a_batch_where_the_model_allows_it(
    family, site, staggered, tmp_path, monkeypatch
):
    if not staggered:  # As if rows that wait for their block could not be handed on.
        whole = lambda count, forward, *args, **kwargs: forward(*args, **kwargs)  # noqa: E731
        monkeypatch.setattr("lenstap.interventions.engine.replay.first_rows", whole)
    model, options = tiny_model(family, num_hidden_layers=4), {"answers": ANSWERS, "site": site}
    table = lt.sweep(model, CLEAN, CORRUPT, checkpoint=tmp_path, **options)
    assert table.attrs["engine"] == "replay"
    assert len(list(tmp_path.rglob("*.npz"))) == (2 if staggered else 4)
    expected = lt.sweep(model, CLEAN, CORRUPT, fast=False, **options)
    np.testing.assert_allclose(table.patched, expected.patched, atol=1e-4)


def test_the_self_check_covers_the_site_in_use(monkeypatch):
    from lenstap.interventions.engine.replay import ReplayRunner

    right = ReplayRunner._as_head_patch

    def halved(*arguments):
        site, edits = right(*arguments)
        edits.values.mul_(0.5)
        return site, edits

    monkeypatch.setattr(ReplayRunner, "_as_head_patch", halved)
    for site, engine in (("head", "replay"), ("pattern", "hooked")):
        table = lt.sweep(tiny_model(), CLEAN, CORRUPT, answers=ANSWERS, site=site, layers=[0])
        assert table.attrs["engine"] == engine


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("ablate", "corrupt"), [("zero", None), ("mean", None), ("mean", CORRUPT)])
def test_ablations_equal_plain_hooks(family, ablate, corrupt):
    model = tiny_model(family)
    rows = rows_of(model, corrupt=corrupt, site="head", ablate=ablate, most=7, memory_mb=0.1)
    for row in rows.itertuples():
        prompt = CLEAN[row.pair]
        seen = [read(model, "head", row.layer, one)[:, row.head] for one in corrupt or CLEAN]
        means = [torch.stack([s[at] for s in seen if at < len(s)]).mean(0) for at in range(7)]
        value = torch.stack(means[: len(prompt)]) * (ablate == "mean")
        logits = patched_logits(model, "head", row.layer, prompt, (slice(None), row.head), value)
        assert row.patched == pytest.approx(difference(logits, row.pair), abs=1e-4)
        assert row.effect == pytest.approx(row.patched - row.clean)
        assert np.isnan(row.recovery) == (corrupt is None)


def test_a_mean_over_one_prompt_is_named():
    with pytest.warns(lt.LenstapWarning, match="occur in one prompt only"):
        lt.sweep(tiny_model(), CLEAN[0], answers=ANSWERS[0], ablate="mean")


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("span_tokens", ["last", "all"])
def test_spans_equal_plain_hooks(family, span_tokens):
    model = tiny_model(family)
    rows = rows_of(model, SPANS, OTHER_SPANS, site="resid_post", span_tokens=span_tokens, most=9)
    for row in rows.itertuples():
        clean, corrupt = SPANS[row.pair], OTHER_SPANS[row.pair]
        count = min(len(clean[row.span]), len(corrupt[row.span])) if span_tokens == "all" else 1
        source, target = (end_of(one, row.span) - torch.arange(count) for one in (clean, corrupt))
        value = read(model, "resid_post", row.layer, joined(clean))[source]
        logits = patched_logits(model, "resid_post", row.layer, joined(corrupt), target, value)
        assert row.patched == pytest.approx(difference(logits, row.pair), abs=1e-4)


def test_spans_keep_a_subjects_whole_effect_where_positions_blur_it(tokenizer):
    clean = [
        {"start": "", "subject": "The", "rest": " color felt"},
        {"start": "She will", "subject": " lead", "rest": " the team"},
    ] * 5
    corrupt = [
        {**spans, "subject": word} for spans, word in zip(clean, ["She", " bank"] * 5, strict=True)
    ]
    options = {"metric": "kl", "tokenizer": tokenizer, "layers": [0]}
    with warnings.catch_warnings():
        warnings.simplefilter("error", lt.LenstapWarning)
        warnings.filterwarnings("ignore", "8 of 10 pairs repeat")
        table = lt.sweep(tiny_model(), clean, corrupt, **options).set_index("span")
    assert table.n.to_dict() == {"start": 5, "subject": 10, "rest": 10}
    assert table.recovery.to_list() == pytest.approx([0, 1, 0], abs=1e-4)
    with pytest.warns(lt.LenstapWarning, match=r"Position\(s\) 0, 2 mix roles"):
        table = lt.sweep(tiny_model(), clean, corrupt, positions=slice(None), **options)
    assert table.recovery.max() < 0.99


@pytest.mark.parametrize("family", FAMILIES)
def test_a_patch_within_a_subspace_equals_plain_hooks(family):
    model, generator = tiny_model(family), torch.Generator().manual_seed(0)
    cells = [(layer, span) for layer in range(3) for span in SPANS[0]]
    bases = {
        cell: torch.randn(1 + n % 3, WIDTH, generator=generator) for n, cell in enumerate(cells)
    }
    rows = rows_of(model, SPANS, OTHER_SPANS, site="resid_post", subspace=bases, most=7)
    for row in rows.itertuples():
        sides, basis = (SPANS[row.pair], OTHER_SPANS[row.pair]), bases[row.layer, row.span]
        new, old = (
            read(model, "resid_post", row.layer, joined(s))[end_of(s, row.span)] for s in sides
        )
        value, at = old + (new - old) @ basis.pinverse() @ basis, end_of(sides[1], row.span)
        logits = patched_logits(model, "resid_post", row.layer, joined(sides[1]), at, value)
        assert row.patched == pytest.approx(difference(logits, row.pair), abs=1e-4)


def log_p(logits, answer):
    steps = logits[len(logits) - len(answer) :].log_softmax(-1)
    return float(steps[range(len(answer)), answer].sum())


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("metric", ["logit_diff", "prob_diff"])
def test_answers_of_several_tokens_and_sets_equal_plain_hooks(family, metric):
    answers = [
        ([[30, 31, 32]], [[33, 34]]),
        ([[30], [31], [31, 40]], [[32], [33]]),
        ([[34]], [[35, 36]]),
    ]
    model = tiny_model(family)
    site, where = ("head", "all") if metric == "prob_diff" else ("resid_post", "one")
    result = lt.sweep(
        model, CLEAN, CORRUPT, answers=answers, site=site, metric=metric, details=True
    )
    assert result.manifest["engine"] == "replay"
    for row in result.patching_pairs.iloc[2::7].itertuples():
        at = row.position if where == "one" else (slice(None), row.head)

        def score(answer, row=row, at=at):
            value = read(model, site, row.layer, CLEAN[row.pair] + answer[:-1])[at]
            prompt = CORRUPT[row.pair] + answer[:-1]
            return log_p(patched_logits(model, site, row.layer, prompt, at, value), answer)

        right, wrong = (np.array([score(one) for one in side]) for side in answers[row.pair])
        expected = right.mean() - wrong.mean()
        if metric == "prob_diff":
            expected = np.exp(right).sum() - np.exp(wrong).sum()
        assert row.patched == pytest.approx(expected, rel=1e-3, abs=1e-8)


def test_single_token_answers_never_touch_the_vocabulary(monkeypatch):
    from lenstap.interventions.engine.edits import Outputs

    monkeypatch.delattr(Outputs, "logits")
    table = lt.sweep(tiny_model(), CLEAN[0], CORRUPT[0], answers=[([30, 31], [32, 33, 34])])
    logits = logits_of(tiny_model(), CLEAN[0])[-1]
    assert table.clean[0] == pytest.approx(float(logits[30:32].mean() - logits[32:35].mean()), 1e-4)


def test_positions_heads_and_neurons_can_be_chosen():
    model = tiny_model()
    run = lambda **options: lt.sweep(model, CLEAN, CORRUPT, answers=ANSWERS, **options)  # noqa: E731
    some = run(site="attn.hook_v", heads=[1, -1], positions=[2, slice(-2, None)], by_position=True)
    assert (list(some["head"].unique()), list(some.position.unique())) == ([1, 3], [2, -2, -1])
    every = pd.concat([run(site="v", by_position=True, align=align) for align in ("start", "end")])
    both = some.merge(every, on=["layer", "position", "head"], validate="1:1")
    assert len(both) == len(some)
    np.testing.assert_allclose(both.patched_x, both.patched_y, atol=1e-5)

    for row in rows_of(model, site="neurons", neurons=[3, 50], positions=slice(1, 4)).itertuples():
        where = slice(1, 4), 0, row.neuron
        value = read(model, "neurons", row.layer, CLEAN[row.pair])[where]
        logits = patched_logits(model, "neurons", row.layer, CORRUPT[row.pair], where, value)
        assert row.patched == pytest.approx(difference(logits, row.pair), abs=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "options",
    [
        {"site": "resid_post", "positions": slice(None)},
        {"site": "mlp_out", "window": 3, "memory_mb": 0.1},
    ],
)
def test_a_causal_trace_equals_plain_hooks(family, options):
    model, answers, site = eager(family), [[[30]], [[31, 32]]], options["site"]
    options = {**options, "fast": family != "gemma2"}
    result = causal_trace(model, SPANS, answers=answers, samples=2, details=True, **options)
    embedding = model.get_input_embeddings()
    scale = 3 * embedding(torch.tensor([6, 7, 8, 11])).detach().std()
    assert result.manifest["noise_std"] == pytest.approx(float(scale))
    rows = result.patching_pairs
    assert rows.recovery.abs().max() > 0.1
    for row in rows.iloc[1::4].itertuples():
        spans, answer = SPANS[row.pair], answers[row.pair][0]
        prompt, first = joined(spans) + answer[:-1], len(spans["start"])
        at = row.position if "positions" in options else end_of(spans, row.span)
        reach = options.get("window", 1) // 2
        layers = [layer for layer in range(3) if abs(layer - row.layer) <= reach]
        values = {layer: read(model, site, layer, prompt)[at] for layer in layers}
        found = []
        for sample in range(2):
            generator = derive_generator(0, "noise", row.pair, sample)
            noise = torch.zeros(len(prompt), WIDTH)
            drawn = torch.randn(len(spans["subject"]), WIDTH, generator=generator)
            noise[first : first + len(drawn)] = scale * drawn
            with ExitStack() as stack:
                stack.enter_context(
                    embedding.register_forward_hook(lambda _, __, out, n=noise: out + n)
                )
                noised = log_p(logits_of(model, prompt), answer)
                for layer, value in values.items():
                    write = lambda tensor, value=value, at=at: tensor.__setitem__(at, value)  # noqa: E731
                    stack.enter_context(visiting(model, site, layer, write))
                found.append([noised, log_p(logits_of(model, prompt), answer)])
        assert [row.corrupt, row.patched] == pytest.approx(np.exp(found).mean(0), rel=1e-3)


def test_a_trace_can_leave_out_unknown_facts_and_keeps_the_others_numbers():
    model = tiny_model()
    top = int(logits_of(model, joined(SPANS[1]))[-1].argmax())
    with pytest.warns(lt.LenstapWarning, match="For 1 of 2 prompts.*left out"):
        table = causal_trace(model, SPANS, answers=[1, top], known_only=True)
    assert (set(table.n), set(table.span)) == ({1}, {"subject", "relation"})
    result = causal_trace(model, SPANS, answers=[1, top], known_only=True, details=True)
    assert set(result.patching_pairs.pair) == {1}
    with pytest.raises(lt.InputError, match="no tokens in a span called 'start'"):
        causal_trace(model, SPANS, span="start", answers=1)
    with pytest.raises(lt.InputError, match="no prompt is known"):
        causal_trace(model, SPANS, answers=1, known_only=True)


def test_caveats_reach_a_plain_table_which_can_be_saved(tmp_path):
    with pytest.warns(lt.LenstapWarning, match="first-order"):
        table = lt.sweep(tiny_model(), CLEAN, CORRUPT, answers=ANSWERS, method="attribution")
    assert any("only 3 pairs" in caveat for caveat in table.attrs["caveats"])
    report = lt.save(table[table.layer > 0], tmp_path).read_text()
    assert "first-order" in report
    assert "restores the most" in report
    assert set(pd.read_csv(tmp_path / "patching.csv").layer) == {1, 2}


def test_a_cell_that_a_finding_names_is_in_the_table():
    from lenstap.report.pages.patch import page

    table = lt.sweep(tiny_model(), CLEAN, CORRUPT, answers=ANSWERS, site="head")
    cells = table.assign(recovery=[0.9, *[0.5] * 10, -0.2])
    shown = page({"patching": cells}, table.attrs | {"direction": "denoise"})
    assert "head 3 of block 2 works the other way" in shown.findings[-1]
    rows = shown.tables[0].frame.iloc[list(shown.tables[0].named)]
    assert list(rows.recovery) == [0.9, -0.2]


def test_a_trace_opens_with_the_hidden_span_and_not_with_what_any_model_shows():
    from lenstap.report.pages.patch import page

    table = causal_trace(tiny_model(), SPANS, answers=1)
    last = (table.layer == 2) & (table.span == "relation")
    early = (table.layer == 1) & (table.span == "subject")
    first, second, *_ = page(
        {"patching": table.assign(recovery=last + 0.3 * early)}, table.attrs
    ).findings
    assert "state 2 at the span 'subject' restores 30%" in first
    assert "100% of the gap" in second and "That is so in any model" in second


def test_a_long_shared_prefix_is_folded_out_of_the_figure():
    prefix = list(range(100, 130))
    table = lt.sweep(tiny_model(), [*prefix, 5, 6, 7], [*prefix, 50, 6, 7], answers=ANSWERS[0])
    labels = lt.show(table).figures["patching"].axes[0].get_xticklabels()
    assert [label.get_text() for label in labels] == ["0 to 29 …", "30 5", "31 6", "32 7"]
    assert block_site("resid_pre", 0) in set(table.site)
