"""Putting generated texts together again, and following a direction through them."""

import pickle
import shutil
import warnings
from pathlib import Path

import pytest
import torch

import lenstap as lt
from lenstap.core.errors import InputError
from tests.instrument.test_spans import IDS, LEFT, WAYS, generate
from tests.models import WIDTH, random_tokens, tiny_model

SAMPLES = {"do_sample": True, "num_return_sequences": 2}
VECTOR = torch.randn(WIDTH, generator=torch.Generator().manual_seed(0))


def unpadded(output, mask=LEFT):
    """Each text without its padding, and without its last token, which the model never reads."""
    lengths = mask.sum(1).repeat_interleave(len(output) // len(mask)).tolist()
    return [
        (row[mask.shape[1] - n : -1].tolist(), n) for row, n in zip(output, lengths, strict=True)
    ]


def texts_of(tokens):
    once = tokens.drop_duplicates(["generation", "position"]).groupby("generation")
    return [(own.token_id.tolist(), int((~own.generated).sum())) for _, own in once]


@pytest.mark.parametrize("way", ["cache", "no cache", "static", "chunks"])
def test_stored_texts_are_those_that_generate_returned(tmp_path, way):
    model, options, expected = tiny_model("llama"), WAYS[way] | SAMPLES, []
    with lt.watch(model, lt.Capture(tmp_path), states=[1]) as watch:
        watch.tag(topic=["a", "b"])
        expected += unpadded(generate(model, **options))
        model(IDS)
        watch.tag(topic="c")
        expected += unpadded(generate(model, IDS[1:], LEFT[1:], **options), LEFT[1:])
    with lt.watch(model, lt.Capture(tmp_path, append=True), states=[1]) as watch:
        watch.tag(topic="d")
        expected += unpadded(generate(model, **WAYS[way]))
    run = lt.load(tmp_path)
    tokens = run.tokens.copy()
    assert texts_of(tokens) == expected
    assert "".join(tokens.groupby("generation").topic.first()) == "aabbccdd"
    assert tokens.generation.isna().sum() == IDS.numel()
    wanted = tokens.generated & (tokens.generation == 2).fillna(False)
    assert lt.load(tmp_path).states(1, generated=True, generation=2).equal(run.states(1, wanted))
    [(_, columns)] = run.batches(1, columns="generated", shuffle=False)
    assert columns["generated"].tolist() == tokens.generated.tolist()


def test_a_resumed_generation_keeps_its_number(tmp_path):
    model = tiny_model("llama")
    for new in (2, 4):
        with lt.watch(model, lt.Capture(tmp_path, resume=True), states=[1]):  # noqa: SIM117
            with warnings.catch_warnings(action="ignore"):
                output = generate(model, max_new_tokens=new)
    assert texts_of(lt.load(tmp_path).tokens) == unpadded(output)


def test_a_users_own_tags_of_these_names_stay(tmp_path):
    model = tiny_model()
    for _ in range(2):
        with lt.watch(model, lt.Capture(tmp_path, append=True), states=[1]) as watch:
            watch.tag(generation=0, generated="yes")
            generate(model)
    tokens = lt.load(tmp_path).tokens
    assert (set(tokens.generation), set(tokens.generated)) == ({0}, {"yes"})


def test_beams_say_what_was_generated_but_have_no_generation(tmp_path):
    model = tiny_model()
    with pytest.warns(match="no generation"), lt.watch(model, lt.Capture(tmp_path)) as watch:
        watch.tag(length=LEFT.sum(1))
        generate(model, num_beams=2)
    tokens = lt.load(tmp_path).tokens
    assert "generation" not in tokens
    assert tokens.generated.tolist() == (tokens.position >= tokens.length).tolist()


def test_the_forwards_of_guidance_belong_to_no_generation(tmp_path):
    model = tiny_model("llama")
    with lt.watch(model, lt.Capture(tmp_path), states=[1]):
        output = generate(model, guidance_scale=2.0)
    tokens = lt.load(tmp_path).tokens
    assert texts_of(tokens) == unpadded(output) and tokens.generation.count() == 14 < len(tokens)


@pytest.mark.parametrize("way", ["cache", "no cache", "chunks"])
@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        ([[0], [1]], [(n, at) for n in (2, 3) for at in range(8)]),
        ([[0, 0, 0, 1, 0], [0, 0, 0, 0, 1]], [(0, 1), (1, 1), (2, 4), (3, 4)]),
        ([[0, 0, 0, 0, 0, 0, 1], [0] * 7], [(0, 4), (1, 4)]),
    ],
)
def test_a_mask_for_each_prompt_follows_its_samples(tmp_path, mask, expected, way):
    model = tiny_model("llama")
    with lt.watch(model, lt.Capture(tmp_path), states=[1]) as watch:
        watch.select(mask)
        generate(model, **SAMPLES, **WAYS[way])
    tokens = lt.load(tmp_path).tokens
    assert sorted(set(zip(tokens.generation, tokens.position, strict=True))) == expected


