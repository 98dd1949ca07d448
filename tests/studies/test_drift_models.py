"""Drift on encoders, hand-written models and texts without a word."""

import numpy as np
import pandas as pd
import pytest
import torch

import lenstap as lt
from tests.models import (
    ENCODERS,
    HEADS,
    LAYERS,
    WIDTH,
    tiny_adapted,
    tiny_model,
    tiny_tokenizer,
    tiny_wordpiece,
    with_activated_lora,
)
from tests.studies.test_drift import CONTEXTS, cos, run

#: The clue follows the word, and "zq" has two pieces.
LATE = [
    lt.WordInContext(f"the zq {clue} {more}", "zq", clue, f"{clue} {more}")
    for clue in ("river", "loan")
    for more in ("felt light", "looked", "in the day", "will lead", "approved")
]


def encoded(model, text):
    """[hidden states, tokens, d], between [CLS] and [SEP]."""
    token_ids = tiny_wordpiece()(text, return_tensors="pt").input_ids
    with torch.no_grad():
        return torch.cat(model(token_ids, output_hidden_states=True).hidden_states).double().numpy()


def drift(model, contexts=LATE, **options):
    return lt.drift(model, contexts, tokenizer=tiny_wordpiece(), permutations=9, **options)


@pytest.mark.parametrize("family", ENCODERS)
def test_an_encoder_reads_what_follows_the_word(family):
    model = tiny_model(family)
    result = drift(model, pooling="mean")
    hidden = {context.id: encoded(model, context.text) for context in LATE}
    for row in result.context.query("id_a == 'river looked'").itertuples():
        a, b = (hidden[name][min(row.state, LAYERS), 2:4].mean(0) for name in (row.id_a, row.id_b))
        assert row.context == pytest.approx(cos(a, b), abs=1e-5)
    assert result.context.query("state > 0")["context"].max() < 0.999
    assert result.baseline["n"][0] == sum(states.shape[1] - 4 for states in hidden.values())
    assert set(result.sources.query("in_word")["position"]) == {2, 3}
    assert result.sources["position"].max() > 3
    said = " ".join(result.caveats)
    assert "agree up to" not in said and "does not predict the next token" in said
    assert result.lens is result.next_tokens is None


def test_a_head_of_an_encoder_is_followed_through_both_norms():
    """Zeroing a head with the norms' scales frozen changes the block's output by its write."""
    model, context, width = tiny_model("bert"), LATE[0], WIDTH // HEADS
    block, seen = model.bert.encoder.layer[1], {}
    first, second = block.attention.output.LayerNorm, block.output.LayerNorm
    for module in (block.attention.output.dense, first, second):
        module.register_forward_pre_hook(lambda m, args: seen.update({m: args[0][0, 3].double()}))
    before, after = torch.tensor(encoded(model, context.text)[1:3, 3])
    mixer = block.attention.output.dense
    write = mixer.weight[:, 2 * width : 3 * width].double() @ seen[mixer][2 * width : 3 * width]
    for norm in (first, second):
        write = (write - write.mean()) / seen[norm].std(correction=0) * norm.weight
    embedding = model.get_input_embeddings().weight[tiny_wordpiece().encode(context.text)[3]]
    a, b, both = before.norm(), after.norm(), before + after
    turned = ((a + b) * write - both * (both @ write) / (a + b)) / (2 * a * b)
    expected = turned @ embedding.double() / embedding.norm()
    share = drift(model, [context]).attribution.query("layer == 1 and head == 2")["identity"]
    assert share.item() == pytest.approx(expected.item(), abs=1e-6) and abs(share.item()) > 1e-4


