import io
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch

import lenstap as lt
from tests.instrument.two_ranks import observed_training
from tests.models import tiny_model
from tests.watching import assert_equal


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    command = [sys.executable, "-m", "tests.instrument.two_ranks", folder]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return folder


@pytest.mark.parametrize("name", ["ddp", "fsdp2"])
def test_two_ranks_train_unchanged_and_equal_one_process(folder, name, tmp_path):
    _, expected = observed_training(tiny_model("llama"), slice(0, 2), tmp_path / "one")
    for rank in range(2):
        plain, watched, tables = torch.load(folder / f"{name}-{rank}.pt")
        assert_equal(watched, plain)
        for table, whole in zip(tables, expected, strict=True):
            table = pd.read_json(io.StringIO(table))
            pd.testing.assert_frame_equal(table, whole, check_dtype=False, atol=1e-5, rtol=1e-4)
    two, one = lt.load(folder / name), lt.load(tmp_path / "one")
    columns = ["step", "position", "token_id"]
    assert two.tokens[columns].equals(one.tokens[columns])
    torch.testing.assert_close(two.states(3), one.states(3), atol=1e-4, rtol=1e-4)
