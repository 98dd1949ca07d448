"""Probes under a real watch, over a stored run, and when misused."""

import pickle
from dataclasses import replace

import pandas as pd
import pytest
import torch

import lenstap as lt
from lenstap.probes.separations import cosine_separation
from tests.models import LAYERS, random_tokens, tiny_model
from tests.probes.streams import fed, show, source_of, steps_of, stream


def every_probe():
    return [
        lt.Identity(),
        lt.Anisotropy(),
        lt.RogueDimensions(),
        lt.Norms(),
        lt.Moments(),
        lt.HalfLife(by="position"),
        lt.Context(),
        lt.SelfSimilarity(min_texts=2),
        lt.IntraSentence(),
        lt.ExplainableVariance(max_occurrences=6),
        lt.NextTokens(),
        lt.Separation(by="sense", exact_size=8),
        lt.Windowed(lt.WithoutSinks(lt.Grouped(lt.Identity(), by="sense")), steps=2),
    ]


def test_a_stored_run_gives_the_live_tables_whatever_the_grad_mode(tmp_path):
    model, live, stored = tiny_model("llama"), every_probe(), every_probe()
    mask = (torch.arange(9) >= torch.tensor([[0], [3], [1]])).long()
    with lt.watch(model, lt.Capture(tmp_path / "run", unembedding=True), *live) as watch:
        watch.tag(sense=["a", "b", "a"])
        for step, mode in enumerate((torch.inference_mode, torch.enable_grad, torch.no_grad)):
            with mode():
                model(random_tokens(seed=step) % 7, attention_mask=mask)
    lt.load(tmp_path / "run").feed(*stored)
    for ours, theirs in zip(live, stored, strict=True):
        assert len(ours.compute())
        pd.testing.assert_frame_equal(ours.compute(), theirs.compute())


def test_named_sites_are_measured_as_states_are_and_saved_with_them(tmp_path):
    model, tokens = tiny_model("llama"), random_tokens()
    sites = ["blocks.0.mlp.hook_post", "blocks.1.attn.hook_k", "blocks.1.attn.hook_pattern"]
    norms, separation, identity = lt.Norms(), lt.Separation(by="sense"), lt.Identity()
    windowed = lt.Windowed(lt.Anisotropy(), steps=1)
    with lt.watch(model, norms, separation, identity, windowed, states=[2], sites=sites) as watch:
        watch.tag(sense=["a", "b", "a"])
        model(tokens)
    cache = lt.cache(model, tokens, sites=sites[:2])
    vectors = [cache[site].flatten(0, 1).flatten(1) for site in sites[:2]]
    table = lt.Norms().load_state_dict(norms.state_dict()).compute()
    assert (table.site[1:].tolist(), table.state.isna().tolist()) == (sites[:2], [0, 1, 1])
    assert table.norm[1:].tolist() == pytest.approx([v.norm(dim=1).mean().item() for v in vectors])
    wanted = [cosine_separation(v, list("a" * 9 + "b" * 9 + "a" * 9)).separation for v in vectors]
    assert separation.with_interval().separation[1:].tolist() == pytest.approx(wanted, abs=1e-6)
    assert identity.compute().state.tolist() == [2]
    assert sites[0] in lt.save(windowed.result(), tmp_path).read_text()
    for probe, site, cause in ((lt.Identity(), "q", "states only"), (norms, "pattern", "pattern")):
        with pytest.raises(lt.InputError, match=cause), lt.watch(model, probe, sites=[site]):
            pass


def test_wrappers_hand_on_the_beginning_and_the_end_of_each_step():
    calls = []

    class Noting(lt.Norms):
        def begin_step(self, batch):
            calls.append(("begin", batch.step, len(batch.row)))

        def end_step(self, batch, complete):
            calls.append(("end", batch.step, len(batch.row)))

    data = stream()
    fed(lt.Windowed(lt.WithoutSinks(lt.Grouped(Noting(), by="sense")), steps=2), data)
    sizes = data.tokens.groupby(["step", "sense"]).size()
    wanted = [(call, step, n) for (step, _), n in sizes.items() for call in ("begin", "end")]
    assert sorted(calls) == sorted(wanted)


