"""The kinds of input, each as a user gives it to lenstap and as the model itself takes it.

To add one, write a function from a `Model` and some texts to `Given`, and list it in `INPUTS`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial

import torch

from tests.models import tiny_tokenizer, tiny_wordpiece
from tests.multimodal import with_picture

# They differ in length, and each has the token that turns an activated LoRA on.
FRAMES = (
    "The {} looked light in the day",
    "The {} felt light",
    "The {} light will lead",
    "The {} and the light team",
    "The {} approved a light loan",
    "The {} of light",
)
#: One token each, so a clean text and its corrupt twin are equally long.
CLEAN, CORRUPT = "bank", "lead"
_TEMPLATE = (
    "{% for turn in messages %}{{ turn.role[0] }}:{{ turn.content }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


@cache
def tokenizer_of(model):
    return tiny_wordpiece() if model.encoder else tiny_tokenizer(chat_template=_TEMPLATE)


def texts_of(model, word, count):
    ending = " [MASK] day" if model.predicts == "mask" else ""
    return [frame.format(word) + ending for frame in FRAMES[:count]]


@dataclass(frozen=True, eq=False)
class Given:
    #: Each prompt as lenstap gets it, and all of them at once.
    each: list
    together: object
    #: The inputs of each prompt's own forward, without padding.
    alone: list
    #: The same where the prompts are a corpus, if that differs.
    as_corpus: list | None = None
    #: The side on which the user's own batch is padded.
    side: str = "right"
    #: Prompts with a named span that holds the changed word or picture, and its name.
    spanned: object = None
    span: str = "subject"
    #: Options of `generate`, if the user calls that.
    generating: dict | None = None


def _encoded(model, *texts, **options):
    options = {"return_token_type_ids": False} | options
    return tokenizer_of(model)(*texts, return_tensors="pt", **options)


def text(model, texts):
    spanned = [
        {"start": first, "subject": f" {second}", "rest": f" {rest}"}
        for first, second, rest in (one.split(" ", 2) for one in texts)
    ]
    return Given(texts, texts, [_encoded(model, one) for one in texts], spanned=spanned)


def padded_ids(side, model, texts):
    alone = [_encoded(model, one) for one in texts]
    together = _encoded(model, texts, padding=True, padding_side=side)
    return Given([one.input_ids[0].tolist() for one in alone], together, alone, side=side)


def sentence_pairs(model, texts):
    firsts, types = ["the river"] * len(texts), {"return_token_type_ids": True}
    alone = [_encoded(model, *pair, **types) for pair in zip(firsts, texts, strict=True)]
    return Given(alone, _encoded(model, firsts, texts, padding=True, **types), alone)


def chats(reply, model, texts):
    ending = [{"role": "assistant", "content": reply}] if reply else []
    each = [[{"role": "user", "content": one}, *ending] for one in texts]

    def encoded(**options):
        render = partial(tokenizer_of(model).apply_chat_template, tokenize=False, **options)
        return [_encoded(model, render(chat)) for chat in each]

    asked = encoded(continue_final_message=True) if reply else encoded(add_generation_prompt=True)
    asked = encoded() if model.predicts == "classes" else asked  # It scores a finished chat.
    return Given(each, each, asked, as_corpus=encoded(), spanned=each, span="user")


def pictures(model, texts):
    """Each prompt has a picture of its own."""
    ids = [tokenizer_of(model).encode(one) for one in texts]
    each = [with_picture(model.pictures, (5, 6), one, seed=sum(one)) for one in ids]
    return Given(each, each, each, spanned=each, span="image")


def generation(prompts, model, texts, **options):
    options |= {"max_new_tokens": 3, "min_new_tokens": 3, "pad_token_id": 0, "do_sample": False}
    return replace(prompts(model, texts), side="left", generating=options)


def batch_of(given):
    """The user's own padded batch."""
    width = max(one["input_ids"].shape[1] for one in given.alone)

    def padded(value):
        missing = width - value.shape[1]
        sides = (missing, 0) if given.side == "left" else (0, missing)
        return torch.nn.functional.pad(value, sides)

    def joined(name):
        is_per_token = given.alone[0][name].shape == given.alone[0]["input_ids"].shape
        return torch.cat([padded(one[name]) if is_per_token else one[name] for one in given.alone])

    return {name: joined(name) for name in given.alone[0]}


@dataclass(frozen=True)
class Input:
    make: Callable
    #: Whether the model itself takes it.
    suits: Callable = lambda model: True
    #: Whether it is a call of the user's own, and nothing that a study could be given.
    is_call: bool = False


def _generates(model):
    return model.predicts == "next" and not model.bare


def _generates_uncached(model):
    return _generates(model) and not model.learned_tokens  # PEFT counts on the cache.


def _sees(model):
    return model.pictures is not None


def _chats(model):
    return not model.encoder


INPUTS = {
    "text": Input(text),
    "ids padded on the right": Input(partial(padded_ids, "right")),
    "ids padded on the left": Input(partial(padded_ids, "left")),
    "sentence pairs": Input(sentence_pairs, lambda model: model.segments),
    "open chats": Input(partial(chats, None), _chats),
    "chats that end in the assistant": Input(partial(chats, "The river"), _chats),
    "pictures": Input(pictures, _sees),
    "generate": Input(partial(generation, text), _generates, is_call=True),
    "generate without a cache": Input(
        partial(generation, text, use_cache=False), _generates_uncached, is_call=True
    ),
    "generate from pictures": Input(partial(generation, pictures), _sees, is_call=True),
}
