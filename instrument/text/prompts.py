"""The one way in for prompts: whatever the user gives becomes every input of the forward."""

import hashlib
import re
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import SequenceMatcher
from functools import cached_property
from itertools import accumulate, compress, pairwise
from operator import index
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from lenstap.core.errors import InputError, first_line, warn
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.running import parameters_of
from lenstap.instrument.text.chat import (
    CHAT_COLUMNS,
    Chat,
    as_chat,
    render_with_roles,
    template_options,
)
from lenstap.instrument.text.encoding import (
    Encoded,
    encode_after,
    encode_with_offsets,
    role_positions,
    spell,
    tokens_and_offsets,
    uses_bos,
)
from lenstap.instrument.text.loading import processor_for, tokenizer_for
from lenstap.instrument.text.words import BETWEEN_TEXTS

Spans = Mapping[str, tuple[int, ...]]

# Arguments of a forward that change no state.
_IDLE = ("input_ids", "attention_mask", "labels", "use_cache", "return_dict", "logits_to_keep")
_UNCARRIED = (
    *("inputs_embeds", "past_key_values", "mm_encoder_outputs", "adapter_names", "task_ids"),
    *("cu_seq_lens_q", "seq_idx", "is_causal", "encoder_hidden_states"),
)
#: What a data set calls its texts. A dict with one of these may be a row, and not spans.
_TEXT_COLUMNS = ("text", "sentence", "sentence1", "premise")


@dataclass(frozen=True, eq=False)
class Media:
    """The inputs that belong to a prompt as a whole, such as `pixel_values`, as a batch of one."""

    inputs: Mapping[str, Tensor]
    #: What each model's vision tower made of them. `collate` fills this in.
    merged: WeakKeyDictionary[nn.Module, Any] = field(default_factory=WeakKeyDictionary, repr=False)

    @cached_property
    def digest(self) -> str:
        hashed = hashlib.sha256()
        for name, value in sorted(self.inputs.items()):
            hashed.update(f"{name}{value.dtype}{tuple(value.shape)}".encode())
            hashed.update(value.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        return hashed.hexdigest()


@dataclass(frozen=True, eq=False)
class Prompt:
    """One unpadded input of a model. Two are equal if the model would be given the same."""

    token_ids: tuple[int, ...]
    #: Other inputs that have a value for each token, such as `token_type_ids`.
    per_token: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    media: Media | None = None
    #: Each named span's positions, rising. A role's span covers all of that role's turns.
    spans: Spans = field(default_factory=dict)
    #: As it was tokenised. None if the prompt was given as token ids.
    text: str | None = None
    #: Whether it was given as a dict of spans.
    in_parts: bool = False

    def __len__(self) -> int:
        return len(self.token_ids)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Prompt) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    @property
    def other_inputs(self) -> list[str]:
        """The names of its inputs beside the token ids."""
        return [*self.per_token, *(self.media.inputs if self.media else ())]

    @property
    def digest(self) -> list[Any]:
        """Plain values that tell it from any other prompt: its ids, then any other inputs."""
        others = [[name, list(values)] for name, values in sorted(self.per_token.items())]
        return [*self.token_ids, *others, *([self.media.digest] if self.media else [])]

    def extended(self, token_ids: Sequence[int]) -> "Prompt":
        """Followed by these tokens of text, such as an answer's."""
        return self.spliced(len(self), len(self), token_ids)

    def cut(self, length: int) -> "Prompt":
        """Its first tokens."""
        return self.spliced(min(length, len(self)), len(self))

    def spliced(self, start: int, stop: int, token_ids: Sequence[int] = ()) -> "Prompt":
        """With these tokens of text in place of those from `start` up to `stop`.

        The new tokens are in no span, and in the segment of the first that they replace or, at
        the end, of the last token.
        """
        if start == stop and not token_ids:
            return self
        image, added = set(self.spans.get("image", ())) if self.media else set(), len(token_ids)
        if image.intersection(range(start, stop)) or {start - 1, stop} <= image:
            raise InputError("this would cut into the tokens of a prompt's image")

        def moved(slots: Iterable[int]) -> tuple[int, ...]:
            kept = (slot for slot in slots if not start <= slot < stop)
            return tuple(slot if slot < start else slot + added + start - stop for slot in kept)

        def in_step(name: str, old: tuple[int, ...]) -> tuple[int, ...]:
            if name == "position_ids":
                first = old[start] if start < len(old) else old[-1] + 1
                later = (position + added + start - stop for position in old[stop:])
                return (*old[:start], *range(first, first + added), *later)
            segment = 0 if self.media else old[min(start, len(old) - 1)]
            return (*old[:start], *[segment] * added, *old[stop:])

        return Prompt(
            (*self.token_ids[:start], *token_ids, *self.token_ids[stop:]),
            {name: in_step(name, old) for name, old in self.per_token.items()},
            self.media,
            {name: moved(span) for name, span in self.spans.items()},
            in_parts=self.in_parts,
        )

    @cached_property
    def _identity(self) -> tuple[Any, ...]:
        others = tuple(sorted(self.per_token.items()))
        return tuple(self.token_ids), others, self.media and self.media.digest


