"""The examples run as they stand, each in an empty folder."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import lenstap as lt

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples"
pytestmark = pytest.mark.pretrained


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["example"])


def run(name):
    return runpy.run_path(str(EXAMPLES / name), run_name="__main__")


def test_every_example_is_run():
    source = "".join(file.read_text("utf-8") for file in Path(__file__).parent.rglob("test_*.py"))
    assert [file.name for file in EXAMPLES.glob("*.py") if file.name not in source] == []


def test_a_training_loop_and_reading_its_run_with_h5py():
    run("training_loop.py")
    stored = lt.load("out/training/run")
    assert list(stored.tokens.step.unique()) == [0, 2, 4]
    assert Path("out/training/report/state_by_step.png").exists()
    assert torch.equal(torch.from_numpy(run("read_with_h5py.py")["hidden"]), stored.states(7))


def test_the_trainer():
    assert list(run("trainer.py")["tracker"].compute().step.unique()) == [0, 2, 4]
    (events,) = Path("out/trainer").rglob("events.out.*")
    assert b"lenstap/identity/state_03" in events.read_bytes()


def test_your_own_word():
    names = run("own_word.py")
    assert names["drift"].separation.query("metric == 'cosine'").p.min() < 0.05
    assert names["causal"].verdicts.verdict[3] == "drives the logits"
    assert Path("out/mouse/effects.csv").exists()


def test_steering_and_erasing():
    names = run("steer_and_erase.py")
    assert list(names["result"].verdicts.verdict) == ["drives the logits"]
    assert (names["plain"].split()[2], names["steered"].split()[2]) == ("is", "are")
    assert names["before"] > 0.95 and 0.4 <= names["after"] <= 0.6
    assert names["trace"] < 0.68  # On 40 texts, chance stays under this 99 times in 100.


def test_steering_a_chat_model(monkeypatch):
    sweep = lt.steering_sweep

    def one_setting(model, found, prompts, **options):
        small = {"states": [24], "strengths": [1], "max_new_tokens": 10}
        return sweep(model, found, prompts[:2], **options | small)

    monkeypatch.setattr(lt, "steering_sweep", one_setting)
    names = run("steer_a_chat.py")
    plain, steered = names["result"].curve.itertuples()
    assert steered.score > 0.1 and plain.score == steered.random_score == 0
    assert names["french"](names["erased"]) < names["french"](names["plain"])


def test_an_ioi_sweep():
    cells = run("ioi_sweep.py")["stream"].patching
    # The prompts differ in one token, so restoring it before the first block restores all.
    assert sorted(cells[cells.layer == 0].recovery.round(3))[-2:] == [0, 1]


def test_a_memory_profile():
    names = run("memory_profile.py")
    forward = names["memory"].compute().query("phase == 'forward'")
    assert forward.parameter_bytes.sum() == 4 * names["model"].num_parameters()


def test_torchrun():
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command = [
        *launcher,
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
        EXAMPLES / "many_ranks.py",
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert lt.load("out/ranks").tokens.groupby("rank").text.nunique().to_dict() == {0: 2, 1: 2}


def test_training_from_the_store():
    names = run("train_from_store.py")
    assert names["accuracy"][0] == 0.5 and names["accuracy"][3] > 0.9 and names["explained"] > 0.5


def test_sense_features():
    names = run("sense_features.py")
    assert (
        names["whole"].recovery > names["found"].recovery > max(names["shares"] + names["turned"])
    )
