import itertools
import random

import pytest
import torch

import lenstap as lt
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.text.encoding import encode
from lenstap.instrument.text.stream import token_batches
from tests.models import tiny_model

WORDS = ("light", "bank", "lead", "é", "river", "<|endoftext|>")
_RANDOM = random.Random(0)
TEXTS = [" ".join(_RANDOM.choices(WORDS, k=_RANDOM.randint(1, 30))) for _ in range(300)]


def rows_of(batches):
    """(text, offset, token ids), in the order of the corpus."""
    rows = []
    for batch in batches:
        for row, place in enumerate(zip(batch.text, batch.offset, strict=True)):
            length = None if batch.mask is None else int(batch.mask[row].sum())
            rows.append((*place, batch.token_ids[row, :length].tolist()))
    return sorted(rows)


@pytest.mark.parametrize("concatenate", [False, True])
def test_every_token_comes_once_and_its_row_says_from_where(tokenizer, concatenate):
    options = {"length": 16, "batch_tokens": 40, "concatenate": concatenate}
    batches = list(token_batches(TEXTS, tokenizer, **options))
    encoded, rows = (
        [encode(tokenizer, text + "\n" * concatenate) for text in TEXTS],
        rows_of(batches),
    )
    assert [token for *_, ids in rows for token in ids] == [*itertools.chain(*encoded)]
    for text, offset, ids in rows:
        rest = encoded[text][offset:]
        assert ids[: len(rest)] == rest[:16] and (concatenate or len(ids) <= len(rest))
    assert not concatenate or {len(ids) for *_, ids in rows[:-1]} == {16}
    assert [batch.number for batch in batches] == list(range(len(batches)))
    slots = [batch.token_ids.numel() for batch in batches]
    assert max(slots) <= 40 and sum(slots) < 1.05 * sum(batch.n_tokens for batch in batches)


def test_bos_starts_every_row_and_is_never_doubled(tokenizer):
    texts = ["<|endoftext|> light bank", " light bank lead"]
    light, bank, lead = encode(tokenizer, texts[1])
    assert rows_of(token_batches(texts, tokenizer, length=3, bos=True)) == [
        (0, 0, [0, light, bank]),
        (1, 0, [0, light, bank]),
        (1, 2, [0, lead]),
    ]
    with pytest.raises(lt.InputError, match="length"):
        token_batches(texts, tokenizer, length=1, bos=True)


def test_an_endless_corpus_streams_and_max_tokens_ends_it(tokenizer):
    assert next(token_batches(itertools.cycle(TEXTS), tokenizer, length=8, batch_tokens=8))
    batches = token_batches(itertools.cycle(TEXTS), tokenizer, length=8, max_tokens=101)
    expected = [token for text in TEXTS for token in encode(tokenizer, text)][:101]
    assert [token for *_, ids in rows_of(batches) for token in ids] == expected


@pytest.mark.parametrize(("dtype", "uses_onednn"), [(torch.float32, False), (torch.bfloat16, True)])
def test_ragged_batches_leave_no_kernel_behind_for_each_shape(tokenizer, dtype, uses_onednn):
    model, seen = tiny_model().to(dtype), []
    anatomy = Anatomy.of(model)
    model.transformer.h[0].register_forward_hook(
        lambda *_: seen.append(torch.backends.mkldnn.enabled)
    )
    next(token_batches(TEXTS, tokenizer, length=16)).run(anatomy)
    assert seen == [uses_onednn]
    assert torch.backends.mkldnn.enabled