class Prompts:
    """Reads prompts and answers for one model. It looks for a tokenizer only when it meets text.

    `tokenizer` may be a processor.
    """

    def __init__(
        self, model: Any, anatomy: Anatomy, tokenizer: Any = None, bos: bool | None = None
    ) -> None:
        self._model, self._anatomy, self._given, self._bos = model, anatomy, tokenizer, bos
        self._bidirectional = not anatomy.causal
        # A classifier or reward model was trained on finished texts, and reads their last token.
        self._closed = anatomy.predicts == "classes"
        #: Whether BOS was put before the prompts. Token ids are used as they are.
        self.added_bos = False

    @cached_property
    def tokenizer(self) -> Any:
        return tokenizer_for(self._model, self._given)

    def read_all(self, given: Any, name: str) -> list[Prompt]:
        """One prompt, or any collection of them. `name` is for errors: "clean", "the"."""
        if _is_encoded(given):
            return self._unpadded(given, "the input" if name == "the" else name)
        listed = _listed(_rows_of(given, name))
        if not isinstance(listed, list | str | Mapping | Chat | Prompt):
            raise InputError(f"{name} prompts must be texts, chats or token ids; got {given!r}")
        if isinstance(listed, list) and not listed:
            raise InputError(f"{name} prompts are an empty list; give at least one")
        several = isinstance(listed, list) and not isinstance(listed[0], int)
        if not several or as_chat(listed, pictures=True):
            listed = [listed]
        prompts = []
        for number, item in enumerate(listed, 1):
            called = f"{name} prompt {number}"
            rows = _is_encoded(item)
            prompts += self._unpadded(item, called) if rows else [self.read(item, called)]
        if all(isinstance(item, list) and isinstance(item[0], int) for item in listed):
            self._warn_of_padding(prompts, f"{name} prompts")
        return prompts

    def read(self, given: Any, name: str) -> Prompt:
        """A text, a pair of texts, a chat, ids, a tokenizer's output, or a dict of named spans."""
        if isinstance(given, Prompt):
            return given
        prompt = self.encode(given, name)[0]
        if prompt.text is not None:
            self.checked(prompt.token_ids, name)
        return prompt

    def encode(self, given: Any, name: str) -> tuple[Prompt, Encoded]:
        """As `read`, with each token's characters. A text may be longer than the model takes."""
        if _is_encoded(given):
            first, *others = self._unpadded(given, name)
            if others:
                raise InputError(f"{name} must be one prompt; got {1 + len(others)}")
            return _spelled(first)
        text = given if isinstance(given, str) else as_chat(given, pictures=True)
        if isinstance(text, Chat) and self.template(text) is not self.tokenizer:
            return self._through_processor(text, name)
        if text is not None:
            return self._from_text(text, name)
        if isinstance(given, Mapping) and given.keys() >= {"text", "text_pair"}:
            given = given["text"], given["text_pair"]
        if isinstance(given, Mapping):
            return self._from_spans(given, name)
        listed = _listed(given)
        if isinstance(listed, list) and [type(item) for item in listed] == [str, str]:
            return self._from_pair(*listed, name=name)
        is_batch_of_one = isinstance(listed, list) and list(map(type, listed)) == [list]
        return _spelled(self._from_ids(listed[0] if is_batch_of_one else listed, name))

    def template(self, chat: Chat) -> Any:
        """What writes this chat out. A multimodal model may keep its template in its processor."""
        own = getattr(self.tokenizer, "chat_template", None)
        is_enough = own and (getattr(self._given, "chat_template", None) or own) == own
        needs_processor = chat.pictures or (self._image_ids and not is_enough)
        return self._processor if needs_processor else self.tokenizer

    def answer(self, after: Prompt | str | None, given: Any, name: str) -> list[int]:
        """The tokens of an answer as they come after that prompt, or in place of its mask."""
        if not isinstance(given, str):
            listed = _listed(given)
            return self.checked(listed if isinstance(listed, list) else [listed], name)
        before = after.text if isinstance(after, Prompt) else after
        before = "" if self._bidirectional or before is None else before
        return self.checked(encode_after(self.tokenizer, before, given), name)

    def token(self, given: Any, name: str, after: Prompt | str | None = None) -> int:
        """An answer that must be one token."""
        token_ids = self.answer(after, given, name)
        if len(token_ids) != 1:
            pieces = [self.spell(token_id) for token_id in token_ids]
            raise InputError(
                f"{name} must be one token, but {given!r} is {pieces}; mind the leading space"
            )
        return token_ids[0]

    def checked(self, given: Any, name: str) -> list[int]:
        """Token ids that this model can take."""
        try:
            token_ids = [index(token_id) for token_id in given]
        except TypeError:
            raise InputError(f"{name} must be text or whole token ids; got {given!r}") from None
        size, limit = self._anatomy.vocab_size, self._anatomy.context_length
        if not token_ids:
            raise InputError(f"{name} is empty")
        ordinary = set(token_ids) - self._image_ids or {0}
        if not 0 <= min(ordinary) <= max(ordinary) < size:
            raise InputError(f"{name} has a token id outside the model's 0 to {size - 1}")
        if limit is not None and len(token_ids) > limit:
            raise InputError(
                f"{name} has {len(token_ids)} tokens, over the model's context length of {limit}"
            )
        return token_ids

    def spell(self, token_id: int) -> str:
        """A token as text if a tokenizer is at hand, and otherwise its id."""
        if self._given is None and "tokenizer" not in vars(self):
            return str(token_id)
        return spell(self.tokenizer, [token_id])[0]

    @cached_property
    def _image_ids(self) -> set[int]:
        return image_ids(self._anatomy)

    def _from_text(self, text: str | Chat, name: str) -> tuple[Prompt, Encoded]:
        if not text:
            raise InputError(f"{name} is empty")
        bos = self._bos or False if isinstance(text, Chat) else self._bos
        self.added_bos = uses_bos(self.tokenizer, bos, self._bidirectional)
        encoded = encode_with_offsets(
            self.tokenizer, text, bos=bos, bidirectional=self._bidirectional, closed=self._closed
        )
        return Prompt(tuple(encoded.token_ids), spans=encoded.roles, text=encoded.text), encoded

    def _from_pair(self, first: str, second: str, *, name: str) -> tuple[Prompt, Encoded]:
        if self._bos is not None:
            raise InputError("bos= cannot apply to a pair of texts; the tokenizer frames it")
        made = self.tokenizer(first, second, verbose=False)
        [prompt], offsets = self._unpadded(made, name), None
        if made.encodings:
            shifts = {0: 0, 1: len(first + BETWEEN_TEXTS)}
            offsets = [
                (0, 0) if text is None else (left + shifts[text], right + shifts[text])
                for text, (left, right) in zip(made.sequence_ids(), made[0].offsets, strict=True)
            ]
        return _spelled(prompt, first + BETWEEN_TEXTS + second, offsets)

    @cached_property
    def _processor(self) -> Any:
        return processor_for(self._model, self._given)

    def _through_processor(self, chat: Chat, name: str) -> tuple[Prompt, Encoded]:
        if self._bos:
            raise InputError(f"bos=True cannot apply to {name}; the model's processor decides")
        processor, ask = self._processor, False if self._closed else None
        if any("image" not in part for *_, part in chat.pictures):
            raise InputError(f"{name} has an image part without its image, path or url")
        text, roles = render_with_roles(processor, chat, ask=ask)
        options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
        try:
            made = processor.apply_chat_template(
                chat.in_parts(), **options, **template_options(processor, chat, ask)
            )
        except (OSError, TypeError, ValueError) as error:
            raise InputError(f"the processor cannot read {name}: {first_line(error)}") from error
        [prompt] = self._unpadded(made, name)
        # The processor has replaced each placeholder by many tokens.
        short, offsets = tokens_and_offsets(processor.tokenizer, text)
        blocks = SequenceMatcher(None, short, prompt.token_ids, False).get_matching_blocks()
        moved = {old + n: new + n for old, new, size in blocks for n in range(size)}
        spans = {
            role: tuple(moved[slot] for slot in slots)
            for role, slots in role_positions(roles, offsets).items()
            if all(slot in moved for slot in slots)
        }
        if offsets is not None:
            known = {new: offsets[old] for old, new in moved.items()}
            offsets = [known.get(slot, (0, 0)) for slot in range(len(prompt))]
        return _spelled(replace(prompt, spans={**spans, **prompt.spans}, text=text), text, offsets)

    def _from_ids(self, given: Any, name: str) -> Prompt:
        if self._bos:
            raise InputError("bos=True applies to text; token ids are used as they are")
        return Prompt(tuple(self.checked(given, name)))

    def _from_spans(self, given: Mapping[Any, Any], name: str) -> tuple[Prompt, Encoded]:
        """The parts are joined in order. A token belongs to the span of its last character."""
        parts = _listed(list(given.values()))
        if all(isinstance(part, str) for part in parts):
            if len(parts) > 1 and given.keys() & _TEXT_COLUMNS:
                warn(
                    f"a prompt's {', '.join(map(str, given))} are joined as the spans of one text; "
                    "if they are a data set's columns, give one column, or pairs of texts"
                )
            prompt, encoded = self._from_text("".join(parts), name)
            edges = _token_edges(encoded, parts)
        elif all(isinstance(p, list) and str not in map(type, p) for p in parts):
            prompt = self._from_ids([token for part in parts for token in part], name)
            edges = [0, *accumulate(map(len, parts))]
        else:
            raise InputError(
                f"{name} is a dict, so its values must be the spans of one prompt: all texts or "
                "all lists of token ids. Of a data set, give one column"
            )
        spans = zip(map(str, given), pairwise(edges), strict=True)
        named = {span: tuple(range(*ends)) for span, ends in spans}
        return _spelled(replace(prompt, spans=named, in_parts=True))

    def _unpadded(self, encoded: Mapping[str, Any], name: str) -> list[Prompt]:
        """The rows of a tokenizer's or processor's output."""
        others = self._other_inputs(encoded, name)
        rows, masks = _listed(encoded["input_ids"]), _listed(encoded.get("attention_mask"))
        if not isinstance(rows, list) or not rows:
            raise InputError(f"the input_ids of {name} must be token ids; got {rows!r}")
        per_token = {
            key: _listed(value) for key, value in others.items() if _shaped_as(value, rows)
        }
        if masks is not None and not _shaped_as(masks, rows):
            raise InputError(f"the attention_mask of {name} must be shaped as its input_ids")
        if not isinstance(rows[0], list):
            rows, masks = [rows], masks and [masks]
            per_token = {key: [values] for key, values in per_token.items()}
        whole = {key: value for key, value in others.items() if key not in per_token}
        prompts = []
        for n, media in enumerate(self._media(whole, rows, name)):
            called = name if len(rows) == 1 else f"row {n + 1} of {name}"
            real = [True] * len(rows[n]) if masks is None else masks[n]
            if not re.fullmatch("0*1*0*", "".join({0: "0", 1: "1"}.get(m, "?") for m in real)):
                raise InputError(
                    f"the attention_mask of {called} must be ones with padding at the ends; a "
                    "study cannot carry gaps in a text, or a mask that numbers packed texts"
                )
            ids = self._from_ids(list(compress(rows[n], real)), called).token_ids
            beside = {key: tuple(compress(values[n], real)) for key, values in per_token.items()}
            if any(b != a + 1 for a, b in pairwise(beside.get("position_ids", ()))):
                raise InputError(
                    f"the position_ids of {called} do not rise by one, as in a packed row; give "
                    "each sequence as a prompt of its own"
                )
            image = tuple(slot for slot, token in enumerate(ids) if token in self._image_ids)
            prompts.append(Prompt(ids, beside, media, {"image": image} if media and image else {}))
        if masks is None:
            self._warn_of_padding(prompts, name)
        return prompts

    def _other_inputs(self, encoded: Mapping[str, Any], name: str) -> dict[str, Any]:
        """What the forward would take of it. A data set's other columns are no inputs."""
        takes, given = parameters_of(self._anatomy.model), {}
        for key, value in encoded.items():
            if value is None or key in _IDLE or key.startswith("output_"):
                continue
            if key in _UNCARRIED:
                raise InputError(
                    f"a study cannot carry the {key} of {name}; use lt.watch or lt.patch "
                    "around your own call"
                )
            if key in takes:
                given[key] = value
            elif key.startswith(("pixel_", "input_features")):
                raise InputError(f"{self._anatomy.name} does not take the {key} of {name}")
        if "input_ids" not in encoded:
            raise InputError(f"{name} has no input_ids; it has {list(encoded)}")
        return given

    def _media(self, whole: dict[str, Any], rows: list[Any], name: str) -> Sequence[Media | None]:
        """Each row's share of the inputs that are not given by token."""
        if not whole:
            return [None] * len(rows)
        shares = {}
        one_each = all(not self._image_ids or self._image_ids.intersection(row) for row in rows)
        for key, value in whole.items():
            try:
                tensor = torch.as_tensor(value).detach()
            except (TypeError, ValueError, RuntimeError):
                raise InputError(
                    f'{key} of {name} must be a tensor; use return_tensors="pt"'
                ) from None
            sizes = [1] * len(rows)
            if key == "pixel_values" and "image_grid_thw" in whole:  # Qwen lists patches.
                sizes = torch.as_tensor(whole["image_grid_thw"]).prod(-1).tolist()
            if key.endswith("_ids") or not tensor.ndim:
                raise InputError(f"{key} of {name} must be shaped as its input_ids")
            if len(rows) == 1:
                shares[key] = [tensor]
            elif one_each and len(sizes) == len(rows) and sum(sizes) == len(tensor):
                shares[key] = list(tensor.split(sizes))
            else:
                raise InputError(
                    f"cannot tell which of the {key} of {name} belong to which prompt; call the "
                    "processor once for each prompt, and give the list of its outputs"
                )
        return [Media({key: shares[key][row] for key in shares}) for row in range(len(rows))]

    def _warn_of_padding(self, prompts: Sequence[Prompt], name: str) -> None:
        """Without a mask, padding cannot be told from a BOS or EOS that was meant."""
        if len(prompts) < 2 or len(set(map(len, prompts))) > 1:
            return
        config, given = self._anatomy.config, getattr(self._given, "tokenizer", self._given)
        kinds = ((given, "pad_token_id"), (config, "pad_token_id"), (config, "eos_token_id"))
        named = (getattr(source, kind, None) for source, kind in kinds)
        pad = next((token_id for token_id in named if isinstance(token_id, int)), None)
        # In a small vocabulary, one such id may be an ordinary token.
        run = (pad,) * (1 if self._anatomy.vocab_size > 1000 else 3)
        ends = [prompt.token_ids[-len(run) :] == run for prompt in prompts]
        starts = [prompt.token_ids[: len(run)] == run for prompt in prompts]
        doubled = any(
            (pad, *run) in (p.token_ids[: len(run) + 1], p.token_ids[-len(run) - 1 :])
            for p in prompts
        )
        if doubled or len(set(ends)) > 1 or len(set(starts)) > 1:
            warn(
                f"some rows of {name} begin or end with the pad token ({pad}), and it is read "
                "as text; to leave it out, give the tokenizer's output with its attention_mask"
            )


