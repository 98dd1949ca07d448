"""Generating many differently steered texts in shared batches."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformer_lens.utilities.statistics import derive_generator
from transformers import StopStringCriteria
from transformers.pytorch_utils import Conv1D

from lenstap.core.devices import to_device
from lenstap.core.errors import InputError
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.indices import Positions
from lenstap.instrument.model.provenance import is_altered
from lenstap.instrument.model.rounding import is_rounding, relative_error
from lenstap.instrument.model.running import can_end_early
from lenstap.instrument.text.batching import rotary_switch
from lenstap.instrument.text.loading import tokenizer_for
from lenstap.instrument.text.prompts import Prompt
from lenstap.interventions.causal.direction import in_float32
from lenstap.interventions.engine.shortcuts import Forward, fused_activations
from lenstap.interventions.patch import patch
from lenstap.studies.steering.directions import token_bytes

#: A prompt's number and a push's.
Row = tuple[int, int]
#: A state, and the vector that is added to it.
Push = tuple[int, Tensor]

# Larger batches are hardly faster, and leave too few to save as they finish or to share out.
_MOST_ROWS = {"cpu": 128, "cuda": 512}
# `generate` holds about this many copies of a row's logits.
_LOGIT_COPIES = 5
# These replace a generation config's own: one text a row, greedy, however long it takes.
_DECODING = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1} | dict.fromkeys(
    ("max_time", "penalty_alpha", "prefill_chunk_size", "prompt_lookup_num_tokens", "stop_strings")
)
# Any other setting may count a row's slots, as `min_length` does, and so count its padding.
_BLIND_TO_LENGTH = {
    *_DECODING,
    *("bos_token_id", "eos_token_id", "pad_token_id", "max_length", "max_new_tokens"),
    *("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "suppress_tokens"),
    *("use_cache", "cache_implementation", "output_attentions", "output_hidden_states"),
    *("transformers_version", "_from_model_config"),
}


@dataclass(frozen=True, eq=False)
class SteeredGenerator:
    """Runs the model's own `generate`, with a push for each row. Use it inside `evaluating`."""

    anatomy: Anatomy
    prompts: Sequence[Prompt]
    pushes: Sequence[Push]
    positions: Positions
    tokenizer: Any
    max_new_tokens: int
    temperature: float
    seed: int

    def __post_init__(self) -> None:
        anatomy = self.anatomy
        if anatomy.predicts != "next" or not anatomy.causal:
            raise InputError(f"{anatomy.name} does not predict a next token, so it cannot write")
        if anatomy.adapted:
            raise InputError(f"{anatomy.name} has no generate; use lt.steer around your own loop")
        limit, longest = anatomy.context_length, max(map(len, self.prompts))
        if limit is not None and longest + self.max_new_tokens > limit:
            raise InputError(
                f"a prompt of {longest} tokens and max_new_tokens={self.max_new_tokens} are over "
                f"the model's context length of {limit}"
            )

    def batches(self, budget: int) -> list[list[Row]]:
        """Every prompt under every push, in batches that stay within so many bytes."""
        anatomy, batches = self.anatomy, list[list[Row]]()
        cached = 2 * anatomy.n_layers * anatomy.d_model * anatomy.dtype.itemsize
        for number in sorted(range(len(self.prompts)), key=lambda n: len(self.prompts[n])):
            length = len(self.prompts[number])
            size = cached * (length + self.max_new_tokens) + token_bytes(anatomy) * length
            size += 4 * _LOGIT_COPIES * anatomy.vocab_size
            most = min(budget // size, _MOST_ROWS.get(anatomy.device.type, 1))
            for push in range(len(self.pushes)):
                if (
                    not batches
                    or len(batches[-1]) >= most
                    or not self._mix(batches[-1][0][0], number)
                ):
                    batches.append([])
                batches[-1].append((number, push))
        return batches

    def generate(self, rows: Sequence[Row]) -> list[list[int]]:
        """Each row's new tokens, through the one that ends its text."""
        numbers, pushes = [number for number, _ in rows], [self.pushes[push] for _, push in rows]
        options = {"logits_processor": [self._sampler(numbers)] if self.temperature else []}
        inputs, left = self._inputs(numbers), self.max_new_tokens
        width, parts = inputs["input_ids"].shape[1], self._pushed_parts(numbers)
        if len(set(numbers)) < len(numbers) and numbers[0] in self._plain and self._shares_prompts:
            inputs, left = self._after_first_token(numbers, **options), left - 1
            parts = [(Positions.of(-1), torch.ones(1, 1))]
        with ExitStack() as patches:
            for state in sorted({state for state, _ in pushes}):
                vectors = torch.stack([vector * (own == state) for own, vector in pushes])
                for where, mask in parts:
                    add = in_float32(_add, vectors, mask)
                    patches.enter_context(
                        patch(self.anatomy, state, add, positions=where, tokenizer=self.tokenizer)
                    )
            written = self._call(inputs, left, **options).sequences[:, width:].tolist()
        return list(map(self._through_end, numbers, written))

    def _sampler(self, numbers: Sequence[int]) -> Callable[[Tensor, Tensor], Tensor]:
        """A prompt's draws depend on nothing else, so it has the same ones under every push."""
        sources = {n: derive_generator(self.seed, "draws", n) for n in dict.fromkeys(numbers)}
        source = self._places(numbers)

        def choose(_: Tensor, logits: Tensor) -> Tensor:
            # The largest logit after Gumbel noise is a sample from the softmax.
            draws = [torch.rand(logits.shape[1], generator=own) for own in sources.values()]
            noise = -(-to_device(torch.stack(draws), source.device).log()).log()
            noise = noise if len(noise) == len(logits) else noise[source]
            return logits + self.temperature * noise.to(logits.device)

        return choose

    def _places(self, numbers: Sequence[int]) -> Tensor:
        """Each row's place among the batch's different prompts."""
        places = {number: place for place, number in enumerate(dict.fromkeys(numbers))}
        return to_device(torch.tensor([places[n] for n in numbers]), self.anatomy.device)

    def _pushed_parts(self, numbers: Sequence[int]) -> list[tuple[Positions, Tensor]]:
        """The positions to patch, each with a [rows, slots] mask that narrows them.

        Spans that every prompt brings are taken from there, since token ids may not show them.
        """
        where, prompts = self.positions, [self.prompts[number] for number in numbers]
        given = [name for name in where.names if all(name in p.spans for p in self.prompts)]
        given = [name for name in given if name not in ("assistant", "generated")]  # These go on.
        if not given or where.indices is not None or "prompt" in where.names:
            return [(where, torch.ones(1, 1))]
        mask = torch.zeros(len(prompts), max(map(len, prompts)))
        for row, prompt in zip(mask, prompts, strict=True):
            row[[slot - len(prompt) for name in given for slot in prompt.spans[name]]] = 1
        rest = replace(where, names=tuple(name for name in where.names if name not in given))
        return [(Positions.of("prompt"), mask), *[(rest, torch.ones(1, 1))] * bool(rest.names)]

    def _inputs(self, numbers: Sequence[int]) -> dict[str, Any]:
        prompts = [self.prompts[number] for number in numbers]
        width, first = max(map(len, prompts)), prompts[0]
        # A penalty on repeats ignores the mask, so the padding is a token that the prompt has.
        ids = [p.token_ids[:1] * (width - len(p)) + p.token_ids for p in prompts]
        mask = [[0] * (width - len(p)) + [1] * len(p) for p in prompts]
        inputs = {"input_ids": torch.tensor(ids), "attention_mask": torch.tensor(mask)}
        # A prompt with other inputs shares its batch with no other prompt.
        inputs |= {name: torch.tensor([own] * len(ids)) for name, own in first.per_token.items()}
        if first.media:
            inputs |= {
                name: torch.cat([own] * len(ids)) for name, own in first.media.inputs.items()
            }
        return {name: to_device(value, self.anatomy.device) for name, value in inputs.items()}

    def _after_first_token(self, numbers: Sequence[int], **options: Any) -> dict[str, Any]:
        """The inputs that go on from there, with a KV cache for which each prompt is run once."""
        inputs, places = self._inputs(list(dict.fromkeys(numbers))), self._places(numbers)
        output = self._call(inputs, 1, **options)
        output.past_key_values.reorder_cache(places)
        mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 1), value=1)
        inputs = {"input_ids": output.sequences[places], "attention_mask": mask[places]}
        return inputs | {"past_key_values": output.past_key_values}

    def _call(self, inputs: Mapping[str, Any], new_tokens: int, **options: Any) -> Any:
        model: Any = self.anatomy.outermost
        return model.generate(
            **inputs,
            **_DECODING | options,
            max_new_tokens=new_tokens,
            pad_token_id=next(iter(self._ends), 0),
            return_dict_in_generate=True,
            disable_compile=True,
            synced_gpus=False,  # Ranks have different batches, so they cannot agree when to stop.
        )

    def _mix(self, shorter: int, longer: int) -> bool:
        """Whether two prompts can share a batch."""
        a, b = self.prompts[shorter], self.prompts[longer]
        if a == b or a.other_inputs or b.other_inputs:
            return a == b
        return len(a) == len(b) or (longer in self._plain and self._ignores_padding)

    @cached_property
    def _plain(self) -> list[int]:
        """The prompts that may be padded and shared, from the shortest."""
        if self._config.to_diff_dict().keys() - _BLIND_TO_LENGTH:
            return []
        room = rotary_switch(self.anatomy) - self.max_new_tokens
        plain = [n for n, p in enumerate(self.prompts) if not p.other_inputs and len(p) <= room]
        return sorted(plain, key=lambda n: len(self.prompts[n]))

    @cached_property
    def _ignores_padding(self) -> bool:
        """Some recurrent models read the padding, whatever the mask says."""
        return self._gives_lone_logits(self._inputs([self._plain[0], self._plain[-1]]), 2)

    @cached_property
    def _shares_prompts(self) -> bool:
        """If only generated tokens are pushed, all of a prompt's rows begin alike."""
        is_later = self.positions == Positions.of("generated") and self.max_new_tokens > 1
        # An open patch or an activated adapter would take the first new token for the prompt's.
        if is_later and can_end_early(self.anatomy) and not is_altered(self.anatomy):
            first, last = self._plain[0], self._plain[-1]
            numbers = [first, first, *[last] * self._mix(first, last)]
            with suppress(Exception):  # Not every cache can be copied and handed back.
                inputs = self._after_first_token(numbers, eos_token_id=None)
                return self._gives_lone_logits(inputs, 1)
        return False

    def _gives_lone_logits(self, inputs: Mapping[str, Any], steps: int) -> bool:
        """Whether the first row's last logits are those of the shortest prompt's second step."""
        call = partial(self._call, output_logits=True, eos_token_id=None)
        outputs = call(inputs, steps), call(self._inputs(self._plain[:1]), 2)
        error = relative_error(*(one.logits[-1][0].float().log_softmax(0) for one in outputs))
        return is_rounding(self.anatomy, error, self.prompts[self._plain[0]].token_ids)

    @property
    def _config(self) -> Any:
        return self.anatomy.model.generation_config

    @cached_property
    def _ends(self) -> list[int]:
        ends = self._config.eos_token_id
        return [ends] if isinstance(ends, int) else list(ends or ())

    @cached_property
    def _stop_strings(self) -> Any:
        strings, tokenizer = self._config.stop_strings, self.tokenizer
        return strings and StopStringCriteria(tokenizer_for(self.anatomy.model, tokenizer), strings)

    def _through_end(self, number: int, tokens: list[int]) -> list[int]:
        prompt, stops = self.prompts[number].token_ids, self._stop_strings
        for n, token in enumerate(tokens, 1):
            if token in self._ends or (
                stops and stops(torch.tensor([[*prompt, *tokens[:n]]]), None)
            ):
                return tokens[:n]
        return tokens


