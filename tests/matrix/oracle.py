"""One cell's model and input, and what plain forwards with plain torch hooks give for them."""

from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from tests.matrix.inputs import CLEAN, Input, batch_of, texts_of, tokenizer_of
from tests.matrix.models import Model

#: Edits go in after the first block. States are read after the third, so that they show an edit.
EDITED, READ = 1, 3
PADDING = -1000


def assert_equal(got, expected):
    got, expected = (
        value.detach().cpu() if torch.is_tensor(value) else torch.tensor(list(value))
        for value in (got, expected)
    )
    tolerance = 1e-4 * float(expected.abs().max())
    torch.testing.assert_close(got.double(), expected.double(), atol=tolerance, rtol=0)


def assert_differ(one, other):
    """A cell must be able to fail: what it changes has to matter."""
    one, other = torch.as_tensor(one), torch.as_tensor(other)
    assert (one - other).abs().max() > 3e-4 * other.abs().max(), "the change makes no difference"


@contextmanager
def hooked(*changes):
    """Each is a module, and a function that may return another output for it."""

    def hook(change, output):
        is_plain = torch.is_tensor(output)
        changed = change(output if is_plain else output[0])
        return changed if is_plain or changed is None else (changed, *output[1:])

    with ExitStack() as stack:
        for module, change in changes:
            stack.enter_context(module.register_forward_hook(lambda _, __, o, c=change: hook(c, o)))
        yield


@dataclass(frozen=True, eq=False)
class Cell:
    kind: Model
    model: nn.Module
    input: Input
    folder: Path
    #: How many data-parallel ranks make the same call, each on a batch of its own.
    replicas: int = 1

    @property
    def tokenizer(self):
        return tokenizer_of(self.kind)

    def given(self, word=CLEAN, count=2):
        return self.input.make(self.kind, texts_of(self.kind, word, count))

    def block(self, state):
        """The block that this state leaves."""
        return self.model.get_submodule(self.kind.blocks)[state - 1 if state > 0 else state]

    @torch.no_grad()
    def forward(self, inputs):
        inputs = {name: value.to(self.kind.device) for name, value in inputs.items()}
        if self.kind.bare:
            return self.model(inputs["input_ids"])[0]
        return self.model(**inputs).logits.cpu()

    def output(self, module, inputs):
        """[tokens, width] of one prompt, without the tokens that PEFT has learned."""
        seen = []
        with hooked((module, seen.append)):
            self.forward(inputs)
        return seen[0][0, -inputs["input_ids"].shape[1] :].cpu()

    def states(self, prompts, state=READ):
        return [self.output(self.block(state), inputs) for inputs in prompts]

    def logits(self, inputs, *changes):
        """Of one prompt, where a study reads them."""
        with hooked(*changes):
            logits = self.forward(inputs)[0]
        if self.kind.predicts == "mask":
            return logits[inputs["input_ids"][0].tolist().index(self.tokenizer.mask_token_id)]
        return logits if self.kind.predicts == "classes" else logits[-1]

    @property
    def metric(self):
        """The options of a study that `score` answers to."""
        return {"answers": 0, "metric": "prob"} if self.kind.sigmoid else {"answers": (1, 2)}

    def score(self, inputs, *changes):
        logits = self.logits(inputs, *changes)
        return float(logits[0].sigmoid() if self.kind.sigmoid else logits[1] - logits[2])

    @torch.no_grad()
    def own_call(self):
        """The logits of the user's own batch, or of each step of its generation."""
        given = self.given()
        batch = batch_of(given)
        if given.generating is None:
            return self.forward(batch)
        batch = {name: value.to(self.kind.device) for name, value in batch.items()}
        options = given.generating | {"output_logits": True, "return_dict_in_generate": True}
        return torch.stack(self.model.generate(**batch, **options).logits).cpu()

    def with_positions(self, change):
        """For a hook in `own_call`: `change` also gets each slot's position, or `PADDING`."""
        mask = batch_of(self.given())["attention_mask"]
        mask = torch.ones_like(mask) if self.kind.bare else mask
        masks = [nn.functional.pad(mask, (self.kind.learned_tokens, 0), value=1)]

        def hook(state):
            mask = masks[-1]
            masks.append(nn.functional.pad(mask, (0, 1), value=1))
            positions = torch.where(mask == 1, mask.cumsum(1) - 1, PADDING)
            return change(state, positions[:, -state.shape[1] :].to(state.device))

        return hook