def image_ids(anatomy: Anatomy) -> set[int]:
    """The ids that stand for the parts of an image."""
    config = getattr(anatomy.model, "config", None)
    found = (getattr(config, name, None) for name in ("image_token_id", "image_token_index"))
    return {token_id for token_id in found if token_id is not None}


def _spelled(prompt: Prompt, text: str = "", offsets: Any = None) -> tuple[Prompt, Encoded]:
    return prompt, Encoded(text, list(prompt.token_ids), offsets, 0, 0)


def _rows_of(given: Any, name: str) -> Any:
    """A DataFrame or a data set is prompts only if it says which column holds them."""
    columns = getattr(given, "column_names", getattr(given, "columns", None))
    if columns is None:
        return given
    if {"input_ids", *CHAT_COLUMNS}.isdisjoint(columns):
        raise InputError(
            f"{name} prompts must be texts, chats or token ids; got a table. Give one of its "
            f"columns {list(columns)}"
        )
    return given.to_dict("records") if hasattr(given, "notna") else given


def _token_edges(encoded: Encoded, parts: Sequence[str]) -> list[int]:
    """The position at which each part starts, and the one after the last part."""
    if encoded.offsets is None:
        raise InputError("this tokenizer gives no character offsets; give the spans as token ids")
    own = encoded.offsets[encoded.opening : len(encoded.offsets) - encoded.closing]
    last_characters = [max(right - 1, 0) for _, right in own]
    starts = [0, *accumulate(map(len, parts))]
    return [encoded.opening + bisect_left(last_characters, start) for start in starts]


def _is_encoded(given: Any) -> bool:
    return isinstance(given, Mapping) and ("input_ids" in given or "attention_mask" in given)


def _shaped_as(value: Any, rows: list[Any]) -> bool:
    """Whether it has one whole number for each token id."""

    def shape(listed: Any) -> Any:
        return [shape(item) for item in listed] if isinstance(listed, list) else None

    return getattr(value, "ndim", 1) <= 2 and shape(_listed(value)) == shape(rows)


def _listed(given: Any) -> Any:
    """Tensors, arrays, tuples, generators and a data set's columns, as nested lists."""
    if isinstance(given, int | str | bytes | Mapping | set):
        return given
    if hasattr(given, "tolist"):
        listed = given.tolist()
        return _listed(listed) if getattr(given, "dtype", None) == "object" else listed
    return [_listed(item) for item in given] if isinstance(given, Iterable) else given