def test_next_tokens_are_the_models_own_and_the_model_stays_out_of_a_pickle():
    model, tokens = tiny_model("gpt_neox"), random_tokens()
    probe = lt.Grouped(lt.NextTokens(), by="text")
    with lt.watch(model, probe, positions=[8]) as watch:
        watch.tag(text=[0, 1, 2])
        top = model(tokens).logits[:, 8].softmax(-1).topk(5)
        assert b"GPTNeoXLayer" not in pickle.dumps(probe)
    table = probe.compute()
    assert set(table.state) == {LAYERS + 1}
    assert table.token_id.tolist() == top.indices.flatten().tolist()
    assert table.probability.tolist() == pytest.approx(top.values.flatten().tolist(), rel=1e-5)


def test_next_tokens_say_what_they_lack():
    source = source_of(stream())
    with pytest.raises(lt.InputError, match="unembedding=True"):
        lt.Windowed(lt.NextTokens(), steps=2).start(replace(source, head=None))
    with pytest.raises(lt.InputError, match="final state, 3"):
        lt.NextTokens().start(replace(source, states=(1,)))


def test_identity_says_when_there_are_no_embeddings():
    steps = [(replace(batch, embedding=None), states) for batch, states in steps_of(stream())]
    with pytest.raises(lt.InputError, match="needs each token's embedding"):
        show(lt.Identity(), source_of(stream()), steps)


def test_a_forward_that_stops_early_adds_no_half_life():
    data, probe = stream(), lt.HalfLife()
    batch, states = next(steps_of(data))
    probe.start(source_of(data))
    probe.update(0, states[0], batch)
    probe.end_step(batch, False)
    pd.testing.assert_frame_equal(fed(probe, data).compute(), fed(lt.HalfLife(), data).compute())


def test_unlike_probes_and_models_do_not_mix():
    probe = fed(lt.HalfLife(), stream())
    with pytest.raises(lt.InputError, match=r"cannot merge HalfLife\(threshold=0.2"):
        probe.merge(lt.HalfLife(threshold=0.2))
    with pytest.raises(lt.InputError, match=r"cannot restore Identity\(\)"):
        probe.load_state_dict(lt.Identity().state_dict())
    with pytest.raises(lt.InputError, match="version 1"):
        probe.load_state_dict({})
    with pytest.raises(lt.InputError, match="cannot add"), lt.watch(tiny_model(), probe):
        pass


def test_a_misspelt_tag_is_named():
    probe = fed(lt.Separation(by="sence"), stream())
    with pytest.warns(lt.LenstapWarning, match=r"'sence' \(tags seen: \['sense'\]\)"):
        assert probe.compute().empty


def test_a_users_own_probe_needs_two_methods():
    class MeanNorm(lt.Probe):
        columns = ("norm",)

        def measure(self, tokens):
            return {"n": tokens.keep.sum(), "sum": (tokens.norm * tokens.keep).sum()}

        def summarise(self, state, totals):
            yield {"norm": totals["sum"] / totals["n"]}

    ours = fed(lt.WithoutSinks(MeanNorm()), stream(), masked=True).compute()
    assert ours.norm.tolist() == pytest.approx(fed(lt.Norms(), stream()).compute().without_sinks)


@pytest.mark.parametrize(
    "probe", [lt.Identity(), lt.Separation(by="sense"), lt.HalfLife()], ids=repr
)
def test_windows_are_saved_with_a_plot_of_state_against_step(probe, tmp_path):
    windowed = fed(lt.Windowed(probe, steps=2), stream())
    report = lt.save(windowed.result(), tmp_path).read_text()
    assert f"Between steps 0 and 4, {probe.headline} changes most at state" in report
    assert (tmp_path / "state_by_step.png").exists()
    assert pd.read_csv(tmp_path / "windows.csv").step.unique().tolist() == [0, 2, 4]


@pytest.mark.parametrize("baseline", [lt.Moments(), "corpus.txt"])
def test_a_baseline_of_the_wrong_kind_is_named(baseline):
    with pytest.raises(lt.InputError, match="must come from"):
        lt.Context(baseline=baseline)
    with pytest.raises(lt.InputError, match="must come from"):
        lt.Separation(by="sense", baseline=baseline)
