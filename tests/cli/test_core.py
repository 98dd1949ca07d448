"""The shared options and --out, through a small command of this file's own."""

import json
import os
import subprocess
import sys
import types
import warnings

import click
import pandas as pd
import pytest
import torch
from click.testing import CliRunner

from lenstap.cli import options, request
from lenstap.cli.main import COMMANDS, main
from lenstap.cli.ranks import join_ranks
from lenstap.cli.terminal import say_table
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


@pytest.mark.parametrize(
    ("before", "promise"),
    [
        (lambda out: None, "Interrupted.\n"),
        (lambda out: out.work_folder(), "repeat the command to go on.\n"),
        (lambda out: out.keep(numbers()), "The tables so far are saved in out/toy.\n"),
    ],
)
def test_ctrl_c_promises_only_what_the_command_has_kept(toy, before, promise):
    toy.work = lambda out: (before(out), failing(KeyboardInterrupt)(out))
    assert toy.run().stderr.endswith(promise)


def test_large_files_count_by_content_and_older_records_still_match(toy, tmp_path, monkeypatch):
    monkeypatch.setattr(request, "_SMALL_BYTES", 0)
    file, manifest = tmp_path / "in.txt", toy.out / "manifest.json"
    toy.run()
    os.utime(file, (0, 1))
    assert toy.run().exit_code == 0
    older = json.loads(manifest.read_text())
    older["request"]["settings"]["file"] = "1 bytes, modified at 1000000000"
    del older["request"]["settings"]["seed"]
    manifest.write_text(json.dumps(older))
    assert "different seed" in toy.run("--seed", "1").stderr
    assert toy.run().exit_code == 0
    file.write_text("2")
    os.utime(file, (0, 1))
    assert "different file" in toy.run().stderr


@pytest.mark.parametrize("value", ["nan", "9" * 40])
def test_no_option_of_any_command_takes_an_absurd_number(value, tmp_path):
    def commands(group, words):
        for name in group.list_commands(None):
            found = group.get_command(None, name)
            is_group = isinstance(found, click.Group)
            yield from commands(found, [*words, name]) if is_group else [([*words, name], found)]

    numeric, tried = click.types.IntParamType | click.types.FloatParamType, 0
    for words, command in commands(main, []):
        files = ["absent" for p in command.params if isinstance(p, click.Argument)]
        required = (p for p in command.params if p.required and isinstance(p, click.Option))
        files += [f"{p.opts[0]}=any" for p in required]
        for flag in (p.opts[0] for p in command.params if isinstance(p.type, numeric)):
            args = [*words, *files, flag, value, "--out", str(tmp_path)]
            refused = CliRunner().invoke(main, args)
            assert (refused.exit_code, flag in refused.stderr) == (2, True), args
            tried += 1
    assert tried > 20


def test_pairs_of_names_may_be_joined_or_repeated():
    @click.command()
    @options.columns
    def command(columns):
        click.echo(json.dumps(columns))

    given = ["--columns", "text=City, state,word = w", "--columns", "id=n"]
    printed = CliRunner().invoke(command, given).output
    assert json.loads(printed) == {"text": "City, state", "word": "w", "id": "n"}
    for slip in ("statement", "text=a,text=b"):
        assert "NAME=VALUE" in CliRunner().invoke(command, ["--columns", slip]).stderr


def test_a_long_table_keeps_the_rows_that_findings_name(capsys):
    say_table(pd.DataFrame({"n": range(100)}), named=(3, 77))
    lines = [line.strip() for line in capsys.readouterr().out.splitlines()]
    assert lines == ["n", *map(str, range(20)), "...", "77", "... and 79 more rows"]
