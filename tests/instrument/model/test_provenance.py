"""Whether this is the same model."""

import hashlib
import shutil

import accelerate
import peft
import pytest
import torch

import lenstap as lt
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.provenance import altering, fingerprint
from tests.models import save_tiny, tiny_adapted, tiny_model


def of(model, **more):
    return fingerprint(Anatomy.of(model), **more)


def test_name_folder_offloading_and_mode_do_not_count(tmp_path):
    shutil.copytree(save_tiny(tmp_path / "a", "llama"), tmp_path / "b", copy_function=shutil.copy)
    twins = [
        *(lt.load_model(tmp_path / name) for name in "ab"),
        tiny_model("llama", use_cache=False).train(),
        accelerate.cpu_offload(tiny_model("llama"), torch.device("cpu")),
    ]
    assert {of(twin) for twin in twins} == {of(tiny_model("llama"))}


@pytest.mark.cuda
def test_the_device_does_not_count():
    assert of(tiny_model("llama").bfloat16().cuda()) == of(tiny_model("llama").bfloat16())


def test_one_weight_or_setting_counts():
    changed, offloaded, written = tiny_model(), tiny_model(), tiny_adapted()
    changed.transformer.h[1].mlp.c_proj.weight.data[1, 2] = 0
    offloaded.transformer.h[2].mlp.c_proj.weight.data[1, 2] = 0
    written.module.head.bias.data[7] += 1e-3
    models = [
        *(tiny_model(), tiny_model().half(), tiny_model(activation_function="relu"), changed),
        *(accelerate.cpu_offload(offloaded, torch.device("cpu")), tiny_adapted(), written),
    ]
    assert len({of(model) for model in models}) == len(models)


def test_adapters_count_as_they_are_switched():
    settings = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(tiny_model("llama"), settings)
    model.add_adapter("second", settings)
    seen = [of(model)]
    with model.disable_adapter():
        seen.append(of(model))
    assert of(model) == seen[0]
    with peft.helpers.rescale_adapter_scale(model, 0.5):
        seen.append(of(model))
    model.set_adapter("second")
    assert len({*seen, of(model)}) == 4


def test_an_open_edit_counts_by_what_it_holds():
    anatomy = Anatomy.of(tiny_model())

    def inside(*description):
        with altering(anatomy, *description):
            return of(anatomy.model)

    plain, long = of(anatomy), torch.zeros(5000)
    assert inside("site", long) == inside("site", long.clone())
    others = [inside("site", long.index_fill(0, torch.tensor(2500), 1)), inside("other", long)]
    others += [inside("site", torch.neg), inside("site", torch.neg)]
    assert len({plain, inside("site", long), *others}) == 6
    assert of(anatomy) == plain


def test_a_fingerprint_of_format_1_still_matches():
    model, total = tiny_model(), hashlib.sha256()
    for weight in model.parameters():
        total.update(weight.detach().flatten()[:: weight.numel() // 1024 | 1].numpy().tobytes())
    stored = f"torch.float32 {total.hexdigest()[:16]}"
    assert of(model, like=stored) == stored != of(tiny_model(seed=1), like=stored)
    with altering(Anatomy.of(model), "site"):
        assert of(model, like=stored) != stored
