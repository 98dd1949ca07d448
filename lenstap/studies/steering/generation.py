"""Generating many differently steered texts in shared batches, and reading them back unsteered."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformer_lens.utilities.statistics import derive_generator

from lenstap.core.devices import to_device
from lenstap.core.errors import InputError
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.indices import Positions
from lenstap.instrument.model.rounding import is_rounding, relative_error
from lenstap.instrument.model.unembedding import Unembedding
from lenstap.instrument.text.prompts import Prompt
from lenstap.interventions.causal.direction import Direction, in_float32
from lenstap.interventions.patch import patch
from lenstap.studies.steering.directions import states_at, token_bytes

#: A prompt's number and a push's.
Row = tuple[int, int]
#: A state, and the vector that is added to it.
Push = tuple[int, Tensor]

# Larger batches are hardly faster, and leave too few to save as they finish or to share out.
_MOST_ROWS = {"cpu": 128, "cuda": 512}
# `generate` holds about this many copies of a row's logits.
_LOGIT_COPIES = 5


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
        width, device = max(len(self.prompts[number]) for number in numbers), self.anatomy.device
        # A prompt's draws depend on nothing else, so that it has the same ones under every push.
        sources = {n: derive_generator(self.seed, "draws", n) for n in dict.fromkeys(numbers)}
        source = to_device(torch.tensor([list(sources).index(n) for n in numbers]), device)

        def choose(_: Tensor, logits: Tensor) -> Tensor:
            if not self.temperature:
                return logits
            # The largest logit after Gumbel noise is a sample from the softmax.
            draws = torch.stack(
                [torch.rand(logits.shape[1], generator=g) for g in sources.values()]
            )
            noise = -(-to_device(draws, device).log()).log()
            return logits + self.temperature * noise[source].to(logits.device)

        with ExitStack() as patches:
            for state in sorted({state for state, _ in pushes}):
                vectors = torch.stack([vector * (own == state) for own, vector in pushes])
                add = in_float32(torch.add, vectors[:, None])
                where = {"positions": self.positions, "tokenizer": self.tokenizer}
                patches.enter_context(patch(self.anatomy, state, add, **where))
            output = self._call(numbers, self.max_new_tokens, logits_processor=[choose])
        return [self._through_end(tokens) for tokens in output.sequences[:, width:].tolist()]

    def _call(self, numbers: Sequence[int], new_tokens: int, **options: Any) -> Any:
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
        model: Any = self.anatomy.outermost
        return model.generate(
            **{name: to_device(value, self.anatomy.device) for name, value in inputs.items()},
            **{"do_sample": False, "num_beams": 1, "num_return_sequences": 1} | options,
            max_new_tokens=new_tokens,
            pad_token_id=next(iter(self._ends), 0),
            return_dict_in_generate=True,
            disable_compile=True,
            synced_gpus=False,  # Ranks have different batches, so they cannot agree when to stop.
        )

    def _mix(self, one: int, other: int) -> bool:
        """Whether two prompts can share a batch."""
        a, b = self.prompts[one], self.prompts[other]
        if a == b or a.other_inputs or b.other_inputs:
            return a == b
        return len(a) == len(b) or self._ignores_padding

    @cached_property
    def _ignores_padding(self) -> bool:
        """Some recurrent models read the padding, whatever the mask says."""
        plain = [n for n, prompt in enumerate(self.prompts) if not prompt.other_inputs]
        plain.sort(key=lambda n: len(self.prompts[n]))
        alone, padded = (
            self._call(numbers, 1, output_logits=True).logits[0][0].float().log_softmax(0)
            for numbers in (plain[:1], [plain[0], plain[-1]])
        )
        error = relative_error(padded, alone)
        return is_rounding(self.anatomy, error, self.prompts[plain[0]].token_ids)

    @cached_property
    def _ends(self) -> list[int]:
        ends = self.anatomy.model.generation_config.eos_token_id
        return [ends] if isinstance(ends, int) else list(ends or ())

    def _through_end(self, tokens: list[int]) -> list[int]:
        return tokens[: next((n for n, t in enumerate(tokens, 1) if t in self._ends), None)]


def read_back(
    anatomy: Anatomy,
    texts: Sequence[tuple[Prompt, Sequence[int]]],
    directions: Mapping[int, Direction],
    toward: str | None,
    budget: int,
) -> Tensor:
    """[new tokens, 1 + states]: each one's loss under the unsteered model, then its projections.

    `texts` holds prompts with their new tokens. The result runs through them in turn.
    """
    final, head = anatomy.n_states - 1, Unembedding.of(anatomy)
    numbers = sorted({*directions, final})
    # One slot more than the new tokens: the prompt's last predicts the first of them.
    slots = [range(len(prompt) - 1, len(prompt) + len(new)) for prompt, new in texts]
    read = states_at(anatomy, [prompt.extended(new) for prompt, new in texts], slots, numbers)
    states = dict(zip(numbers, read, strict=True))
    is_new = torch.tensor([slot > own[0] for own in slots for slot in own])
    before = states[final][to_device(is_new.nonzero()[:, 0] - 1, states[final].device)]
    targets = torch.tensor([token for _, new in texts for token in new])
    at_once, losses = min(max(budget // (24 * anatomy.vocab_size), 1), 256), []
    for finals, wanted in zip(before.split(at_once), targets.split(at_once), strict=True):
        logits = head.logits(finals)
        wanted = to_device(wanted, logits.device)
        losses.append(torch.nn.functional.cross_entropy(logits, wanted, reduction="none"))
    along = [one.project(states[state], toward).cpu()[is_new] for state, one in directions.items()]
    return torch.stack([torch.cat(losses).cpu(), *along], 1)