@pytest.mark.parametrize("way", ["cache", "no cache"])
def test_projections_live_stored_and_read_again_agree(tmp_path, way):
    model, direction, again = tiny_model(), lt.Direction.of(VECTOR, 2), []
    live, stored = (lt.Grouped(lt.Projection(direction), by="generation") for _ in range(2))
    with lt.watch(model, live, lt.Capture(tmp_path), positions="generated"):
        output = generate(model, **SAMPLES, **WAYS[way])
    for ids, prompt_length in unpadded(output):
        states = model(torch.tensor([ids]), output_hidden_states=True).hidden_states[2][0]
        again.append(states[prompt_length:].detach() @ VECTOR / VECTOR.norm())
    again, run = torch.stack(again), lt.load(tmp_path)
    run.feed(stored)
    table = live.compute()
    assert table.equals(stored.compute()) and table.n.tolist() == [3] * 4
    assert table.projection.tolist() == pytest.approx(again.mean(1).tolist(), abs=1e-5)
    assert table["std"].tolist() == pytest.approx(again.std(1, correction=0).tolist(), abs=1e-5)
    torch.testing.assert_close(direction.project(run.states(2, generation=3)), again[3])


def test_projections_merge_only_with_their_like():
    model, tokens = tiny_model(), random_tokens(4)
    directions = {state: lt.Direction.of(VECTOR, state) for state in (1, 2)}
    whole, first, second = (lt.Projection(directions, toward="-") for _ in range(3))
    for probe, rows in ((whole, tokens), (first, tokens[:1]), (second, tokens[1:])):
        with lt.watch(model, probe):
            model(rows)
    restored = first.empty().load_state_dict(first.state_dict())
    merged = restored.merge(pickle.loads(pickle.dumps(second))).compute()
    states = model(tokens, output_hidden_states=True).hidden_states
    expected = [-(states[n] @ VECTOR / VECTOR.norm()).mean().item() for n in (1, 2)]
    assert merged.projection.tolist() == pytest.approx(expected, abs=1e-5)
    assert merged["std"].tolist() == pytest.approx(whole.compute()["std"].tolist())
    with pytest.raises(InputError, match="cannot merge"):
        lt.Projection(directions[1]).merge(lt.Projection(lt.Direction.of(VECTOR.flip(0), 1)))
    with pytest.raises(InputError, match=r"Direction\.of"):
        lt.Projection(VECTOR)
    with pytest.raises(InputError, match="of state 1"):  # noqa: SIM117
        with lt.watch(model, lt.Projection(directions[1]), states=[2]):
            pass


@pytest.mark.parametrize(("release", "known"), [("d51bf34", False), ("bae2016", True)])
def test_a_released_run_takes_generated_tokens(tmp_path, release, known):
    """Format 1 keeps no lengths, so it cannot say which they are."""
    shutil.unpack_archive(Path(__file__).parents[1] / "released" / f"{release}.zip", tmp_path)
    model, before = lt.load_model(str(tmp_path / "model")), lt.load(tmp_path / "run").tokens
    with lt.watch(model, lt.Capture(tmp_path / "run", append=True)):
        output = generate(model)
    run = lt.load(tmp_path / "run")
    old, new = run.tokens[: len(before)], run.tokens[len(before) :]
    assert not run.verify() and old.token_id.equals(before.token_id) and not old.generated.any()
    texts = new.groupby("generation").token_id.agg(list).tolist()
    assert texts == [ids for ids, _ in unpadded(output)]
    assert (new.generated.sum(), new.generated.isna().sum()) == ((6, 0) if known else (0, 6))


def test_assisted_decoding_is_steered_as_plain_decoding_is():
    model, draft, ids = tiny_model("llama"), tiny_model("llama", seed=1), (IDS[1:], LEFT[1:])
    with lt.patch(model, 1, lambda state: state + 9 * VECTOR, positions="generated"):
        steered = generate(model, *ids, max_new_tokens=8)
        assert generate(model, *ids, max_new_tokens=8, assistant_model=draft).equal(steered)
    assert not generate(model, *ids, max_new_tokens=8).equal(steered)


def test_following_a_generation_waits_for_no_gpu(stand_in):
    def followed(device):
        model, probe = tiny_model("llama").to(device), lt.Projection(lt.Direction.of(VECTOR, 2))
        inputs = IDS.to(device), LEFT.to(device)
        with (
            lt.patch(model, 1, torch.neg, positions="prompt"),
            lt.watch(model, probe, positions="generated"),
            stand_in.counting() as count,
        ):
            generate(model, *inputs)
        ours = ("watch/", "probes/", "interventions/")
        assert not [place for place in count.waits_at if any(part in place for part in ours)]
        return probe.compute()[["projection", "n"]].to_numpy()

    assert followed("cuda") == pytest.approx(followed("cpu"), abs=1e-4)
