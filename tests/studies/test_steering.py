"""The steering sweep against one `generate` for each cell, and its verdicts on planted scores."""

import numpy as np
import pandas as pd
import pytest
import torch
from transformer_lens.utilities.statistics import derive_generator

import lenstap as lt
from benchmarks import steering as capitals
from lenstap.report.page import draw_page
from lenstap.studies.steering import choice
from lenstap.studies.steering.generation import SteeredGenerator
from tests.instrument.test_spans import TURNS, chat_model, spans_of
from tests.matrix.oracle import hooked
from tests.models import VOCAB, WIDTH, count_hooks, tiny_model, tiny_tokenizer
from tests.sharding import launch

TOKENIZER = tiny_tokenizer(padding_side="left")
PROMPTS = ["The bank", "She will lead the team to the", "The light of day"]
VECTOR = torch.arange(WIDTH).sin()


def sweep(model, prompts=PROMPTS, vector=VECTOR, **options):
    usual = {"states": [1, 2], "strengths": [-1, 2], "max_new_tokens": 5, "score": len}
    return lt.steering_sweep(model, vector, prompts, tokenizer=TOKENIZER, **usual | options)


def block(model, state):
    return next(m for m in model.modules() if isinstance(m, torch.nn.ModuleList))[state - 1]


def pushed(model, state, vector, *, prompt_too):
    return hooked((block(model, state), lambda x: x + vector * (prompt_too or x.shape[1] == 1)))


@pytest.mark.parametrize(
    ("family", "options"),
    [("gpt2", {}), ("llama", {"positions": None}), ("mamba", {"memory_mb": 0.2})],
)
@torch.no_grad()
def test_greedy_texts_are_those_of_one_generate_a_cell(family, options):
    model = tiny_model(family)
    # Many tokens end a text, so that rows finish at different times.
    model.generation_config.eos_token_id = list(range(0, VOCAB, 9))
    model.generation_config.repetition_penalty = 1.3
    result = sweep(model, TOKENIZER(PROMPTS, padding=True), **options)
    for row in result.generations.itertuples():
        noise = torch.randn(WIDTH, generator=derive_generator(0, "random", row.state))
        vector = noise * VECTOR.norm() / noise.norm() if row.direction == "random" else VECTOR
        prompt = torch.tensor([TOKENIZER.encode(PROMPTS[row.prompt_id])])
        with pushed(model, row.state, row.strength * vector, prompt_too="positions" in options):
            whole = model.generate(prompt, max_new_tokens=5, pad_token_id=0)
        new, own = whole[0, prompt.shape[1] :], result.tokens.query(f"generation == {row.Index}")
        assert list(own.token_id) == new.tolist() and row.distinct == len(new.unique()) / len(new)
        assert row.text == TOKENIZER.decode(new, skip_special_tokens=True)
        seen = []
        with hooked((block(model, row.state), seen.append)):
            logits = model(whole).logits[0, -len(new) - 1 : -1]
        loss = float(torch.nn.functional.cross_entropy(logits, new))
        assert row.loss == pytest.approx(loss, abs=1e-4)
        along = seen[0][0, -len(new) :] @ VECTOR / VECTOR.norm()
        np.testing.assert_allclose(own.projection, along, atol=1e-3)
    texts = result.generations
    assert texts.text.nunique() > 12 and texts.n_tokens.nunique() > 1 and count_hooks(model) == 0


def assert_as_alone(result, model, prompts, is_pushed, **options):
    """The given direction's texts and losses, against a `generate` without a cache for each."""
    for row in result.generations.query("direction == 'given'").itertuples():
        ids = torch.tensor([prompts[row.prompt_id]])

        def push(x, row=row):
            chosen = [is_pushed(row.prompt_id, slot) for slot in range(x.shape[1])]
            return x + row.strength * VECTOR * torch.tensor(chosen)[:, None]

        with hooked((block(model, row.state), push)):
            usual = {"max_new_tokens": 5, "use_cache": False, "pad_token_id": 0}
            whole = model.generate(ids, attention_mask=torch.ones_like(ids), **usual | options)
        new = whole[0, ids.shape[1] :]
        assert list(result.tokens.query(f"generation == {row.Index}").token_id) == new.tolist()
        logits = model(whole).logits[0, -len(new) - 1 : -1].detach()
        loss = float(torch.nn.functional.cross_entropy(logits, new))
        assert row.loss == pytest.approx(loss, abs=1e-4)


