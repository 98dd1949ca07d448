"""Maps of models, given by hand or found, and what is refused."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module

import lenstap as lt
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.provenance import fingerprint
from lenstap.instrument.model.running import run_trunk
from lenstap.instrument.model.weights import is_sharded
from tests.models import CONTEXT, HandWritten, count_hooks, random_tokens, tiny_adapted, tiny_model


def test_training_a_hand_written_model_is_unchanged_by_its_watch(tmp_path):
    def train(gpt):
        optimizer, tokens = torch.optim.AdamW(gpt.parameters()), random_tokens()
        for _ in range(2):
            gpt(tokens, targets=tokens.roll(-1, 1))[1].backward()
            optimizer.step()
        return list(gpt.state_dict().items())

    mine = tiny_adapted()
    with lt.watch(mine, lt.Capture(tmp_path / "run"), lt.Memory()):
        watched = train(mine.module)
    for (name, weight), (plain_name, plain) in zip(watched, train(HandWritten()), strict=True):
        assert name == plain_name and torch.equal(weight, plain)
    assert len(lt.load(tmp_path / "run").steps) == 2 and count_hooks(mine) == 0


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        ({"final_norm": nn.LayerNorm(32)}, "final_norm must be a module inside the model"),
        ({"embedding": None}, "embedding must be a module inside"),
        ({"parts": {"mlp": "absent"}}, "no module 'absent' to be its mlp"),
        ({"parts": {"ffn": "think"}}, "unknown part 'ffn'"),
        ({"n_heads": 0}, "n_heads must be a whole number"),
    ],
)
def test_a_wrong_map_is_refused(wrong, cause):
    with pytest.raises(lt.InputError, match=cause):
        tiny_adapted(**wrong)


def test_an_unmapped_module_is_told_of_adapt():
    with pytest.raises(lt.InputError, match=r"lt\.adapt"):
        lt.watch(HandWritten(), lt.Norms())


def test_a_two_way_model_without_a_mask_is_given_no_padding():
    anatomy, mask = Anatomy.of(tiny_adapted(causal=False)), torch.ones(3, 9).tril(6)
    with pytest.raises(lt.InputError, match="takes no attention_mask"):
        run_trunk(anatomy, random_tokens(), mask)


def test_robertas_context_is_what_it_can_read():
    model = tiny_model("roberta")
    length = Anatomy.of(model).context_length
    assert length < CONTEXT
    model(random_tokens(1, length))
    with pytest.raises((IndexError, RuntimeError)):
        model(random_tokens(1, length + 1))


def test_sequence_parallelism_is_refused_and_fsdp_is_not():
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        split, sharded, mesh = (
            tiny_model("llama"),
            tiny_model("llama"),
            init_device_mesh("cpu", (1,)),
        )
        parallelize_module(split.model.layers[0], mesh, {"input_layernorm": SequenceParallel()})
        with pytest.raises(lt.InputError, match="sequence parallelism"):
            lt.watch(split, lt.Norms())
        plain = fingerprint(Anatomy.of(sharded))
        assert not is_sharded(sharded) and is_sharded(fully_shard(sharded, mesh=mesh))
        assert fingerprint(Anatomy.of(sharded)) == plain
    finally:
        torch.distributed.destroy_process_group()


def test_blocks_that_take_slots_first_are_refused():
    class Turn(nn.Module):
        def forward(self, stream):
            return stream.transpose(0, 1)

    model = nn.Sequential(nn.Embedding(9, 4), Turn(), nn.Linear(4, 4))
    mine = lt.adapt(model, blocks=[model[2]], embedding=model[0])
    with (
        pytest.raises(lt.LenstapError, match=r"\(2, 3\) tokens into \(3, 2\) slots"),
        lt.watch(mine, lt.Norms()),
    ):
        model(torch.arange(6).view(2, 3))
    model[2] = nn.TransformerEncoderLayer(4, 2, 8)
    with pytest.raises(lt.InputError, match="batch_first=True"):
        lt.adapt(model, blocks=[model[2]], embedding=model[0])
