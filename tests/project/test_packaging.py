"""The one wheel installs from a file and from a git URL, and runs away from the checkout."""

import os
import shutil
import subprocess
import venv
from pathlib import Path

import numpy as np
import pytest

import stoker

ROOT = Path(__file__).parents[2]
FOLDERS = ("protocol", "worker", "trainer_client")
LOOPS = (
    "stoker_protocol._packed_rows",
    "stoker_protocol._padding",
    "stoker_worker._copying",
    "stoker_worker._rows",
    "stoker_worker._seeding",
)
PROGRAM = """
import sys, stoker, stoker_protocol, stoker_worker.executor.rows

for package in (stoker, stoker_protocol, stoker_worker):
    assert package.__file__.startswith(sys.prefix), package.__file__
for start in ("fork", "spawn"):
    with stoker.Loader(range(10), 4, workers=2, start=start) as loader:
        print([batch.tolist() for batch in loader])
print(stoker_worker.executor.rows.CompiledLoop is not None)
"""

pytestmark = [pytest.mark.long, pytest.mark.timeout(120)]
needs_compiler = pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")


def run(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def project(tmp_path):
    """A copy of what the wheel is made from."""
    folder = tmp_path / "project"
    for name in FOLDERS:
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__", "*.so"))
    for name in ("pyproject.toml", "README.md", "setup.py", "MANIFEST.in"):
        shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture
def python(tmp_path, monkeypatch):
    """Of a new venv. It borrows the dependencies and pip of this one, so that no test needs a network.

    It does not get the editable Stoker: .pth files are not read in a folder that a .pth file adds.
    """
    monkeypatch.delenv("STOKER_REQUIRE_COMPILED", raising=False)
    venv.create(tmp_path / "venv")
    (site_packages(tmp_path) / "dependencies.pth").write_text(str(Path(np.__file__).parents[1]))
    return tmp_path / "venv/bin/python"


def site_packages(tmp_path):
    return next(tmp_path.glob("venv/lib/*/site-packages"))


def install(python, *what):
    options = ("--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed", "--no-compile")
    run(python, "-m", "pip", "install", *options, *what, cwd=python.parent)


def files_of(folder, *patterns):
    return {str(path.relative_to(folder)) for each in patterns for path in folder.glob(f"stoker*/**/{each}")}


def built(python, project, kind):
    run(python, "-m", "build", f"--{kind}", "--no-isolation", project, cwd=python.parent)
    (file,) = (project / "dist").iterdir()
    assert file.name.startswith(f"stoker-{stoker.__version__}")
    return file


def git_url(project):
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    run("git", "init", "--quiet", cwd=project)
    run("git", "add", ".", cwd=project)
    run("git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-qm", "all", cwd=project)
    return f"git+{project.as_uri()}"


@pytest.mark.parametrize(
    ("kind", "compiles"),
    [("wheel", False), *(pytest.param(kind, True, marks=needs_compiler) for kind in ("sdist", "git"))],
)
def test_an_installed_copy_runs(project, python, tmp_path, monkeypatch, kind, compiles):
    monkeypatch.setenv("CC", "cc" if compiles else str(tmp_path / "absent"))
    install(python, git_url(project) if kind == "git" else built(python, project, kind))
    shipped = "*.py", "*.pyi", "py.typed"
    expected = set().union(*(files_of(project / name, *shipped) for name in FOLDERS))
    assert files_of(site_packages(tmp_path), *shipped, "*.[ch]") == expected
    assert len(files_of(site_packages(tmp_path), "*.so")) == compiles * len(LOOPS)
    shutil.rmtree(project)
    *batches, compiled = run(python, "-c", PROGRAM, cwd=tmp_path).splitlines()
    assert batches == 2 * ["[[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]"]
    assert compiled == str(compiles)


def test_a_failed_compile_is_an_error_on_request(project, python, monkeypatch):
    monkeypatch.setenv("CC", shutil.which("false"))
    monkeypatch.setenv("STOKER_REQUIRE_COMPILED", "1")
    with pytest.raises(AssertionError, match=r"false'.* (failed with|returned non-zero) exit"):
        install(python, project)


@needs_compiler
def test_an_editable_install_compiles_in_place(project, python, tmp_path):
    before = set(os.listdir(project))
    install(python, "--editable", project)
    assert set(os.listdir(project)) == before
    for name in LOOPS:
        file = run(python, "-c", f"import {name} as loop; print(loop.__file__)", cwd=tmp_path)
        assert Path(file).is_relative_to(project)