UNEVEN = [[7], [9, 8, 7], list(range(20, 45))]
ONE_CELL = {"states": [2], "strengths": [1]}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 16}
LONGROPE |= {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4}


@pytest.mark.parametrize(
    ("settings", "config", "ignored"),
    [
        ({}, {"min_length": 6, "eos_token_id": list(range(0, VOCAB, 2))}, {}),
        ({}, {"forced_bos_token_id": 3}, {}),
        ({}, {"stop_strings": ["e"]}, {}),
        ({}, {"cache_implementation": "static"}, {}),
        ({}, {}, {"prompt_lookup_num_tokens": 3, "max_time": 1e-9}),
        ({}, {}, {"penalty_alpha": 0.6, "top_k": 4}),
        ({"rope_parameters": LONGROPE}, {}, {}),
    ],
)
def test_a_text_does_not_depend_on_its_batch_under_any_config(settings, config, ignored):
    model, plain = tiny_model("llama", **settings), tiny_model("llama", **settings)
    model.generation_config.update(**config, **ignored)
    result = sweep(model, UNEVEN, **ONE_CELL)
    options = config | {"cache_implementation": None, "tokenizer": TOKENIZER}
    assert_as_alone(result, plain, UNEVEN, lambda n, slot: slot >= len(UNEVEN[n]), **options)


def test_a_prompt_is_run_once_for_all_its_cells_unless_a_patch_is_open():
    model, shapes = tiny_model("llama"), []
    with hooked((block(model, 1), lambda x: shapes.append(x.shape[:2]))):
        sweep(model, UNEVEN)
    assert (3, 25) in shapes and (27, 1) in shapes and (27, 25) not in shapes
    twice = sweep(model, UNEVEN, states=[2], strengths=[2]).generations
    with lt.steer(model, VECTOR, state=2, positions="generated"):
        nested = sweep(model, UNEVEN, **ONE_CELL).generations
    assert list(nested.text[3:6]) == list(twice.text[3:6])


def test_losses_and_texts_over_a_vocabulary_of_several_blocks():
    model = tiny_model("gptj", vocab_size=2500)  # Its head has a bias.
    result = sweep(model, UNEVEN, strengths=[0.2, 1])
    assert_as_alone(result, model, UNEVEN, lambda n, slot: slot >= len(UNEVEN[n]))
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("positions", [["system"], ["user", "generated"]])
def test_roles_come_from_the_messages_where_a_template_folds_them(positions):
    model, tokenizer = chat_model("gemma")
    chats = [(("system", "be good"), *turns) for turns in (TURNS, TURNS[:1])]
    texts, spans = zip(*(spans_of(tokenizer, chat) for chat in chats), strict=True)
    ids = [tokenizer.encode(text) for text in texts]
    messages = [[{"role": role, "content": said} for role, said in chat] for chat in chats]
    options = {"positions": positions, "tokenizer": tokenizer, "max_new_tokens": 5, "score": len}
    result = lt.steering_sweep(model, VECTOR, messages, **ONE_CELL, **options)

    def is_pushed(n, slot):
        return slot in spans[n][positions[0]] or ("generated" in positions and slot >= len(ids[n]))

    assert_as_alone(result, model, ids, is_pushed)


def test_a_model_that_reads_its_padding_gets_none():
    model = tiny_model()
    expected = sweep(model).generations

    def ignore_mask(_, args, kwargs):
        return args, kwargs | {"attention_mask": None}

    with model.transformer.register_forward_pre_hook(ignore_mask, with_kwargs=True):
        assert list(sweep(model).generations.text) == list(expected.text)


