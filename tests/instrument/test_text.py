"""Text to tokens and back, on the three families of tokenizers."""

import json
import warnings

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, normalizers, trainers
from tokenizers.pre_tokenizers import Metaspace
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

import lenstap as lt
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.text.batching import collate
from lenstap.instrument.text.chat import as_chat
from lenstap.instrument.text.encoding import encode, encode_after, spell
from lenstap.instrument.text.loading import local_tokenizer, tokenizer_for
from lenstap.instrument.text.prompts import Prompt, Prompts
from lenstap.instrument.text.stream import token_batches
from lenstap.readers.contexts import as_contexts
from tests.models import CONTEXT, VOCAB, save_tiny, tiny_model, tiny_tokenizer, tiny_wordpiece
from tests.words import locate

TEMPLATE = (
    "light mode<|endoftext|>{% for m in messages %}{{ m.role }}: {{ m.content | trim }}"
    "<|endoftext|>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
TURNS = [
    {"role": "user", "content": "  The color"},
    {"role": "assistant", "content": "It looked light"},
    {"role": "user", "content": "The bank"},
]


@pytest.fixture(scope="module")
def sentencepiece():
    """As Llama 2's: a word-start mark before every text, and bytes for what it lacks."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = Metaspace()
    trained.train_from_iterator(
        ["the bank felt light in day 4 2, s"] * 2, trainers.BpeTrainer(show_progress=False)
    )
    learned = json.loads(trained.to_str())["model"]
    pieces = [*learned["vocab"], *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    raw = Tokenizer(models.BPE(vocabulary, list(map(tuple, learned["merges"])), byte_fallback=True))
    raw.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    raw.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    return PreTrainedTokenizerFast(tokenizer_object=raw)


def prompts_for(tokenizer, family="gpt2", bos=None):
    model = tiny_model(family)
    return Prompts(model, Anatomy.of(model), tokenizer, bos)


def rows_of(batches):
    return [row for batch in batches for row in batch.token_ids.tolist()]


@pytest.mark.parametrize(
    ("before", "text", "pieces"),
    [
        ("the bank felt", " light", ["▁light"]),
        ("", " light", ["▁light"]),
        ("day 4", "2", ["2"]),
        ("the bank", ", in", [",", "▁in"]),
    ],
)
def test_what_follows_a_text_gets_no_word_start_mark(sentencepiece, before, text, pieces):
    assert sentencepiece.tokenize(text) != pieces
    assert sentencepiece.convert_ids_to_tokens(encode_after(sentencepiece, before, text)) == pieces
    answer = prompts_for(sentencepiece).answer(before or None, text, "it")
    assert sentencepiece.convert_ids_to_tokens(answer) == pieces


def test_an_answer_that_would_merge_with_its_prompt_keeps_its_own_tokens(tokenizer):
    assert len(tokenizer.encode(" bank")) == 1
    assert encode_after(tokenizer, "the b", "ank") == tokenizer.encode("ank")
    with pytest.raises(lt.InputError, match=r"one token, but .* \[' light', ' bank'\]"):
        prompts_for(tokenizer).token(" light bank", "it")


def test_labels_keep_spaces_and_tell_bytes_apart(sentencepiece, tokenizer):
    for own in (sentencepiece, tokenizer):
        labels = spell(own, torch.tensor(encode_after(own, "the", " light山")))
        assert labels == [" light", r"\xe5", r"\xb1", r"\xb1"]
    assert spell(tokenizer, [0, 9999]) == ["<|endoftext|>", "<9999>"]


@pytest.mark.parametrize("bos", [False, True])
def test_spans_are_encoded_as_one_text(tokenizer, bos):
    spans = {"start": "The", "none": "", "cut": " li", "subject": "ght bank", "end": " approved"}
    (prompt,) = prompts_for(tokenizer, bos=bos).read_all(spans, "clean")
    assert list(prompt.token_ids) == [0] * bos + tokenizer.encode("The light bank approved")
    spelled = [tokenizer.decode([prompt.token_ids[i] for i in at]) for at in prompt.spans.values()]
    assert spelled == ["The", "", "", " light bank", " approved"]


def test_spans_of_token_ids(tokenizer):
    prompts = prompts_for(tokenizer)
    prompt = prompts.read({"a": [5, 6], "b": [], "c": torch.tensor([7])}, "clean")
    assert (prompt.token_ids, [*map(list, prompt.spans.values())]) == ((5, 6, 7), [[0, 1], [], [2]])
    with pytest.raises(lt.InputError, match="all texts or all lists"):
        prompts.read({"a": [5], "b": "x"}, "clean")


def test_an_encoder_gets_both_ends_and_a_causal_model_neither():
    tokenizer = tiny_wordpiece()
    prompts = prompts_for(tokenizer, "bert")
    prompt = prompts.read({"start": "the", "rest": " [MASK] bank"}, "clean")
    assert list(prompt.token_ids) == tokenizer("the [MASK] bank")["input_ids"]
    assert prompt.spans == {"start": (1,), "rest": (2, 3)}
    assert prompts.answer(prompt, "light", "it") == tokenizer.convert_tokens_to_ids(["light"])
    assert prompts.read("[CLS] the bank [SEP]", "it").digest == tokenizer("the bank")["input_ids"]
    assert len(prompts_for(tokenizer).read("the bank", "it")) == 2
    assert locate(tokenizer, lt.WordInContext("the bank"), bidirectional=True).last == 2
    batches = token_batches(["the river bank light"], tokenizer, length=4, bidirectional=True)
    assert rows_of(batches) == tokenizer(["the river", "bank light"])["input_ids"]
    cut = token_batches(["the river bank"], tokenizer, length=9, max_tokens=3, bidirectional=True)
    assert rows_of(cut) == [tokenizer("the")["input_ids"]]


def test_chats_go_through_the_template_in_prompts_contexts_and_corpora():
    tokenizer = tiny_tokenizer(chat_template=TEMPLATE)
    asked = tokenizer.apply_chat_template(TURNS, add_generation_prompt=True)["input_ids"]
    who = {"user": "human", "assistant": "gpt"}
    shared = {"conversations": [{"from": who[t["role"]], "value": t["content"]} for t in TURNS]}
    for given in (TURNS, [TURNS], shared, [{"messages": TURNS}]):
        assert [p.digest for p in prompts_for(tokenizer).read_all(given, "clean")] == [asked]

    (marked,) = as_contexts([{"messages": TURNS, "word": "light"}])
    target = locate(tokenizer, marked)
    assert list(target.token_ids) == asked
    assert tokenizer.decode(target.through_word).endswith("assistant: It looked light")
    assert locate(tokenizer, as_contexts([shared])[0]).last == len(asked) - 1

    batches = token_batches([as_chat(shared)], tokenizer, length=CONTEXT)
    assert rows_of(batches) == [tokenizer.apply_chat_template(TURNS)["input_ids"]]
    with pytest.raises(lt.InputError, match="no chat template"):
        encode(tiny_tokenizer(), as_chat(TURNS))


def test_joined_texts_have_the_tokens_of_their_file(sentencepiece):
    lines, options = ["the bank", "", "light in day", " felt"], {"length": 99, "concatenate": True}
    whole = sentencepiece.encode("".join(f"{line}\n" for line in lines))
    assert rows_of(token_batches(lines, sentencepiece, **options)) == [whole]
    as_begun = [token for line in lines if line for token in sentencepiece.encode(f"{line}\n")]
    assert rows_of(token_batches(lines, sentencepiece, format_1_joining=True, **options)) == [
        as_begun
    ]


def test_a_clipped_text_has_one_row(tokenizer):
    texts, options = [" light bank lead", "", " bank"], {"length": 3, "bos": True}
    light, bank, lead = tokenizer.encode(texts[0])
    (start,) = token_batches(texts, tokenizer, clip="start", **options)
    (end,) = token_batches(texts, tokenizer, clip="end", **options)
    assert (start.token_ids[0].tolist(), start.text, start.n_clipped) == (
        [0, light, bank],
        (0, 1),
        1,
    )
    assert (end.token_ids[0].tolist(), end.offset) == ([0, bank, lead], (1, 0))


def test_a_stored_tokenizer_is_named_once_the_model_has_outgrown_it(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(save_tiny(tmp_path / "model"))
    with warnings.catch_warnings(action="error", category=lt.LenstapWarning):
        assert len(tokenizer_for(model)) < VOCAB
    model.resize_token_embeddings(VOCAB + 1, mean_resizing=False)
    with pytest.warns(lt.LenstapWarning, match=f"{VOCAB + 1} embeddings, but had {VOCAB}"):
        tokenizer_for(model)
    model.save_pretrained(tmp_path / "bare")
    assert local_tokenizer(str(tmp_path / "bare")) is None


@pytest.mark.cuda
def test_batches_reach_a_gpu_in_few_widths_and_without_a_wait():
    anatomy, widths = Anatomy.of(tiny_model(max_position_embeddings=100).cuda()), set()
    torch.cuda.set_sync_debug_mode("error")
    try:
        padded = [
            collate(anatomy, [Prompt((7,) * n), Prompt((9,))]).values() for n in range(1, 101)
        ]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for length, (token_ids, mask) in enumerate(padded, 1):
        assert token_ids[mask.bool()].tolist() == [7] * length + [9]
        assert token_ids.is_cuda and length <= token_ids.shape[1] <= max(length + 7, 1.25 * length)
        widths.add(token_ids.shape[1])
    assert len(widths) <= 11 and max(widths) == 100
