"""Sweeps at any site, from a donor and by the loss, against plain torch hooks."""

import numpy as np
import pandas as pd
import pytest
import torch
from click.testing import CliRunner
from torch.nn.functional import cross_entropy

import lenstap as lt
from lenstap.cli.main import main
from lenstap.report.page import draw_page
from tests.matrix.oracle import hooked
from tests.models import Autoencoder, save_tiny, tiny_model, tiny_tokenizer, tiny_wordpiece

pytestmark = pytest.mark.filterwarnings("ignore::lenstap.LenstapWarning")
CLEAN = [[5, 6, 7, 8, 9, 10], [11, 12, 13, 14, 15]]
CORRUPT = [[5, 60, 7, 8, 9, 10], [11, 120, 13, 14, 15]]
ANSWERS = (30, 31)


def logits(model, prompt, *changes):
    with hooked(*changes):
        return model(torch.tensor([prompt])).logits[0]


def difference(model, prompt, *changes):
    return logits(model, prompt, *changes)[-1, 30:32].diff().neg()[0]


def output(model, module, prompt):
    seen = []
    logits(model, prompt, (module, seen.append))
    return seen[0].detach()


def writing(donor, index):
    def change(own):
        changed = own.clone()
        changed[index] = donor[index]
        return changed

    return change


def findings(result):
    page = draw_page(result.kind, result.tables, result.manifest, ())
    return " ".join([page.title, *page.findings])


def assert_patched(result, expected):
    """`expected` has a list over pairs for each cell."""
    expected = torch.tensor(
        [[torch.as_tensor(value).item() for value in cell] for cell in expected]
    )
    np.testing.assert_allclose(result.patching_pairs.patched, expected.flatten(), atol=2e-4)
    assert result.patching.effect.abs().max() > 5e-3


@pytest.mark.parametrize(
    ("site", "path"),
    [
        ("embed", "transformer.wte"),
        ("transformer.drop", None),
        ("transformer.h.2.mlp.act", None),
        ("transformer.h.2.ln_1", None),
        (-1, "transformer.ln_f"),
        ("transformer.ln_f", None),
        ("transformer.wte", None),
    ],
)
def test_one_site_is_swept_by_replay(site, path):
    model = tiny_model("gpt2")
    module, at = model.get_submodule(path or site), [1, 2, -1]
    options = {"site": site, "positions": at, "details": True}
    result = lt.sweep(model, CLEAN, CORRUPT, answers=ANSWERS, **options)

    def patched(clean, corrupt, position):
        change = writing(output(model, module, clean), np.s_[:, position])
        return difference(model, corrupt, (module, change))

    assert_patched(result, [map(patched, CLEAN, CORRUPT, [position] * 2) for position in at])
    assert result.manifest["engine"] == "replay"
    assert findings(result).startswith("Patching")


def test_a_routers_logits_are_swept_one_by_one():
    model = tiny_model("mixtral", num_local_experts=4, num_experts_per_tok=2)
    options = {"site": "router", "ablate": "zero", "neurons": slice(None), "details": True}
    result = lt.sweep(model, CLEAN, answers=ANSWERS, **options)
    expected = []
    for block in model.model.layers:
        for row in block.mlp.gate.weight.data:
            kept = row.clone()
            row.zero_()
            expected.append([difference(model, clean) for clean in CLEAN])
            row.copy_(kept)
    assert_patched(result, expected)


@pytest.mark.parametrize("ablate", [None, "zero", "mean"])
@pytest.mark.parametrize("method", ["exact", "attribution"])
def test_features_are_patched_through_the_decoder(ablate, method):
    model, sae = tiny_model("llama"), Autoencoder()
    block, features = model.model.layers[0], lt.features(1, encode=sae.encode, decode=sae.decode)
    chosen = [3, 17, 40] if method == "exact" else None
    options = {"neurons": chosen, "positions": [1, 2], "ablate": ablate, "method": method}
    result = lt.sweep(
        model, CLEAN, CORRUPT, answers=ANSWERS, site=features, details=True, **options
    )
    clean, corrupt = (
        torch.cat([sae.encode(output(model, block, one))[:, 1:3] for one in side]).detach()
        for side in (CLEAN, CORRUPT)
    )
    steps = {None: clean - corrupt, "zero": -clean, "mean": corrupt.mean(0) - clean}[ablate]

    def patched(pair, feature):
        prompt = (CLEAN if ablate else CORRUPT)[pair]
        shift, size = torch.zeros(len(prompt), 32), torch.zeros((), requires_grad=True)
        shift[1:3] = steps[pair, :, feature, None] * sae.down.weight.data[:, feature]
        if method == "exact":
            return difference(model, prompt, (block, lambda own: own + shift))
        plain = difference(model, prompt, (block, lambda own: own + size * shift))
        return plain + torch.autograd.grad(plain, size)[0]

    assert len(result.patching) == (3 if chosen else 48)
    some = result.patching_pairs.query("neuron in (3, 17, 40)")
    expected = [float(patched(pair, feature)) for feature in (3, 17, 40) for pair in (0, 1)]
    np.testing.assert_allclose(some.patched, expected, atol=2e-4)
    assert some.effect.abs().max() > 2e-3
    assert "an autoencoder's features" in findings(result)


