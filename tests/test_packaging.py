import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MAPPED = ("instrument", "probes", "interventions")


def test_a_wheel_built_from_the_sdist_holds_every_file_and_nothing_at_the_top_level(tmp_path):
    clutter = shutil.ignore_patterns("__pycache__")
    for name in ("lenstap", *MAPPED):
        shutil.copytree(ROOT / name, tmp_path / name, symlinks=True, ignore=clutter)
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    expected = {
        f"{'lenstap/' * (name in MAPPED)}{path.relative_to(tmp_path).as_posix()}"
        for name in ("lenstap", *MAPPED)
        for path in (tmp_path / name).rglob("*")
        if path.is_file()
    }
    build = [sys.executable, "-m", "build", "--no-isolation"]
    done = subprocess.run(build, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
