"""One harness for every probe: however the stream arrives, brute force must give the same."""

import io
import pickle
from dataclasses import replace
from functools import cache, partial

import numpy as np
import pandas as pd
import pytest
import torch

import lenstap as lt
from tests.probes import oracles
from tests.probes.streams import fed, grid_steps_of, leave_open, show, source_of, steps_of, stream


@cache
def baseline(data):
    return fed(lt.Moments(), data).baseline()


def by_sense(oracle):
    return oracles.split(oracle, "sense", lambda tokens: tokens.sense)


def by_window(oracle):
    return oracles.split(oracle, "step", lambda tokens: tokens.step // 2 * 2)


EXACT = {
    "identity": (lambda _: lt.Identity(), oracles.identity),
    "anisotropy": (lambda _: lt.Anisotropy(), oracles.anisotropy),
    "rogue": (lambda _: lt.RogueDimensions(top=3), oracles.rogue_dimensions),
    "norms": (lambda _: lt.Norms(), oracles.norms),
    "moments": (lambda _: lt.Moments(), oracles.moments),
    "self-similarity": (lambda _: lt.SelfSimilarity(max_words=20), oracles.self_similarity),
    "context": (lambda data: lt.Context(baseline=baseline(data), max_words=14), oracles.context),
    "intra-sentence": (lambda _: lt.IntraSentence(), oracles.intra_sentence),
    "explainable": (lambda _: lt.ExplainableVariance(max_words=16), oracles.explainable_variance),
    "separation": (
        lambda data: lt.Separation(by="sense", baseline=baseline(data), exact_size=80),
        oracles.separation,
    ),
    "next-tokens": (lambda _: lt.NextTokens(), oracles.next_tokens),
    **{
        f"half-life-{by}": (
            lambda _, by=by: lt.HalfLife(by=by, max_vocabulary=20),
            partial(oracles.half_life, by=by),
        )
        for by in (None, "token_id", "frequency", "position")
    },
    "grouped": (lambda _: lt.Grouped(lt.Norms(), by="sense"), by_sense(oracles.norms)),
    "grouped-next": (
        lambda _: lt.Grouped(lt.NextTokens(), by="sense"),
        by_sense(oracles.next_tokens),
    ),
    "windowed": (lambda _: lt.Windowed(lt.Anisotropy(), steps=2), by_window(oracles.anisotropy)),
    "windowed-grouped": (
        lambda _: lt.Windowed(lt.Grouped(lt.HalfLife(), by="sense"), steps=2),
        by_window(by_sense(oracles.half_life)),
    ),
    **{
        f"{oracle}-without-sinks": (
            lambda _, probe=probe: lt.WithoutSinks(getattr(lt, probe)()),
            oracles.without_sinks(getattr(oracles, oracle)),
        )
        for probe, oracle in (
            ("Identity", "identity"),
            ("IntraSentence", "intra_sentence"),
            ("SelfSimilarity", "self_similarity"),
            ("ExplainableVariance", "explainable_variance"),
        )
    },
}
# Past their caps these hold a sample, which must be the same sample by every route.
SAMPLED = {
    "few-words": lambda _: lt.Context(max_words=5),
    "few-occurrences": lambda _: lt.ExplainableVariance(
        max_words=6, min_occurrences=2, max_occurrences=3
    ),
    "few-vectors": lambda _: lt.Separation(by="sense", exact_size=6),
}
PROBES = {name: make for name, (make, _) in EXACT.items()} | SAMPLED


def streamed(probe, data):
    return fed(probe, data)


def masked(probe, data):
    return fed(probe, data, masked=True)


def overflowed(probe, data):
    """The slots of NaN, and of infinity at every other step, arrive as real tokens."""
    steps, n_spoiled = [], 0
    for batch, states in steps_of(data, masked=True):
        n_spoiled += int((~batch.keep).sum())
        spoiled = states.nan_to_num(torch.inf) if batch.step % 2 else states
        steps.append((replace(batch, keep=None), spoiled))
    with pytest.warns(lt.LenstapWarning, match=f"first at state 0 and at most {n_spoiled} at"):
        return show(probe, source_of(data), steps)


def backwards(probe, data):
    return show(probe, source_of(data), reversed(list(steps_of(data))))


def merged(probe, data):
    parts = [fed(probe.empty(), data.subset(data.tokens.step % 3 == k)) for k in (2, 0, 1)]
    before = parts[1].compute()
    probe.merge(parts[0]).merge(probe.empty()).merge(
        parts[1].empty().merge(parts[1]).merge(parts[2])
    )
    pd.testing.assert_frame_equal(parts[1].compute(), before)
    return probe


def pickled(probe, data):
    fed(probe, data.subset(data.tokens.step < 2))
    return fed(pickle.loads(pickle.dumps(probe)), data.subset(data.tokens.step >= 2))


def resumed(probe, data):
    file = io.BytesIO()
    np.savez(file, **fed(probe.empty(), data.subset(data.tokens.step < 3)).state_dict())
    file.seek(0)
    probe.load_state_dict(np.load(file, allow_pickle=False))
    return fed(probe, data.subset(data.tokens.step >= 3))


def stacked(probe, data):
    """As on a GPU, with stacks that shrink on the way and a look at the table in between."""
    source, steps = source_of(data), list(grid_steps_of(data, "cpu"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lenstap.probes.probe.can_compact", lambda device: False)
        leave_open(probe, source, steps[:1]).compute()
        for size, step in zip((4, 3, 1, 2), steps[1:], strict=True):
            probe.working_bytes = size * probe.bytes_per_number * step[1][0].numel()
            leave_open(probe, source, [step])
    return probe


ROUTES = (streamed, masked, overflowed, backwards, merged, pickled, resumed, stacked)


@cache
def expected(name, data):
    return EXACT[name][1](data)


def assert_agrees(table, wanted, tolerance=1e-6):
    assert len(table) == len(wanted) > 0
    for column in wanted:
        if pd.api.types.is_numeric_dtype(wanted[column]):
            ours, theirs = (t[column].to_numpy(float, na_value=np.nan) for t in (table, wanted))
            np.testing.assert_allclose(ours, theirs, tolerance, tolerance / 10, err_msg=column)
        else:
            assert table[column].tolist() == wanted[column].tolist()


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", EXACT)
def test_equals_brute_force(name, route):
    data = stream()
    probe = route(PROBES[name](data), data)
    table = probe.compute()
    assert set(table) == {"state", "site", *probe.columns}
    assert_agrees(table, expected(name, data))


@pytest.mark.parametrize("name", [name for name in EXACT if "windowed" not in name])
def test_the_whole_stream_as_one_step(name):
    data = stream()
    assert_agrees(fed(PROBES[name](data), data.as_one_step()).compute(), expected(name, data))


@pytest.mark.parametrize("route", (streamed, merged))
@pytest.mark.parametrize("name", EXACT)
def test_a_large_common_offset(name, route):
    data = stream(offset=1e4)
    table = route(PROBES[name](data), data).compute()
    assert_agrees(table, expected(name, data), tolerance=1e-5)


def test_tiny_separations_survive_a_large_offset():
    data = stream(offset=1e4)
    ours = fed(PROBES["separation"](data), data).compute()
    assert ours.separation.abs().min() < 1e-8
    np.testing.assert_allclose(ours.separation, expected("separation", data).separation, rtol=1e-4)


@pytest.mark.parametrize("route", ROUTES[1:])
@pytest.mark.parametrize("name", SAMPLED)
def test_samples_do_not_depend_on_the_route(name, route):
    data = stream()
    wanted = streamed(PROBES[name](data), data).compute()
    assert_agrees(route(PROBES[name](data), data).compute(), wanted, tolerance=1e-9)


@pytest.mark.parametrize("name", PROBES)
def test_state_stays_the_same_size_and_results_are_copies(name):
    data = stream()
    probe = fed(PROBES[name](data), data)
    table, saved = probe.compute(), probe.state_dict()
    table_then, saved_then = table.copy(), {key: array.copy() for key, array in saved.items()}
    later = fed(probe, data).state_dict()
    assert {k: a.shape for k, a in later.items()} == {k: a.shape for k, a in saved.items()}
    pd.testing.assert_frame_equal(table, table_then)
    np.testing.assert_equal(saved, saved_then)


@pytest.mark.parametrize("name", PROBES)
def test_a_probe_that_saw_nothing_has_its_columns_and_no_rows(name):
    data = stream()
    probe = PROBES[name](data)
    assert set(probe.compute()) == {"state", "site", *probe.columns}
    batch, states = next(steps_of(data, masked=True))
    batch.keep.fill_(False)
    assert show(probe, source_of(data), [(batch, states)]).compute().empty


@pytest.mark.parametrize("padded", (True, False))
@pytest.mark.parametrize("name", [name for name in PROBES if "next" not in name])
def test_update_reads_no_value_on_the_host(name, padded):
    """Meta tensors have no values, so whatever would wait for a GPU raises here.

    NextTokens does read its mask, from a copy that it asked for earlier.
    """
    data = stream()
    steps = steps_of(data.subset(data.tokens.step < 2), masked=padded, device="meta")
    leave_open(PROBES[name](data), source_of(data, "meta"), steps)


@pytest.mark.cuda
@pytest.mark.parametrize("name", PROBES)
def test_cuda_never_waits_and_equals_the_cpu(name):
    data = stream()
    probe, source = PROBES[name](data), source_of(data, "cuda")
    steps = list(grid_steps_of(data, "cuda"))
    torch.cuda.set_sync_debug_mode("error")
    try:
        leave_open(probe, source, steps)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    restored = pickle.loads(pickle.dumps(probe))
    wanted = fed(probe.empty(), data).compute()
    with torch.device("cuda"):
        assert_agrees(restored.compute(), wanted, tolerance=1e-5)


def test_words_have_no_summary_when_a_state_is_never_finite():
    data = stream()
    steps = list(steps_of(data))
    assert len(show(lt.Context(), source_of(data), steps).summary())
    for _, states in steps:
        states[-1] = torch.inf
    with pytest.warns(lt.LenstapWarning, match="NaN or infinity"):
        probe = show(lt.Context(), source_of(data), steps)
    assert probe.summary().empty
