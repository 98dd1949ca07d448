"""Programs, probes and results folders of each release, against what that release gave."""

import json
import pickle
import shutil
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from matplotlib.figure import Figure
from transformers import AutoTokenizer

import lenstap as lt
from lenstap.cli.main import main
from tests.released import interface, make, program, second_program

RELEASES = FIRST, SECOND = "d51bf34", "bae2016"
# These depend on the machine, on torch's version, or on a method that has been corrected since.
ONLY_THE_COLUMNS = ("memory.", "estimate.", "check.", "causal.", "capture.stored")
# Senses now count equally. That moves `within` where they differ in size, as they do in each part
# of a jackknife. tests/probes holds these columns against an oracle.
BY_SIZE = ["within", "separation", "standard_error", "low", "high", "chance", "p"]
REWEIGHTED = dict.fromkeys(["separation", "gaps", "significance"], BY_SIZE) | {
    "interval": ["standard_error", "low", "high"],
    # A leader's score is now its exact effect alone, and random circuits are drawn another way.
    "circuit.scores": ["score"],
    "circuit.edges": ["score"],
    "circuit.faithfulness": ["random", "random_low", "random_high", "random_edges"],
    "drift.separation": [
        f + end for f in ("", "adjusted_", "z_scored_") for end in ("low", "high")
    ],
}
# A budget changes no result, and the program's sweep holds that None means the released direction.
NOW_NONE = ("memory_mb", "direction")
#: Defaults that were changed on purpose. A call that gave the old one still means the same.
NEW_DEFAULTS = {("lenstap:causal", "placebos"), ("lenstap:steer", "strength")}
NEW_DEFAULTS |= {("lenstap:circuit", "sizes"), ("lenstap:circuit", "exact_pairs")}


def only(release):
    return pytest.mark.parametrize("released", [release], indirect=True)


