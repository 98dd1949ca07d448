"""Prompts in padded batches, on the model's device."""

from collections.abc import Iterator, Sequence
from math import inf
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lenstap.core.devices import to_device
from lenstap.core.errors import InputError
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.running import IMAGE_EMBEDS, IMAGE_SLOTS, trunk_inputs
from lenstap.instrument.text.prompts import Media, Prompt


def collate(
    anatomy: Anatomy, prompts: Sequence[Prompt], width: int | None = None
) -> dict[str, Tensor]:
    """The keyword inputs of one forward, padded on the right: `run_trunk(anatomy, **batch)`.

    A prompt's pictures go through the vision tower when it is first collated, and later batches
    reuse the embeddings. So call this before adding the hooks of a forward.
    """
    width, device = width or padded_width(anatomy, max(map(len, prompts))), anatomy.device
    require_like_rotation(anatomy, [*map(len, prompts), width])
    batch = _by_token(anatomy, prompts, width)
    shown = [(row, prompt, prompt.media) for row, prompt in enumerate(prompts) if prompt.media]
    if not shown:
        return batch
    merged = [_merged(anatomy, prompt, media) for _, prompt, media in shown]
    reused = all(found is not None for found in merged)
    inputs = [_without_pixels(media) if reused else media.inputs for *_, media in shown]
    for name in dict.fromkeys(name for given in inputs for name in given):
        parts = [given[name] for given in inputs if name in given]
        if len({part.shape[1:] for part in parts}) > 1:
            raise InputError(f"prompts whose {name} differ in shape cannot share a batch")
        batch[name] = torch.cat([to_device(part, device) for part in parts])
    if reused:
        embeds = merged[0][1].new_zeros(len(prompts), width, merged[0][1].shape[-1])
        slots = torch.zeros(len(prompts), width, dtype=torch.bool)
        for (row, *_), (at, values) in zip(shown, merged, strict=True):
            embeds[row, at], slots[row, at] = values, True
        batch |= {IMAGE_EMBEDS: to_device(embeds, device), IMAGE_SLOTS: to_device(slots, device)}
    return batch


def rotary_switch(anatomy: Anatomy) -> float:
    """The length past which one row changes its whole batch's rotary frequencies, as in Phi-3."""
    rope = getattr(anatomy.config, "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else inf


def require_like_rotation(anatomy: Anatomy, lengths: Sequence[int]) -> None:
    if min(lengths) <= (switch := rotary_switch(anatomy)) < max(lengths):
        raise InputError(
            f"{anatomy.name} uses LongRoPE, so a text of over {switch} tokens would change the "
            "states of shorter ones in its batch; study the long and the short ones apart"
        )


def _by_token(anatomy: Anatomy, prompts: Sequence[Prompt], width: int) -> dict[str, Tensor]:
    token_ids, mask = pad_right([prompt.token_ids for prompt in prompts], anatomy.device, width)
    # A causal classifier finds its last token by the padding id, whatever the mask says.
    if anatomy.predicts == "classes" and (pad := getattr(anatomy.config, "pad_token_id", None)):
        token_ids = token_ids.masked_fill(mask == 0, pad if 0 < pad < anatomy.vocab_size else 0)
    batch = {"input_ids": token_ids, "attention_mask": mask}
    # To encoders and multimodal models, no type ids mean zeros. GPT-2 embeds a zero too.
    zeros_do = not anatomy.causal or hasattr(anatomy.model, "get_image_features")
    for name in dict.fromkeys(name for prompt in prompts for name in prompt.per_token):
        rows = [prompt.per_token.get(name, ()) for prompt in prompts]
        if not all(rows) and not (zeros_do and name.endswith("token_type_ids")):
            raise InputError(f"some prompts have {name} and others do not; give it for all or none")
        batch[name] = pad_right(rows, anatomy.device, width)[0]
    return batch


def _merged(anatomy: Anatomy, prompt: Prompt, media: Media) -> Any:
    """The slots whose embeddings the pixels replace, and the new embeddings, on the CPU.

    None if the pixels reach the language model in any other way too, as Qwen3-VL's do.
    """
    known, image = media.merged.setdefault(anatomy.model, {}), prompt.spans.get("image")
    # Prompts that were spliced from one share their media, and may have moved the image.
    if (key := image or prompt.token_ids) not in known:
        tokens, found = _by_token(anatomy, [prompt], len(prompt)), None
        if not anatomy.adapted and len(_without_pixels(media)) < len(media.inputs):
            seen, bare = (
                trunk_inputs(
                    anatomy, **tokens, **{k: v.to(anatomy.device) for k, v in some.items()}
                )
                for some in (media.inputs, _without_pixels(media))
            )
            embeds, text = seen.pop("inputs_embeds", None), bare.pop("inputs_embeds", None)
            if embeds is not None and text is not None and _same(seen, bare):
                slots = (embeds[0] != text[0]).any(-1).nonzero()[:, 0]
                found = slots.cpu(), embeds[0, slots].cpu()
        known[key] = found
    return known[key]


def _without_pixels(media: Media) -> dict[str, Tensor]:
    return {name: value for name, value in media.inputs.items() if not name.startswith("pixel_")}


def _same(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(_same(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(_same, one, other))
    return torch.equal(one, other) if isinstance(one, Tensor) else bool(one == other)


def pad_right(
    sequences: Sequence[Sequence[int]], device: torch.device, width: int | None = None
) -> tuple[Tensor, Tensor]:
    """Token ids and their mask. Padding on the right moves no position, so no result changes."""
    both = np.zeros((2, len(sequences), width or max(map(len, sequences))), np.int64)
    for row, token_ids in enumerate(sequences):
        both[0, row, : len(token_ids)], both[1, row, : len(token_ids)] = token_ids, 1
    moved = to_device(torch.from_numpy(both), device)
    return moved[0], moved[1]


def padded_width(anatomy: Anatomy, longest: int) -> int:
    """On CUDA, one of four widths to each doubling: cuDNN plans attention anew for every shape."""
    if anatomy.device.type != "cuda":
        return longest
    step = max(8, 1 << max(longest.bit_length() - 3, 0))
    width = -(longest // -step) * step
    return max(longest, min(width, anatomy.context_length or width))


def by_length(lengths: Sequence[int], max_tokens: int) -> Iterator[list[int]]:
    """Indices in batches of like length, each at most `max_tokens` when padded (or one text)."""
    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        if batch and (len(batch) + 1) * lengths[index] > max_tokens:
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch
