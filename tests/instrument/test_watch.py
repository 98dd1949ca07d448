import pytest
import torch

import lenstap as lt
from tests.models import FAMILIES, LAYERS, count_hooks, random_tokens, tiny_bridge, tiny_model


class Recorder(lt.Observer):
    def __init__(self):
        self.states = {}

    def update(self, state, hidden, batch):
        self.states[state] = hidden.clone()


def watched_states(model, tokens):
    recorder = Recorder()
    with lt.watch(model, recorder), torch.no_grad():
        model(tokens)
    return recorder.states


@pytest.mark.parametrize("family", FAMILIES)
def test_states_equal_transformers_own(family):
    model, tokens = tiny_model(family), random_tokens()
    states = watched_states(model, tokens)
    expected = model(tokens, output_hidden_states=True).hidden_states
    assert list(states) == list(range(LAYERS + 2))
    for state, hidden in zip([*range(LAYERS), LAYERS + 1], expected, strict=True):
        assert torch.equal(states[state], hidden.flatten(0, 1))


@pytest.mark.parametrize("family", FAMILIES)
def test_bridge_and_plain_model_agree(family, tmp_path):
    tokens = random_tokens()
    plain = watched_states(tiny_model(family), tokens)
    bridged = watched_states(tiny_bridge(tmp_path, family), tokens)
    torch.testing.assert_close(bridged, plain, atol=1e-4, rtol=1e-4)


def test_no_hook_outlives_an_exception():
    model = tiny_model()
    model.transformer.h[0].register_forward_hook(lambda *_: None)
    with pytest.raises(KeyError), lt.watch(model, Recorder()):
        raise KeyError
    assert count_hooks(model) == 1
