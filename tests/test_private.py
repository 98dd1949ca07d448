"""Canaries: if one fails after an upgrade, mend lenstap/core/private.py."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import lenstap as lt
from lenstap.core import private
from tests.models import random_tokens, tiny_model


def test_every_name_is_still_there():
    assert all(getattr(private, name) is not None for name in private.PLACES)


def test_a_name_that_has_gone_fails_only_when_used(monkeypatch):
    monkeypatch.setitem(private.PLACES, "moved", "torch._C:_no_longer_here")
    with pytest.raises(lt.LenstapError, match=r"needs torch._C:_no_longer_here"):
        private.moved()


def test_no_other_module_names_them():
    root = Path(__file__).parents[1]
    library = "(torch|transformers)"
    named = re.compile(rf"\b{library}(\.\w+)*\._[a-zA-Z]|from {library}\S* import _")
    folders = ("lenstap", "instrument", "probes", "interventions")
    files = {path.resolve() for folder in folders for path in (root / folder).rglob("*.py")}
    assert [path.name for path in files if named.search(path.read_text())] == ["private.py"]


def test_a_recomputation_is_told_from_its_forward():
    seen = []

    def square(x):
        node = private.current_node()
        number = None if node is None else private.sequence_number(node)
        seen.append((private.in_checkpoint(), private.in_backward(), number))
        return x * x

    first = private.next_sequence_number()
    result = checkpoint(square, torch.ones((), requires_grad=True), use_reentrant=False)
    stop = private.next_sequence_number()
    result.backward()
    assert seen[0] == (True, False, None) and seen[1][1] and first <= seen[1][2] < stop
    assert not private.in_checkpoint()


def test_what_generate_knows():
    model, seen = tiny_model(), []
    model.register_forward_pre_hook(lambda *_: seen.append(private.generation()))
    model(random_tokens())
    for beams in (1, 2):
        model.generate(random_tokens(), max_new_tokens=2, num_beams=beams, eos_token_id=None)
    assert seen[0] is None and seen[2].unfinished.tolist() == [1, 1, 1]
    assert seen[4].method == "beam_search" and len(seen[4].parents) == 6


def test_a_schema_tells_a_view_from_a_write():
    aten = torch.ops.aten
    (view,), (write,) = map(private.returns_of, (aten.t.default, aten.neg_.default))
    assert (view.alias_info.is_write, write.alias_info.is_write) == (False, True)


def test_the_marks_on_modules():
    model, layer = tiny_model(), nn.Linear(1, 1)
    assert private.attention_implementation(model.config) == "sdpa"
    model(random_tokens(), output_hidden_states=True)
    hooks, _ = private.hook_tables(model.transformer.h[0], before=False)
    assert hooks and all(map(private.records_outputs, hooks.values()))
    wrapped = torch.compile(layer, backend="eager")
    assert private.uncompiled(wrapped) is layer and not private.is_compiled(layer)
    layer.compile(backend="eager")
    assert private.is_compiled(wrapped) and private.is_compiled(layer)
    assert private.is_replica(layer._replicate_for_data_parallel())
