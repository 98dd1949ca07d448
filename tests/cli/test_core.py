"""The shared options and --out, through a small command of this file's own."""

import json
import subprocess
import sys
import types
import warnings

import click
import pytest
import torch
from click.testing import CliRunner

from lenstap.cli import options
from lenstap.cli.main import COMMANDS, main
from lenstap.cli.ranks import join_ranks
from lenstap.core.errors import LenstapError, warn
from tests.report.samples import contents, numbers


@pytest.fixture
def toy(monkeypatch, tmp_path):
    """`toy.run(...)` runs the command, which calls `toy.work` where others load a model."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.txt").write_text("1")
    state = types.SimpleNamespace(work=lambda out: None, out=tmp_path / "out" / "toy")

    @click.command()
    @click.argument("file", type=options.INPUT)
    @options.model()
    @options.seed
    @options.output
    def command(file, model, seed, out):
        out.check()
        state.work(out)
        out.finish(numbers(float(file.read_text())))

    monkeypatch.setitem(COMMANDS, "toy", "")
    monkeypatch.setitem(sys.modules, "lenstap.cli.toy", types.SimpleNamespace(command=command))
    state.run = lambda *args, file="in.txt": CliRunner().invoke(main, ["toy", file, *args])
    return state


def failing(error):
    def work(out):
        raise error

    return work


def test_the_same_request_can_be_repeated_whatever_its_file_is_called(toy, tmp_path):
    assert toy.run().exit_code == 0
    (toy.out / "notes.txt").write_text("mine")
    (tmp_path / "in.txt").rename("moved.txt")
    again = toy.run("--device", "cpu", "--figure-format", "SVG", file="moved.txt")
    assert again.exit_code == 0
    assert "Mind it." in again.stdout
    assert (toy.out / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("args", "text", "cause"),
    [(["--seed", "1"], "1", "seed"), (["--model", "gpt2"], "1", "model"), ([], "2", "file")],
)
def test_other_results_are_refused_before_the_work(toy, tmp_path, args, text, cause):
    toy.run()
    before = contents(toy.out)
    (tmp_path / "in.txt").write_text(text)
    toy.work = failing(LenstapError("the model does not load"))
    refused = toy.run(*args)
    assert refused.exit_code == 2
    assert f"different {cause};" in refused.stderr
    assert toy.run(*args, "--overwrite").exit_code == 1
    assert contents(toy.out) == before
    toy.work = lambda out: None
    assert toy.run(*args, "--overwrite").exit_code == 0


def test_a_model_folder_that_has_changed_is_another_model(toy, tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "weights").write_text("1")
    assert [toy.run("--model", name).exit_code for name in ("model", "./model/")] == [0, 0]
    (tmp_path / "model" / "weights").write_text("2")
    assert toy.run("--model", "model").exit_code == 2


def test_foreign_files_are_refused_and_outlive_overwrite(toy):
    toy.out.mkdir(parents=True)
    (toy.out / "values.csv").write_text("mine")
    assert "such as values.csv" in toy.run().stderr
    assert toy.run("--overwrite").exit_code == 0
    assert (toy.out / "values.csv").read_text() == "mine"
    assert "is a file" in toy.run("--out", "in.txt/below").stderr


def test_ctrl_c_keeps_finished_work_for_the_same_request_alone(toy):
    def interrupted(out):
        (out.work_folder() / "part").write_text("done")
        raise KeyboardInterrupt

    toy.work, found = interrupted, []
    stopped = toy.run()
    assert (stopped.exit_code, "Interrupted" in stopped.stderr) == (130, True)
    toy.work = lambda out: found.append([path.name for path in out.work_folder().iterdir()])
    assert "unfinished results" in toy.run("--seed", "1").stderr
    assert toy.run().exit_code == 0
    assert not (toy.out / ".unfinished").exists()
    resume, toy.work = toy.work, interrupted
    toy.run()
    toy.work = resume
    assert toy.run("--seed", "1", "--overwrite").exit_code == 0
    assert found == [["part"], []]


def test_kept_tables_can_be_drawn_after_ctrl_c(toy):
    def interrupted(out):
        out.keep(numbers(8.25))
        raise KeyboardInterrupt

    toy.work = interrupted
    toy.run()
    assert "8.25" in CliRunner().invoke(main, ["report", str(toy.out)]).stdout
    assert (toy.out / "report.html").exists()


def test_a_request_that_did_nothing_does_not_hold_the_folder(toy):
    toy.work = lambda out: (out.work_folder(), failing(LenstapError("bad"))(out))
    assert toy.run("--seed", "1").exit_code == 1
    toy.work = lambda out: None
    assert toy.run().exit_code == 0


def test_results_that_arrive_meanwhile_are_not_overwritten(toy):
    def rival(out):
        toy.work = lambda out: None
        toy.run("--seed", "1")

    toy.work = rival
    assert toy.run().exit_code == 2
    assert json.loads((toy.out / "manifest.json").read_text())["request"]["settings"]["seed"] == 1


def test_warnings_and_errors_are_clean_lines(toy):
    def noisy(out):
        warn("twice \x1b[2J")
        warn("twice \x1b[2J")
        warnings.warn("a library's own", FutureWarning, stacklevel=1)
        raise OSError(28, "No space left on device")

    toy.work = noisy
    assert toy.run().stderr.splitlines() == [
        r"Warning: twice \x1b[2J",
        "Error: [Errno 28] No space left on device",
    ]


def test_running_out_of_memory_is_one_line_and_other_faults_keep_their_traceback(toy):
    toy.work = failing(torch.OutOfMemoryError("Tried to allocate 2.00 GiB"))
    result = toy.run()
    assert result.exit_code == 1
    assert result.stderr.startswith("Error: out of memory (Tried to allocate 2.00 GiB)")
    toy.work = failing(fault := RuntimeError("a fault"))
    assert toy.run().exception is fault


def test_a_rank_waits_days_for_slower_ones(monkeypatch):
    asked = {}
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setattr(torch.distributed, "init_process_group", lambda _, **how: asked.update(how))
    monkeypatch.setattr(torch.distributed, "destroy_process_group", lambda: None)
    with click.Context(main):
        assert join_ranks("cpu") == "cpu"
    assert asked["timeout"].days >= 7


def test_only_the_first_rank_saves_and_prints(toy, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    result = toy.run()
    assert (result.exit_code, result.output, toy.out.exists()) == (0, "", False)


def test_report_says_when_there_is_nothing_to_draw(tmp_path):
    result = CliRunner().invoke(main, ["report", str(tmp_path)])
    assert (result.exit_code, "holds no results" in result.stderr) == (2, True)


def test_help_imports_no_heavy_library():
    script = (
        "import sys; from lenstap.cli.main import COMMANDS, main\n"
        "for args in ([], *([name] for name in COMMANDS)):\n"
        "    main([*args, '--help'], standalone_mode=False)\n"
        "heavy = {'torch', 'transformers', 'pandas', 'matplotlib'} & set(sys.modules)\n"
        "assert not heavy, heavy"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Usage:") == len(COMMANDS) + 1