class Normalising(Autoencoder):
    """As in SAELens, decode puts back the scale that the last encode took away."""

    def encode(self, states):
        self.scale = states.std(-1, keepdim=True)
        return super().encode(states / self.scale)

    def decode(self, features):
        return super().decode(features) * vars(self).pop("scale")


@pytest.mark.parametrize("neurons", [None, [3, 17]])
def test_an_autoencoder_that_remembers_a_scale_gets_the_patched_tokens_own(neurons):
    model, sae = tiny_model("llama"), Normalising()
    block, features = model.model.layers[0], lt.features(1, encode=sae.encode, decode=sae.decode)
    options = {"site": features, "neurons": neurons, "positions": [1], "details": True}
    result = lt.sweep(model, CLEAN, CORRUPT, answers=ANSWERS, **options)

    def patched(clean, corrupt, some):
        new, old = (output(model, block, prompt) for prompt in (clean, corrupt))
        step = (sae.encode(new) - sae.encode(old))[..., some] @ sae.down.weight[:, some].T
        return difference(model, corrupt, (block, writing(old + step * sae.scale, np.s_[:, 1])))

    cells = [[one] for one in neurons] if neurons else [slice(None)]
    assert_patched(result, [map(patched, CLEAN, CORRUPT, [some] * 2) for some in cells])


def test_a_decoder_without_a_gradient_cannot_be_screened():
    sae = Autoencoder()
    features = lt.features(1, encode=sae.encode, decode=torch.no_grad()(sae.decode))
    options = {"answers": ANSWERS, "site": features, "method": "attribution"}
    with pytest.raises(lt.InputError, match="decode gives none"):
        lt.sweep(tiny_model("llama"), CLEAN, CORRUPT, **options)


def test_a_donor_with_another_tokenizer_is_refused(tmp_path):
    model = lt.load_model(save_tiny(tmp_path / "model"))
    for part in (tiny_model(seed=1), tiny_wordpiece()):
        part.save_pretrained(tmp_path / "donor")
    with pytest.raises(lt.InputError, match="another tokenizer"):
        lt.sweep(model, CLEAN, donor=lt.load_model(str(tmp_path / "donor")), metric="kl")


def test_all_features_of_a_perfect_autoencoder_are_the_site_itself():
    model, turn = tiny_model("llama"), torch.linalg.qr(Autoencoder().down.weight.data[:, :32])[0]
    features = lt.features(
        "blocks.1.mlp_out", encode=lambda x: x @ turn, decode=lambda f: f @ turn.T
    )
    found, expected = (
        lt.sweep(model, CLEAN, CORRUPT, answers=ANSWERS, site=site).patched
        for site in (features, "blocks.1.mlp_out")
    )
    np.testing.assert_allclose(found, expected, atol=2e-4)
    assert expected.std() > 0.01


def test_saved_work_is_reused_only_for_the_same_autoencoder_and_donor(tmp_path):
    model, donor, sae = tiny_model("llama"), tiny_model("llama", seed=1), Autoencoder()
    features = lt.features(1, encode=sae.encode, decode=sae.decode)

    def experiments():
        lt.sweep(model, CLEAN, donor=donor, metric="kl", site=features, checkpoint=tmp_path)
        return len(list(tmp_path.iterdir()))

    assert [experiments(), experiments()] == [1, 1]
    sae.down.weight.data[0, 5] += 1e-3
    assert experiments() == 2
    donor.model.embed_tokens.weight.data[11] += 1
    assert experiments() == 3


