"""Labelled contexts as a model reads them: words among other inputs, classes and groups."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from transformers import AutoProcessor

import lenstap as lt
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.readers.contexts import as_contexts
from lenstap.studies.contexts import ContextReader, independent_groups
from tests.models import tiny_model, tiny_tokenizer, tiny_wordpiece
from tests.multimodal import tiny_llava_and_processor, tiny_multimodal, with_picture

_ADDRESS = "http://localhost/red.png"
FILLERS = ["the", "suitcase", "felt", "color", "looked", "team", "river", "loan"]
BRIEF = {"states": [1], "detail": False, "folds": 2, "placebos": False}


def located(model, tokenizer, rows):
    return ContextReader(model, Anatomy.of(model), tokenizer, None).locate_all(as_contexts(rows))[1]


@pytest.mark.parametrize("as_column", [False, True])
@pytest.mark.parametrize(("occurrence", "position"), [(1, 2), (2, 5)])
def test_a_word_is_found_in_either_text_of_a_pair(as_column, occurrence, position):
    tokenizer, pair = tiny_wordpiece(), ("the bank", "river bank loan")
    tokenizer.model_input_names = ["input_ids", "token_type_ids", "attention_mask"]
    texts = {"text": pair[0], "text_pair": pair[1]} if as_column else {"text": pair}
    row = texts | {"word": "bank", "occurrence": occurrence}
    [target] = located(tiny_model("bert"), tokenizer, [row])
    own = tokenizer(*pair)
    assert (target.first, target.last) == (position, position)
    assert list(target.token_ids) == own.input_ids
    assert list(target.prompt.per_token["token_type_ids"]) == own.token_type_ids


@pytest.mark.pretrained
def test_a_word_is_found_on_either_side_of_a_picture():
    from PIL import Image

    processor = AutoProcessor.from_pretrained("HuggingFaceTB/SmolVLM-256M-Instruct")
    processor.image_processor.do_image_splitting = False
    model = tiny_multimodal(vocab_size=len(processor.tokenizer), max_position_embeddings=256)
    model.config.image_token_id = processor.image_token_id
    parts = [
        {"type": "text", "text": "A bat."},
        {"type": "image", "image": Image.new("RGB", (32, 32), "red")},
        {"type": "text", "text": "Is this bat red?"},
    ]
    rows = [
        {"text": [{"role": "user", "content": parts}], "word": "bat", "occurrence": n}
        for n in (1, 2)
    ]
    before, after = located(model, processor, rows)
    bats = [n for n, i in enumerate(after.token_ids) if processor.tokenizer.decode(i) == " bat"]
    assert [before.last, after.last] == bats
    assert before.last < min(after.prompt.spans["image"]) < after.last
    assert before.cut() == before and len(after.cut().prompt) == after.last + 1


def with_pictures(*sources):
    """A row whose word stands after the first picture. A data set fills absent keys with None."""
    first, *others = ({"type": "image", "text": None, "image": None, **own} for own in sources)
    parts = [first, {"type": "text", "text": "The bank."}, *others]
    return {"messages": [{"role": "user", "content": parts}], "word": "bank"}


def test_a_word_is_found_between_pictures_that_lie_beside_their_table(tmp_path):
    image = pytest.importorskip("PIL.Image")
    model, processor = tiny_llava_and_processor()
    image.new("RGB", (9, 9), "red").save(tmp_path / "red.png")
    row = with_pictures({"path": "red.png"}, {"url": "red.png"})
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    [target] = located(model, processor, tmp_path / "rows.jsonl")
    assert processor.tokenizer.decode(target.token_ids[target.first : target.last + 1]) == " bank"
    slots = target.prompt.spans["image"]
    assert len(slots) == 8 and slots[3] < target.last < slots[4]


def test_the_input_hash_follows_what_a_picture_shows_and_not_its_name(tmp_path):
    image = pytest.importorskip("PIL.Image")
    model, processor = tiny_llava_and_processor()

    def input_hash(name, colour):
        image.new("RGB", (9, 9), colour).save(path := tmp_path / name)
        tracker = lt.DriftTracker(model, [with_pictures({"path": str(path)})], tokenizer=processor)
        path.unlink()
        tracker.measure(0)
        return tracker.result().manifest["input_hash"]

    assert input_hash("a.png", "red") == input_hash("b.png", "red") != input_hash("a.png", "blue")


def test_contexts_differ_by_all_that_is_given_beside_their_text():
    image = pytest.importorskip("PIL.Image")

    def records():
        rows = [with_pictures({"image": image.new("RGB", (9, 9), c)}) for c in ("red", "blue")]
        rows += [{"text": with_picture(seed=seed)} for seed in range(2)]
        rows += [{"input_ids": [5, 6], "token_type_ids": [0, last]} for last in range(2)]
        rows += [{"text": ("a", "b")}, {"text": as_contexts([{"text": ("a", "b")}])[0].text}]
        return [json.dumps(as_contexts([row]).records()) for row in rows]

    assert len(set(records())) == 8 and records() == records()


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        *(({key: _ADDRESS}, "is an address") for key in ("url", "path", "image", "base64")),
        ({"type": "image_url", "image_url": {"url": _ADDRESS}}, "is an address"),
        ({"image": [_ADDRESS]}, "one picture"),
        ({"path": "absent.png"}, "no picture 'absent.png'"),
    ],
)
def test_a_table_cannot_make_a_processor_fetch_a_picture(source, cause):
    """It is refused by the reader, which opens nothing."""
    with pytest.raises(lt.InputError, match=f"row 1: .*{cause}"):
        lt.read_contexts([with_pictures(source)])


def test_a_tracker_follows_a_vision_tower_that_is_trained():
    model, given = tiny_multimodal(), [with_picture(seed=seed) for seed in range(2)]
    tracker = lt.DriftTracker(model, [{"text": own} for own in given], tokenizer=tiny_tokenizer())
    for step in range(2):
        with torch.no_grad():
            model.model.connector.modality_projection.proj.weight.neg_()
            states = [model(**own, output_hidden_states=True).hidden_states[2] for own in given]
        expected = torch.cat(states)[:, -1].norm(dim=1).mean()
        assert tracker.measure(step)["norm"][2] == pytest.approx(float(expected), rel=1e-4)


@pytest.mark.parametrize("column", ["input_ids", "text"])
def test_a_tokenised_row_keeps_its_segments_and_loses_its_padding(column):
    row = {column: [5, 6, 7, 0], "attention_mask": [1, 1, 1, 0], "token_type_ids": [0, 0, 1, 0]}
    [target] = located(tiny_model(), None, [row | {"label": "a"}])
    assert (target.token_ids, target.last) == ((5, 6, 7), 2)
    assert target.prompt.per_token == {"token_type_ids": (0, 0, 1)}


def test_a_chat_keeps_its_roles():
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}:{{ m.content }}|{% endfor %}"
    chat = [{"role": "user", "content": "The color"}, {"role": "assistant", "content": "It felt"}]
    [target] = located(tiny_model(), tokenizer, [{"messages": chat, "label": "a"}])
    said = [target.token_ids[position] for position in target.prompt.spans["assistant"]]
    assert tokenizer.decode(said) == "It felt" and target.token_ids[target.last] == said[-1]


def test_pictures_tell_equal_tokens_apart_and_are_never_cut():
    rows = [{"text": with_picture(seed=n), "label": "ab"[n % 2]} for n in range(16)]
    options = {"contrast": {"a": 1, "b": 2}, "tokenizer": tiny_tokenizer(), **BRIEF}
    assert lt.causal(tiny_multimodal(), rows, **options).gaps.sets[0] == 8
    with pytest.raises(lt.InputError, match=r"image.*no window"):
        lt.causal(tiny_multimodal(), rows, window=4, **options)
    with pytest.raises(lt.InputError, match="no word can be marked"):
        as_contexts([rows[0] | {"word": "bat"}])


def test_token_ids_need_no_tokenizer():
    texts = [f"The {filler} {end}" for filler in FILLERS for end in ("bank", "lead")]
    rows, tokenizer = pd.DataFrame({"text": texts, "label": ["a", "b"] * 8}), tiny_tokenizer()
    options = {"contrast": {"a": 1, "b": 2}, **BRIEF}
    expected = lt.causal(tiny_model(), rows, tokenizer=tokenizer, **options).effects
    found = lt.causal(tiny_model(), rows.assign(text=tokenizer(texts).input_ids), **options).effects
    pd.testing.assert_frame_equal(found, expected)


@torch.no_grad()
def test_a_cross_encoders_one_score_is_a_readout():
    model = tiny_model("bert", head="ForSequenceClassification", num_labels=1)
    tokenizer = tiny_wordpiece()
    tokenizer.model_input_names = ["input_ids", "token_type_ids", "attention_mask"]
    rows = {
        f"{filler}-{end}": {"text": (filler, end), "label": end, "id": f"{filler}-{end}"}
        for filler in FILLERS
        for end in ("bank", "lead")
    }
    options = {"tokenizer": tokenizer, **BRIEF}
    result = lt.causal(model, list(rows.values()), contrast={"bank": 0, "lead": []}, **options)
    score = {
        name: float(model(**tokenizer(*row["text"], return_tensors="pt")).logits)
        for name, row in rows.items()
    }
    for pair in result.causal_pairs.itertuples():
        sign = 1 if pair.donor.endswith("bank") else -1
        expected = sign * (score[pair.donor] - score[pair.recipient])
        assert pair.contrast_gap == pytest.approx(expected, abs=1e-5)
    with pytest.raises(lt.InputError, match="one score"):
        lt.causal(model, list(rows.values()), contrast={"bank": 0, "lead": 0}, **options)


def sentences(count):
    words = np.random.default_rng(0).integers(0, 10_000, (count, 14))
    return [[f"w{n}" for n in own] for own in words]


def groups(texts, labels, group=None):
    texts = [" ".join(words) for words in texts]
    contexts = [
        lt.WordInContext(text, "bat", label, group=group and group(n))
        for n, (text, label) in enumerate(zip(texts, labels, strict=True))
    ]
    return list(independent_groups(contexts, texts))


def test_near_duplicates_of_one_label_are_grouped_and_templates_are_not():
    base = [[*words[:7], "bat", *words[7:]] for words in sentences(12)]
    copies = [["so", *base[0][1:]], [*base[1][:8], "then"], ["so", "a", *base[2][7:]]]
    labels = "ab" * 6
    assert groups([*base, *copies], labels + "aba")[12:] == [0, 1, 2]
    assert groups([*base, *copies], labels + "bab")[12:] == [12, 13, 14]
    assert groups([*base, *copies], labels + "aba", group=str)[12:] == [12, 13, 14]
    one_frame = [[f"x{n}", *base[0]] for n in range(4)]
    assert len(set(groups([*base[1:], *one_frame], "a" * 11 + "b" * 4))) == 15