def test_every_cell_has_the_same_draws_and_they_follow_the_model():
    model, state = tiny_model(), torch.get_rng_state()
    options = {"strengths": [1e-7], "temperature": 1.0}
    texts = sweep(model, PROMPTS * 2, **options).generations
    assert (texts.groupby("prompt_id").text.nunique() == 1).all() and texts.text.nunique() == 6
    assert (texts.groupby("prompt").held_out.nunique() == 1).all()
    assert list(sweep(model, PROMPTS * 2, memory_mb=0.3, **options).generations.text) == list(
        texts.text
    )
    assert torch.equal(state, torch.get_rng_state())
    options = {"states": [1], "strengths": [1], "temperature": 0.4, "max_new_tokens": 2}
    many = sweep(model, PROMPTS[:1] * 300, **options).tokens.query("generation < 300 and step == 0")
    logits = model(torch.tensor([TOKENIZER.encode(PROMPTS[0])])).logits[0, -1].detach()
    chance, top = (logits / 0.4).softmax(0).max(0)
    assert (many.token_id == int(top)).mean() == pytest.approx(float(chance), abs=0.08)


def test_an_interrupted_sweep_resumes_and_a_failing_score_loses_no_text(tmp_path, monkeypatch):
    model, own, calls = tiny_model(), SteeredGenerator.generate, []
    expected, options = sweep(model), {"checkpoint": tmp_path, "memory_mb": 0.3}

    def interrupted(generator, rows):
        calls.append(rows)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return own(generator, rows)

    monkeypatch.setattr(SteeredGenerator, "generate", interrupted)
    with pytest.raises(KeyboardInterrupt):
        sweep(model, **options)
    with pytest.warns(lt.LenstapWarning, match="score failed.*ZeroDivisionError"):
        partly = sweep(model, score=lambda text: 1 / (len(text) % 2), **options).generations
    assert list(partly.text) == list(expected.generations.text)
    assert list(partly.score.isna()) == [len(text) % 2 == 0 for text in partly.text]
    assert sum(map(len, calls)) == 27 + len(calls[2])
    calls.clear()
    pd.testing.assert_frame_equal(sweep(model, **options).curve, expected.curve, atol=1e-4)
    with pytest.warns(lt.LenstapWarning, match="failed on 30 of 30"):
        unscored = sweep(model, score=lambda text: None, **options)
    assert not calls and unscored.chosen is None
    assert "failed on every text" in lt.save(unscored, tmp_path / "out").read_text()
    with pytest.raises(KeyboardInterrupt):  # Another vector is generated afresh.
        sweep(model, vector=VECTOR.roll(1), **options)


def test_two_ranks_each_generate_a_part_and_get_the_whole(tmp_path, monkeypatch):
    model, own, rows = tiny_model(), SteeredGenerator.generate, []
    options = {"memory_mb": 0.3, "temperature": 0.7}
    expected = sweep(model, **options)
    monkeypatch.setattr(SteeredGenerator, "generate", lambda g, r: rows.extend(r) or own(g, r))

    def check(_):
        pd.testing.assert_frame_equal(
            sweep(model, split_ranks=True, **options).tokens, expected.tokens
        )
        assert 0 < len(rows) < 27

    launch({"split": check}, 2, tmp_path)("split")


def test_a_planted_behaviour_is_chosen_and_its_opposite_is_not():
    """The last coordinate of the final state raises half of the vocabulary, and nothing else."""
    model = tiny_model("llama", tie_word_embeddings=False)
    model.model.norm.weight.data[-1] = 0
    model.lm_head.weight.data[:, -1] = torch.arange(VOCAB) % 2
    tokenizer = tiny_tokenizer()
    tokenizer.decode = lambda ids, **_: "".join(str(token % 2) for token in ids)
    options = {"tokenizer": tokenizer, "states": [-1], "strengths": [0.01, 3], "max_new_tokens": 8}
    prompts, vector = [[n, n + 1] for n in range(1, 21)], torch.eye(WIDTH)[-1]
    options["score"] = lambda text: text.count("1") / len(text)
    result = lt.steering_sweep(model, vector, prompts, **options)
    assert (
        result.chosen == (model.config.num_hidden_layers + 1, 3) and result.choice.prompts[0] == 10
    )
    assert lt.steering_sweep(model, -vector, prompts, **options).chosen is None


