import zlib
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from click.testing import CliRunner
from scipy.linalg import orthogonal_procrustes
from scipy.stats import ortho_group

import lenstap as lt
from lenstap.cli.main import main
from lenstap.interventions.engine.execution import Execution
from lenstap.readers.corpus import as_corpus
from lenstap.studies.corpus.rotation import Rotation
from lenstap.studies.corpus.study import Feeder
from lenstap.studies.sources import LiveSource
from tests.interventions.planted import planted_tokenizer
from tests.models import VOCAB, WIDTH, tiny_model

TOKENIZER = planted_tokenizer()
TEXTS = [
    " ".join(f"w{id_}" for id_ in np.random.default_rng(n).integers(0, 300, 5 + n % 7))
    for n in range(90)
]
SHARES = ["cosine", "unmapped", "rotated", "linear", "unseen"]


def rotation(model, fill=None, memory_mb=None, texts=TEXTS, **cutting):
    """The table alone, without the corpus study's other probes."""
    cutting |= {"length": 16, "bos": None, "max_tokens": None}
    source = LiveSource.of(model, as_corpus(texts), TOKENIZER, **cutting)
    table = Rotation(source, memory_mb, seed=0).table(fill or Feeder(Execution()).fill)
    return table.reset_index(drop=True)


def test_a_planted_rotation_is_found_and_noise_is_not():
    model = tiny_model("llama")
    torch.nn.init.normal_(model.model.embed_tokens.weight)
    turn = torch.tensor(ortho_group.rvs(WIDTH, random_state=0)).float()
    first, second, third = model.model.layers
    first.register_forward_hook(lambda _, args, __: 7 * args[0] @ turn + 3)
    second.register_forward_hook(lambda _, __, output: torch.randn_like(output))
    third.register_forward_hook(lambda _, __, output: torch.full_like(output, 0.1))
    result = lt.corpus(model, TEXTS, tokenizer=TOKENIZER, rotation=True)
    kept, turned, noise, constant, _ = result.rotation.itertuples()
    assert kept.cosine == pytest.approx(1) and kept.unmapped == 1
    assert turned.rotated == turned.linear == turned.unseen == 1 and turned.n_unseen > 5
    assert max(abs(turned.cosine), turned.unmapped, turned.shuffled) < 0.1
    assert max(noise.rotated, noise.linear) < 0.1
    assert constant.rotated == constant.linear == constant.unmapped == 0
    assert kept.n_candidates == VOCAB


def test_the_streamed_fit_equals_a_direct_one_in_float64():
    model = tiny_model().double()
    table = model.transformer.wte.weight.detach().numpy()
    sides = {False: [], True: []}
    for text in TEXTS:
        ids = torch.tensor([TOKENIZER(text).input_ids])
        state = model(ids, output_hidden_states=True).hidden_states[1]
        sides[zlib.crc32(f"0{text!r}".encode()) < 0.15 * 2**32].append((state[0, 1:], ids[0, 1:]))
    (x, fitted), (new, tested) = (
        [torch.cat(part).detach().numpy() for part in zip(*side, strict=True)]
        for side in sides.values()
    )
    z, z_new = ((each - x.mean(0)) / x.std(0) for each in (x, new))
    centred = table - table[fitted].mean(0)
    ridge = np.linalg.solve(z.T @ z + 0.01 * len(z) * np.eye(WIDTH), z.T @ centred[fitted])
    units = centred / np.linalg.norm(centred, axis=1, keepdims=True)
    maps = (np.eye(WIDTH), orthogonal_procrustes(z, centred[fitted])[0], ridge)
    found = [(z_new @ matrix @ units.T).argmax(1) == tested for matrix in maps]
    cosine = torch.cosine_similarity(torch.tensor(new), torch.tensor(table[tested])).mean()
    wanted = [cosine, *np.mean(found, 1), found[2][~np.isin(tested, fitted)].mean()]
    assert 0.02 < wanted[2] < 0.98  # Or a wrong map could give the same share.
    row = rotation(model, batch_tokens=64).iloc[1]
    np.testing.assert_allclose(row[SHARES].to_numpy(float), wanted, atol=1e-6)
    assert (row.n, row.n_fitted) == (len(tested), len(fitted))


def test_batches_passes_and_shares_of_ranks_change_nothing():
    model, passes = tiny_model().double(), []

    def by_two_ranks(source, probe, states, stage):
        batches, other = list(source.batches()), probe.empty()
        source.feed([(probe, states)], iter(batches[::2]))
        source.feed([(other, states)], iter(batches[1::2]))
        passes.append(stage)
        return probe.merge(other.empty().load_state_dict(other.state_dict()))

    split = rotation(model, by_two_ranks, memory_mb=1.2, batch_tokens=64)
    pd.testing.assert_frame_equal(split, rotation(model))
    assert passes.count("fit") > 1


def test_what_cannot_be_done_is_refused(tmp_path):
    model = tiny_model()
    study = partial(lt.corpus, tokenizer=TOKENIZER, rotation=True)
    with pytest.raises(lt.InputError, match="one side without tokens"):
        study(model, TEXTS[:1] * 50)
    with pytest.raises(lt.InputError, match="one state of width 32 needs"):
        rotation(model, memory_mb=1)
    lt.capture_corpus(model, TEXTS[:2], tmp_path / "run", tokenizer=TOKENIZER)
    with pytest.raises(lt.InputError, match="embedding table, which a stored run lacks"):
        study(lt.load(tmp_path / "run"))


def test_the_command_draws_it(model_folder, tmp_path):
    (tmp_path / "t.txt").write_text("\n".join(f"the light of {n} banks" for n in range(30)))
    flags = ["--model", model_folder, "--rotation", "--out", str(tmp_path / "out")]
    done = CliRunner().invoke(main, ["corpus", str(tmp_path / "t.txt"), *flags])
    assert done.exit_code == 0, done.output
    assert pd.read_csv(tmp_path / "out" / "rotation.csv").rotated.between(0, 1).all()
    assert (tmp_path / "out" / "rotation.png").exists()


@pytest.mark.cuda
def test_a_gpu_stays_within_the_budget_and_gives_the_cpus_table():
    model = tiny_model()
    options = {"memory_mb": 2, "batch_tokens": 128, "texts": TEXTS[:40]}
    wanted = rotation(model, **options)
    model.cuda()(torch.ones(1, 4, dtype=torch.long).cuda())  # cuBLAS takes its workspace.
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    pd.testing.assert_frame_equal(rotation(model, **options), wanted, atol=1e-4)
    assert torch.cuda.max_memory_allocated() - before <= 2 * 2**20
