"""Finding a word with a tokenizer alone, where a test has no model."""

from lenstap.instrument.text import words
from lenstap.instrument.text.encoding import encode_with_offsets
from lenstap.instrument.text.prompts import Prompt
from lenstap.studies.contexts import Target


def locate(tokenizer, context, **options):
    encoded = encode_with_offsets(tokenizer, context.chat or context.text, **options)
    first, last, _ = words.locate(context, encoded, tokenizer)
    return Target(context, Prompt(tuple(encoded.token_ids)), first, last)