@pytest.fixture(scope="module", params=RELEASES)
def released(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("released") / request.param
    shutil.unpack_archive(Path(__file__).with_name(f"{request.param}.zip"), folder)
    return folder


@pytest.fixture(scope="module")
def loaded(released):
    with chdir(released):
        return lt.load_model("model", device="cpu"), AutoTokenizer.from_pretrained("model")


def assert_as_released(name, table, released):
    """Columns may have been added since."""
    then = pd.read_parquet(released / "tables" / f"{name}.parquet")
    assert set(then) <= set(table), name
    then = then.drop(columns=REWEIGHTED.get(name, []), errors="ignore")
    then = then.drop(columns=[column for column in then if column.startswith("latency")])
    if name == "corpus.words":  # Rounding used to break the tie where context is 1 throughout.
        then["lowest_state"] = then["lowest_state"].where(then["lowest"] < 1 - 1e-9, 0)
    if name == "sweep.patching_pairs":  # A ratio to a tiny gap magnifies a processor's rounding.
        gaps = (then["clean"] - then["corrupt"]).abs().to_numpy()
        table, then = (t.assign(recovery=t["recovery"] * gaps / gaps.max()) for t in (table, then))
    if "token" in then:  # Bytes and unknown ids used to be spelt as U+FFFD, or as nothing.
        is_spelt = ~(then["token"].str.contains("\ufffd") | (then["token"] == ""))
        then["token"] = then["token"].where(is_spelt, table["token"].to_numpy())
    if not name.startswith(ONLY_THE_COLUMNS):
        now, then = (t[list(then)].reset_index(drop=True) for t in (table, then))
        now, then = (t.astype(object).where(t.notna(), np.nan).infer_objects() for t in (now, then))
        pd.testing.assert_frame_equal(now, then, check_dtype=False, atol=1e-4, rtol=1e-4, obj=name)


def test_a_released_program_gives_the_released_tables(released, loaded, tmp_path):
    shutil.copytree(released / "model", tmp_path / "model")
    tables, _ = make.run_programs(released.name, *loaded, tmp_path)
    differences = []
    for file in sorted((released / "tables").iterdir()):
        try:
            assert_as_released(file.stem, tables[file.stem], released)
        except AssertionError as difference:
            differences.append(str(difference))
    assert not differences, "\n".join(differences)


@pytest.mark.parametrize("saved_as", ["pickle", "state_dict"])
def test_released_probes_go_on_where_they_stopped(saved_as, released, loaded):
    model, tokenizer = loaded
    old = pickle.loads((released / "probes.pickle").read_bytes())
    probes = old
    if saved_as == "state_dict":
        probes = program.every_probe(old["context"]._baseline, tokenizer)
        for name, probe in probes.items():
            with np.load(released / f"{name}.npz") as arrays:
                probe.load_state_dict(arrays)
    program.run_steps(model, probes.values(), [2, 3])
    for name, probe in probes.items():
        assert_as_released(name, pickle.loads(pickle.dumps(probe)).compute(), released)


def test_a_released_run_gives_the_tables_that_it_gave_live(released, loaded):
    run = lt.load(released / "run")
    probes = program.every_probe(program.baseline_of(loaded[0]), loaded[1])
    run.feed(*probes.values())
    for name, probe in probes.items():
        assert_as_released(name, probe.compute(), released)
    assert_as_released("tokens", run.tokens, released)


def test_a_released_capture_is_known_as_finished(released, loaded, tmp_path):
    shutil.copytree(released / "texts", tmp_path / "texts")
    result = lt.capture_corpus(loaded[0], program.TEXTS, tmp_path / "texts", tokenizer=loaded[1])
    assert result.manifest["resumed_steps"] == result.manifest["n_steps"] > 0
    assert_as_released("capture.identity", result.identity, released)


@only(SECOND)
def test_released_sites_and_directions_are_read_as_they_were(released, loaded):
    direction = lt.load_direction(released / "results" / "causal", 1)
    tables = second_program.reading_sites(released) | second_program.steering(loaded[0], direction)
    for name, table in tables.items():
        assert_as_released(name, table, released)


FOLDERS = {
    FIRST: "capture causal check comparison corpus decisions drift memory sweep tracker estimate "
    "windows",
    SECOND: "ablation causal circuit compare decisions edges trace",
}


@pytest.mark.parametrize(
    ("released", "kind"),
    [(release, kind) for release, kinds in FOLDERS.items() for kind in kinds.split()],
    indirect=["released"],
)
def test_a_released_results_folder_is_drawn_again(kind, released, monkeypatch):
    # Every figure is still built. Turning it into pixels is slow, and is tested with each page.
    monkeypatch.setattr(Figure, "savefig", lambda figure, file, **_: file.write(b"picture"))
    folder = released / "results" / kind
    tables = {file: file.read_bytes() for file in folder.glob("*.csv")}
    outcome = CliRunner().invoke(main, ["report", str(folder)], catch_exceptions=False)
    assert outcome.exit_code == 0, outcome.output
    page = (folder / "report.html").read_text()
    assert tables and all(file.name in page for file in tables)
    assert tables == {file: file.read_bytes() for file in tables}


def test_released_calls_still_bind_and_mean_the_same(released):
    changed = []
    for name, then in json.loads((released / "interface.json").read_text())["signatures"].items():
        now = interface.parameters(interface.resolve(name))
        placed = [p for p in then if "POSITIONAL" in p[1]]
        assert [p[:2] for p in now[: len(placed)]] == [p[:2] for p in placed], name
        defaults = {p[0]: p[2] for p in now if not p[1].startswith("VAR_")}
        for parameter, kind, default in then:
            if not kind.startswith("VAR_"):
                default_now = defaults.pop(parameter, None)
                is_same = default in ("required", default_now) or parameter in NOW_NONE
                is_same |= (name, parameter) in NEW_DEFAULTS
                if not (default_now and is_same):
                    changed.append((name, parameter, default, default_now))
        assert "required" not in defaults.values(), name
    assert not changed


def test_released_flags_are_still_taken(released):
    now = interface.flags()
    for flag, then in json.loads((released / "interface.json").read_text())["flags"].items():
        (required, is_switch, choices), (was_required, was_switch, old_choices) = now[flag], then
        assert is_switch == was_switch and required <= was_required, flag
        assert not choices or set(old_choices) <= set(choices), flag
    known = json.loads((released / "interface.json").read_text())["flags"]
    commands = {flag.rpartition(" ")[0] for flag in known}
    added = [flag for flag in now if flag not in known and flag.rpartition(" ")[0] in commands]
    assert not [flag for flag in added if now[flag][0]]
