"""The one wheel installs from a file and from a git URL, and runs away from the checkout."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PROGRAM = """
import sys, stoker, stoker_protocol, stoker_worker.rows

for package in (stoker, stoker_protocol, stoker_worker):
    assert package.__file__.startswith(sys.prefix), package.__file__
for start in ("fork", "spawn"):
    with stoker.Loader(range(10), 4, workers=2, start=start) as loader:
        print([batch.tolist() for batch in loader])
print(stoker_worker.rows.RowWriter.__name__)
"""


def run(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def project(tmp_path):
    """A copy of what the wheel is made from."""
    folder = tmp_path / "project"
    for name in ("protocol", "worker", "trainer_client"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "hatch_build.py"):
        shutil.copy(ROOT / name, folder)
    return folder


def built_file(project):
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", cwd=project)
    (wheel,) = (project / "dist").iterdir()
    return str(wheel)


def git_url(project):
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    run("git", "init", "--quiet", cwd=project)
    run("git", "add", ".", cwd=project)
    run("git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-qm", "all", cwd=project)
    return f"git+{project.as_uri()}"


@pytest.mark.timeout(120)
@pytest.mark.parametrize(("requirement", "compiler"), [(built_file, "absent"), (git_url, "cc")])
def test_an_installed_copy_runs(project, tmp_path, monkeypatch, requirement, compiler):
    if compiler == "cc" and not shutil.which("cc"):
        pytest.skip("there is no C compiler")
    monkeypatch.setenv("CC", compiler if compiler == "cc" else str(tmp_path / compiler))
    prefix = tmp_path / "venv"
    venv.create(prefix)
    python = prefix / "bin/python"
    # The dependencies and pip come from this environment, so that the test needs no network. Its own
    # editable Stoker does not: .pth files are not read in a folder that a .pth file adds.
    (next(prefix.glob("lib/*/site-packages")) / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    options = ("--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed")
    run(python, "-m", "pip", "install", *options, requirement(project), cwd=tmp_path)
    shutil.rmtree(project)
    *batches, writer = run(python, "-c", PROGRAM, cwd=tmp_path).splitlines()
    assert batches == 2 * ["[[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]"]
    assert writer == ("CompiledWriter" if compiler == "cc" else "GeneratedWriter")
