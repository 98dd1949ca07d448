import copy

import pytest
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer

from lenstap import InputError, WordInContext
from lenstap.instrument.text.encoding import encode, uses_bos
from tests.words import locate

END = "<|endoftext|>"


def with_template(tokenizer, template):
    tokenizer = copy.deepcopy(tokenizer)
    processor = TemplateProcessing(single=template, special_tokens=[(END, 0)])
    tokenizer.backend_tokenizer.post_processor = processor
    return tokenizer


@pytest.mark.parametrize("template", ["$A", f"{END} $A", f"$A {END}", f"{END} $A {END}"])
@pytest.mark.parametrize("bos", [None, True, False])
def test_bos_follows_the_tokenizer_unless_overruled_and_nothing_is_appended(
    tokenizer, template, bos
):
    plain = tokenizer.encode("The light")
    tokenizer = with_template(tokenizer, template)
    expected = template.startswith(END) if bos is None else bos
    assert uses_bos(tokenizer, bos) == expected
    assert encode(tokenizer, "The light", bos=bos) == [0] * expected + plain
    assert locate(tokenizer, WordInContext("The light", "light"), bos=bos).last == 1 + expected


@pytest.mark.parametrize("bos", [None, True, False])
def test_bos_is_never_doubled_and_an_inner_eos_stays(tokenizer, bos):
    text = f"{END}The{END} light"
    expected = tokenizer.encode(text)
    assert expected[0] == expected[2] == 0
    tokenizer = with_template(tokenizer, f"{END} $A")
    assert encode(tokenizer, text, bos=bos) == expected
    assert locate(tokenizer, WordInContext(text, "light"), bos=bos).last == 3


def test_asking_for_a_bos_that_does_not_exist(tokenizer):
    tokenizer.bos_token = None
    with pytest.raises(InputError, match="has none"):
        encode(tokenizer, "The light", bos=True)


@pytest.mark.pretrained
def test_real_tokenizers_add_no_bos():
    assert not uses_bos(AutoTokenizer.from_pretrained("openai-community/gpt2"), None)
    pythia = AutoTokenizer.from_pretrained("EleutherAI/pythia-160m")
    assert encode(pythia, "The suitcase felt surprisingly light")[4:] == [1708]
