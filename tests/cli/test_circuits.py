import json

import numpy as np
import pandas as pd
from click.testing import CliRunner

import lenstap as lt
from lenstap.cli.main import main

NOUNS = ["light", "bank", "lead", "team"]
PAIRS = pd.DataFrame(
    [
        {"clean": f"the {a} of the", "corrupted": f"the {b} of the", "correct_idx": 5}
        for a in NOUNS
        for b in NOUNS
        if a != b
    ]
).assign(incorrect_idx=range(6, 18))


def run(command, pairs, folder, model, *flags):
    pairs.to_csv(folder / "pairs.csv")
    arguments = [command, str(folder / "pairs.csv"), "--model", model, "--out", str(folder / "out")]
    return CliRunner().invoke(main, [*arguments, *flags])


def test_edges_writes_the_python_twins_table(model_folder, tmp_path):
    done = run("edges", PAIRS, tmp_path, model_folder, "--sender", "m0", "--direction", "noise")
    assert done.exit_code == 0, done.output
    answers = PAIRS[["correct_idx", "incorrect_idx"]].to_numpy()
    task = lt.load_model(model_folder), list(PAIRS.clean), list(PAIRS.corrupted)
    expected = lt.edges(*task, answers=answers, senders=["m0"], direction="noise")
    np.testing.assert_allclose(pd.read_csv(tmp_path / "out/edges.csv").effect, expected.effect)
    assert "The path from block 0's MLP to" in done.output


def test_circuit_saves_its_graph_and_names_a_ragged_row(model_folder, tmp_path):
    ragged = PAIRS.assign(clean=[*PAIRS.clean[:-1], "the bank"])
    flags = ["--size", "30", "--leaders", "10"]
    refused = run("circuit", ragged, tmp_path, model_folder, *flags)
    assert refused.exit_code == 2 and "must be equally long" in refused.output
    done = run("circuit", ragged, tmp_path, model_folder, *flags, "--skip-bad-rows")
    assert done.exit_code == 0, done.output
    edges = pd.read_csv(tmp_path / "out/edges.csv")
    graph = json.loads((tmp_path / "out/circuit.json").read_text())
    inside = {name for name, edge in graph["edges"].items() if edge["in_graph"]}
    assert inside == set(edges.sender + "->" + edges.receiver)
    assert f"A circuit of {len(edges)} of the model's 262 edges" in " ".join(done.output.split())


def test_circuit_learns_on_groups_and_its_folder_is_tested_again(model_folder, tmp_path):
    # Mirrored pairs stay together in any case.
    pairs, again = PAIRS.assign(Frame=["a", *"bb", "a", *"b" * 8]), tmp_path / "again"
    flags = ["--size", "30", "--steps", "2", "--groups"]
    refused = run("circuit", pairs, tmp_path, model_folder, *flags, "template")
    assert refused.exit_code == 2 and "template" in refused.output
    done = run("circuit", pairs, tmp_path, model_folder, *flags, "Frame")
    assert done.exit_code == 0, done.output
    assert any(f"on {n} pairs" in " ".join(done.output.split()) for n in (2, 10))
    again.mkdir()
    done = run("circuit", PAIRS, again, model_folder, "--edges", str(tmp_path / "out"))
    assert done.exit_code == 0, done.output
    first, second = (pd.read_csv(folder / "out/edges.csv") for folder in (tmp_path, again))
    assert set(first.sender + first.receiver) == set(second.sender + second.receiver)
    assert f"The given circuit of {len(first)} of" in " ".join(done.output.split())