def _add(states: Tensor, vectors: Tensor, mask: Tensor) -> Tensor:
    """Each row's vector, where its mask is 1. The mask's first slot is the prompts' first."""
    if mask.shape[1] > 1:
        mask = torch.nn.functional.pad(mask, (0, states.shape[1] - mask.shape[1]))
    return states + vectors[:, None] * mask[..., None]


def cheaper_forwards(anatomy: Anatomy) -> dict[nn.Module, Forward]:
    """Stand-ins for `standing_in`. Only for float32, where they hardly change the rounding."""
    if anatomy.dtype != torch.float32:
        return {}
    forwards, head = fused_activations(anatomy.trunk), anatomy.head_steps[-1]
    if anatomy.device.type == "cpu" and isinstance(head, nn.Linear) and is_plain_linear(head):
        forwards[head] = partial(_in_blocks, head)
    return forwards


def is_plain_linear(layer: Any) -> bool:
    """Whether it is a matrix product that nothing has wrapped, split or quantised."""
    is_linear = type(layer) in (nn.Linear, Conv1D) and "forward" not in vars(layer)
    return is_linear and type(layer.weight) is nn.Parameter


def _in_blocks(head: nn.Linear, states: Tensor) -> Tensor:
    """On a CPU, blocks of the vocabulary that stay in the cache are faster than one product."""
    logits = torch.cat([states @ rows.T for rows in head.weight.split(1024)], -1)
    return logits if head.bias is None else logits + head.bias