def test_the_four_state_score_sums_transformers_last_four_hidden_states():
    model = tiny_model("bert", num_hidden_layers=5)
    words = [
        "river",
        "loan",
        "felt",
        "light",
        "looked",
        "day",
        "will",
        "lead",
        "approved",
        "team",
        "color",
        "pipes",
    ]
    rows = [
        {"text": f"the bank {a} {b}", "word": "bank", "sense": "xy"[i % 2], "split": split}
        for i, a in enumerate(words)
        for b, split in (("in", "train"), ("of", "test"), ("she to", "test"))
    ]
    table = pd.DataFrame(rows)
    summed = np.array([encoded(model, text)[-4:, 2].sum(0) for text in table.text])
    train = table.split == "train"
    means = {sense: summed[train & (table.sense == sense)].mean(0) for sense in "xy"}
    chosen = [max(means, key=lambda sense: cos(means[sense], v)) for v in summed[~train]]
    found = drift(model, table, detail=0).neighbour_accuracy["four_state_accuracy"]
    assert list(found[-2:]) == [pytest.approx((table.sense[~train] == chosen).mean())] * 2


def test_an_activated_adapter_is_switched_on_by_the_whole_text():
    """PEFT starts it at the last " light", so in the first text it is still off at the word."""
    tokenizer = tiny_tokenizer()
    model = with_activated_lora(tiny_model("llama"), tokenizer(" light")["input_ids"])
    texts = ["The color looked light in the light of day", "The suitcase felt light in the day"]
    contexts = [lt.WordInContext(text, "light", occurrence=1) for text in texts]
    result = run(model, contexts)
    with torch.no_grad():
        outputs = [
            model(**tokenizer(t, return_tensors="pt"), output_hidden_states=True) for t in texts
        ]
    a, b = (output.hidden_states[-1][0, 3] for output in outputs)
    assert result.context["context"].iloc[-1] == pytest.approx(cos(a, b), abs=1e-5)
    likeliest = [output.logits[0, 3].softmax(-1).max().item() for output in outputs]
    assert list(result.next_tokens.query("rank == 1")["probability"]) == pytest.approx(
        likeliest, abs=1e-5
    )
    assert "head" not in set(result.attribution["component"])


def test_a_hand_written_model():
    mine = tiny_adapted()
    result = run(mine)
    token_ids = torch.tensor([tiny_tokenizer().encode("The suitcase felt light")])
    top = mine.module(token_ids)[0][0, -1].softmax(-1).topk(5)
    rows = result.next_tokens.query("id == 'c0'")
    assert list(rows["token_id"]) == top.indices.tolist()
    np.testing.assert_allclose(rows["probability"], top.values.detach(), atol=1e-6)
    shares = result.attribution.groupby("component")["identity"].agg(lambda v: v.abs().max())
    assert shares["other"] < 1e-6 < shares["head"]


def test_logits_that_the_head_does_not_give_are_left_out():
    model = tiny_model()
    model.lm_head.register_forward_hook(lambda _, __, logits: logits.flip(-1))
    result = run(model)
    assert result.lens is result.next_tokens is None
    assert "more than its head" in " ".join(result.caveats)


def test_labelled_texts_are_read_at_their_last_token(tmp_path):
    texts = [context.text[: context.start + 5] for context in CONTEXTS[:5]]
    rows = pd.DataFrame({"statement": texts, "label": [c.sense for c in CONTEXTS[:5]]})
    result = run(tiny_model(), rows, columns={"text": "statement"})
    expected = run(tiny_model(), CONTEXTS[:5])
    np.testing.assert_allclose(
        result.separation["separation"], expected.separation["separation"], atol=1e-6
    )
    lt.save(result, tmp_path / "out")
    text = (tmp_path / "out" / "report.html").read_text().split("<h2")[:2]
    assert "label" in "".join(text) and "sense" not in "".join([*text, *result.caveats])


@pytest.mark.cuda
def test_an_encoder_on_the_default_device():
    expected = drift(tiny_model("bert"), LATE[3:7])
    model = tiny_model("bert").cuda()
    with torch.device("cuda"):
        found = drift(model, LATE[3:7])
    for name in ("identity", "attribution", "sources"):
        pd.testing.assert_frame_equal(found.tables[name], expected.tables[name], atol=1e-4)