def planted_page(cells, *, prompts=16, only_choosing=False):
    """Each strength has its gain in score, random gain, loss and share of different tokens."""
    rows, noise = [], np.random.default_rng(0)
    for n in range(prompts):
        settings = [(0.0, "none", 0, 2.0, 0.9)]
        for strength, (gain, random_gain, *cost) in cells.items():
            gain *= not (only_choosing and n % 2)
            settings += [
                (strength, "given", gain, *cost),
                (strength, "random", random_gain, 2, 0.9),
            ]
        rows += [
            {"state": 3, "strength": strength, "direction": name, "prompt_id": n, "prompt": f"p{n}"}
            | {"text": f"{name} {n}", "score": gain + noise.normal(0, 0.01), "loss": loss}
            | {"distinct": distinct, "held_out": n % 2 == 1}
            for strength, name, gain, loss, distinct in settings
        ]
    table = pd.DataFrame(rows)
    means = choice.by_prompt(table, table.prompt_id)
    tables = {"curve": choice.curve(means, 1, 0), "choice": choice.choice(means, 1, 0)}
    return draw_page("steering", tables | {"generations": table}, {"max_loss_rise": 1}, ())


GOOD, GARBLED, LOOP = (0.5, 0, 2.5, 0.9), (0.9, 0, 5, 0.9), (0.9, 0, 0.5, 0.2)
NONE_WORKS = "No setting was found to work without damage"


@pytest.mark.parametrize(
    ("cells", "options", "sentences"),
    [
        ({0.5: (0.2, 0, 2, 0.9), 1: GOOD}, {}, ["strength 1 works without damage. On 8 prompts"]),
        ({1: GOOD, 2: GARBLED}, {}, ["strength 1 works", "2 raises the score, but damages"]),
        ({2: GARBLED}, {}, [NONE_WORKS, "but damages"]),
        ({1: (0, 0, 2, 0.9), 2: LOOP}, {}, [NONE_WORKS, "1 does not clearly raise", "but damages"]),
        ({1: (0.5, 0.5, 2, 0.9)}, {}, [NONE_WORKS, "not clearly more than a random"]),
        ({1: (-0.5, -0.9, 2, 0.9)}, {}, [NONE_WORKS, "does not clearly raise"]),
        ({1: GOOD}, {"only_choosing": True}, [NONE_WORKS, "does not clearly raise"]),
        ({1: GOOD}, {"prompts": 11}, ["No setting could be tested"]),
        ({1: GOOD}, {"prompts": 1}, ["No setting could be tested"]),
    ],
)
def test_the_report_says_what_was_planted(cells, options, sentences):
    page = planted_page(cells, **options)
    assert all(part in found for part, found in zip(sentences, page.findings, strict=True))
    assert set(page.tables[1].frame.direction) == {"unsteered", "steered", "random direction"}


def test_what_cannot_be_swept_says_why():
    model = tiny_model()
    for cause, options in {
        "score must be a function": {"score": "A"},
        "other than 0": {"strengths": [0]},
        "finite number": {"strengths": [float("nan")]},
        "temperature": {"temperature": -1},
        "context length": {"max_new_tokens": 500},
        "positions names 'subject'": {"positions": "subject"},
        "a vector's state": {"states": None},
        "state 2 has no direction": {"vector": {1: VECTOR}},
    }.items():
        with pytest.raises(lt.InputError, match=cause):
            sweep(model, **options)
    with pytest.warns(lt.LenstapWarning, match="missed a row"):
        sweep(model, max_new_tokens=1)


@pytest.mark.cuda
def test_a_gpu_gives_the_cpus_texts():
    on_cpu, on_gpu = (sweep(tiny_model().to(d), temperature=0.5) for d in ("cpu", "cuda"))
    pd.testing.assert_frame_equal(on_cpu.tokens, on_gpu.tokens, atol=1e-3)


@pytest.mark.pretrained
def test_distilgpt2_is_steered_to_capitals_by_true_labels_alone():
    model, curves = lt.load_model(capitals.NAME), []
    for step in capitals.true_and_shuffled(model, 3):
        options = {"score": capitals.capitals, "strengths": [2], "max_new_tokens": 8}
        result = lt.steering_sweep(model, {3: step}, capitals.PROMPTS[:4], **options)
        curves.append(result.curve.iloc[1])
    assert curves[0].score > 0.5 and max(curves[0].random_score, curves[1].score) < 0.2
