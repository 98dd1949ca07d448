"""One causal model behind both interfaces. Call its methods inside `evaluating`."""

import math
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.unembedding import Unembedding
from lenstap.instrument.text.batching import by_length
from lenstap.studies.decisions.prefix_tree import PrefixTree, Separately, checked_tree
from lenstap.studies.decisions.questions import Questions, TokenIds

# Every new token of a batch meets every other in attention, so larger batches stop paying.
_FORWARD_TOKENS, _GENERATION_TOKENS = 512, 3072


class LocalModel:
    def __init__(
        self, anatomy: Anatomy, tokenizer: Any, questions: Questions, *, max_new_tokens: int
    ) -> None:
        self._tokenizer, self._questions = tokenizer, questions
        self._max_new_tokens = max_new_tokens
        self._head = Unembedding.of(anatomy)
        columns = zip(*(tokens[:-1] for tokens in questions.tokens), strict=False)
        self._stem = tuple(ids[0] for ids in takewhile(lambda ids: len(set(ids)) == 1, columns))
        room = max(max_new_tokens, *map(len, questions.answers)) - 1
        longest = max(questions.tokens, key=len) + (questions.answers[0] * room)[:room]
        self.runner = checked_tree(anatomy, self._stem, longest) or Separately(anatomy)

    @property
    def shares_prefixes(self) -> bool:
        return isinstance(self.runner, PrefixTree)

    def witness(self) -> Tensor:
        """An output that saved answers must agree with: the first prompt's final state."""
        return Separately(self.runner.anatomy).finals(self._questions.tokens[:1], [1])

    def batches(self, purpose: str, batch_size: int) -> list[list[int]]:
        """Indices of the messages, for "choice", "generation" or "readout"."""
        extra, budget = {
            "choice": (sum(map(len, self._questions.answers)), _FORWARD_TOKENS),
            "generation": (self._max_new_tokens, _GENERATION_TOKENS),
            "readout": (0, _FORWARD_TOKENS),
        }[purpose]
        lengths = [len(tokens) - len(self._stem) + extra for tokens in self._questions.tokens]
        # No message counts for less than this, so at most `batch_size` of them fit.
        least = math.ceil(budget / batch_size)
        return list(by_length([max(length, least) for length in lengths], least * batch_size))

    def label_log_probabilities(self, batch: Sequence[int]) -> Tensor:
        """[messages, labels]: the sum over each label's tokens and the token that ends it."""
        answers = self._questions.answers
        lengths = [len(answer) for answer in answers]
        sequences = [self._questions.tokens[i] + answer[:-1] for i in batch for answer in answers]
        finals = self.runner.finals(sequences, lengths * len(batch))
        self.runner.forget()
        targets = torch.tensor([token for answer in answers for token in answer] * len(batch))
        parts = []
        for states, wanted in zip(finals.split(256), targets.split(256), strict=True):
            logits = self._head.logits(states)
            parts.append(logits.log_softmax(-1).gather(1, wanted[:, None].to(logits.device)))
        by_token = torch.cat(parts).cpu().double().view(len(batch), -1)
        return torch.stack([part.sum(1) for part in by_token.split(lengths, 1)], 1)

    def generate(self, batch: Sequence[int]) -> list[tuple[str, int]]:
        """Each greedy answer, and how many tokens it took."""
        prompts = [self._questions.tokens[index] for index in batch]
        # transformers' generate keeps a cache where we cannot. A hand-written model has none.
        is_ours = self.shares_prefixes or self.runner.anatomy.adapted
        outputs = self._by_runner(prompts) if is_ours else map(self._by_generate, prompts)
        return [(self._answer(tokens), len(tokens)) for tokens in outputs]

    def _by_runner(self, prompts: list[TokenIds]) -> list[TokenIds]:
        outputs: list[TokenIds] = [()] * len(prompts)
        while active := [i for i, output in enumerate(outputs) if not self._finished(output)]:
            finals = self.runner.finals(
                [prompts[i] + outputs[i] for i in active], [1] * len(active)
            )
            for i, token in zip(active, self._head.logits(finals).argmax(-1).tolist(), strict=True):
                outputs[i] += (token,)
        self.runner.forget()
        return outputs

    def _by_generate(self, prompt: TokenIds) -> TokenIds:
        anatomy = self.runner.anatomy
        token_ids = torch.tensor([prompt], device=anatomy.device)
        # Spelled out, since the checkpoint's own settings would fill any gap.
        greedy = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0}
        config = GenerationConfig(
            max_new_tokens=self._max_new_tokens, no_repeat_ngram_size=0, pad_token_id=0, **greedy
        )

        def finished(so_far: Tensor, *_: object, **__: object) -> Tensor:
            done = self._finished(tuple(so_far[0, len(prompt) :].tolist()))
            return torch.tensor([done], device=so_far.device)

        model: Any = anatomy.outermost
        output = model.generate(
            input_ids=token_ids,
            attention_mask=torch.ones_like(token_ids),
            generation_config=config,
            stopping_criteria=[finished],
        )
        return tuple(output[0, len(prompt) :].tolist())

    def _finished(self, output: TokenIds) -> bool:
        stopped = self._questions.stop_ids.intersection(output[-1:])
        if stopped or len(output) >= self._max_new_tokens:
            return True
        return not self._questions.chat and "\n" in self._tokenizer.decode(output[-1:])

    def _answer(self, output: TokenIds) -> str:
        text: str = self._tokenizer.decode([t for t in output if t not in self._questions.stop_ids])
        return (text if self._questions.chat else text.partition("\n")[0]).strip()