@pytest.mark.parametrize("direction", ["denoise", "noise"])
def test_a_donor_shows_where_it_was_changed(direction):
    base, tuned = tiny_model("llama"), tiny_model("llama")
    tuned.model.layers[1].self_attn.q_proj.weight.data[16:24] *= -1
    options = {"site": "head", "metric": "kl", "direction": direction, "details": True}
    result = lt.sweep(base, CLEAN, None, donor=tuned, **options)
    table = result.patching.set_index(["layer", "head"])
    moved = table.recovery if direction == "denoise" else 1 - table.recovery
    assert moved[1, 2] == pytest.approx(1, abs=1e-3)
    assert moved.loc[:1].drop((1, 2)).abs().max() < 1e-3
    p, q = (
        torch.stack([logits(m, one)[-1] for one in CLEAN]).log_softmax(1) for m in (tuned, base)
    )
    assert table.corrupt[0, 0] == pytest.approx(float((p.exp() * (p - q)).sum(1).mean()), rel=1e-3)
    assert "in the donor" in findings(result)


@pytest.mark.parametrize(
    ("corrupt", "read"), [(None, None), (None, [0, -3]), (CORRUPT, slice(2, 9))]
)
def test_the_loss_is_that_of_the_positions_that_are_read(corrupt, read):
    model, at = tiny_model("gpt2"), [1, 3]
    options = {"site": "mlp_out", "positions": at, "ablate": None if corrupt else "zero"}
    result = lt.sweep(model, CLEAN, corrupt, metric="loss", read=read, details=True, **options)

    def patched(pair, block, position):
        prompt, donor = (corrupt or CLEAN)[pair], output(model, block.mlp, CLEAN[pair])
        change = writing(donor * bool(corrupt), np.s_[:, position])
        found = logits(model, prompt, (block.mlp, change))
        losses = cross_entropy(found[:-1], torch.tensor(prompt[1:]), reduction="none")
        return losses[[0, -2] if isinstance(read, list) else read or slice(None)].mean()

    cells = [(block, position) for block in model.transformer.h for position in at]
    assert_patched(result, [[patched(pair, *cell) for pair in (0, 1)] for cell in cells])
    assert result.manifest["engine"] == "replay"


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"metric": "loss"}, "differ in the tokens"),
        ({"metric": "loss", "read": -1}, "has no next token"),
        ({"metric": "loss", "answers": ANSWERS}, "takes no answers"),
        ({"read": 2}, "needs metric"),
        ({"site": "embed", "layers": [1]}, "one site"),
        ({"site": "router"}, "has no router"),
        ({"donor": lambda model: model}, "the model itself"),
        ({"donor": lambda _: tiny_model("llama", vocab_size=300)}, "vocab_size is 300"),
        ({"metric": lambda x, _: (x.argmax(1) == 3).float(), "method": "attribution"}, "gradient"),
    ],
)
def test_what_makes_no_sense_is_refused(options, says):
    model = tiny_model("llama")
    donor = options.get("donor", lambda _: None)(model)
    with pytest.raises(lt.InputError, match=says):
        lt.sweep(model, CLEAN, CORRUPT, **{"metric": "kl"} | options | {"donor": donor})


def test_the_command_takes_a_donor_a_module_and_the_loss(tmp_path):
    models, text = [tiny_model("llama", seed=seed) for seed in (0, 1)], "The color looked light"
    for name, model in zip("ab", models, strict=True):
        model.save_pretrained(tmp_path / name)
        tiny_tokenizer().save_pretrained(tmp_path / name)
    (tmp_path / "rows.csv").write_text(f"clean\n{text}\n")
    path = "model.layers.1.mlp.up_proj"
    given = f"patch {tmp_path}/rows.csv --model {tmp_path}/a --donor {tmp_path}/b --module {path}"
    done = CliRunner().invoke(main, f"{given} --metric loss --read 1: --out {tmp_path}/out")
    assert done.exit_code == 0, done.output
    options = {"site": path, "metric": "loss", "read": slice(1, None)}
    expected = lt.sweep(models[0], [text], donor=models[1], tokenizer=tiny_tokenizer(), **options)
    found = pd.read_csv(tmp_path / "out" / "patching.csv")
    np.testing.assert_allclose(found.patched, expected.patched, atol=1e-4)
