"""Builds the suite's images, and makes them available to the cluster.

STOKER_E2E_BUILD is a command that does so for `TAG DIR [--build-arg ...]`; the default is for kind.
STOKER_E2E_REPOSITORY is what the tags begin with.
STOKER_E2E_MIRROR=1 says that builds have no network, and that their base is the same Debian as this machine.
"""

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parent
LIBRARIES = ROOT / "build/e2e-libraries"  # what examples/image_folder.py needs beside Stoker
BASES = "venv", "conda", "system"
PYTHON = "3.11"  # the images'
# What the system's Python has before Stoker comes. Only the last is too old for it.
OLD = "pip", "numpy==1.26.4", "kubernetes==30.1.0", "cryptography==43.0.3", "prometheus-client==0.19.0"


def files_in(*paths):
    found = (each for path in paths for each in (path, *sorted(path.rglob("*"))))
    return [each for each in found if each.is_file() and "__pycache__" not in each.parts]


def context():
    """What .dockerignore lets through. Not every builder reads it before it copies the clone."""
    return files_in(
        *(ROOT / line[1:] for line in (ROOT / ".dockerignore").read_text().split() if line[0] == "!")
    )


def tag_of(name):
    """It follows the content, so that the tests never run a stale image."""
    digest = hashlib.sha256()
    for path in context() + files_in(
        *sorted(ROOT.glob("docker/*Dockerfile")), HERE / "training", Path(__file__)
    ):
        digest.update(path.read_bytes())
    return f"{os.environ.get('STOKER_E2E_REPOSITORY', 'localhost')}/stoker-{name}:{digest.hexdigest()[:12]}"


def run(*command, **options):
    return subprocess.run(command, check=True, **options)


def pip(*arguments):
    options = "--quiet", "--only-binary=:all:", f"--python-version={PYTHON}"
    run(sys.executable, "-m", "pip", *arguments, *options)


def build(name, dockerfile, folder, **arguments):
    shutil.copy(dockerfile, folder / "Dockerfile")
    command = shlex.split(os.environ.get("STOKER_E2E_BUILD", "")) or [HERE / "build-for-kind"]
    run(*command, tag_of(name), folder, *(f"--build-arg={key}={value}" for key, value in arguments.items()))


def make_mirror(folder):
    """An apt repository of the compiler, Python's headers and all that they depend on."""
    (folder / "partial").mkdir(parents=True)
    settings = "Dir::State::status=/dev/null", f"Dir::Cache::archives={folder}", "APT::Sandbox::User=root"
    options = "-qq", "--download-only", "--no-install-recommends", *(f"-o{each}" for each in settings)
    run("apt-get", "install", *options, "gcc", "libc6-dev", f"libpython{PYTHON}-dev")
    with open(folder / "Packages", "w") as index:
        for number, download in enumerate(sorted(folder.glob("*.deb"))):
            file = download.rename(folder / f"{number}.deb")  # apt would unquote its name
            fields = run("dpkg-deb", "--field", file, capture_output=True, text=True).stdout
            size, digest = file.stat().st_size, hashlib.sha256(file.read_bytes()).hexdigest()
            index.write(f"{fields}Filename: {file.name}\nSize: {size}\nSHA256: {digest}\n\n")


def build_bases(scratch, mirror):
    venv, conda, system = (shutil.copytree(HERE / "training", scratch / name) for name in BASES)
    build("venv-base", venv / "venv.Dockerfile", venv)

    options = "-q", "-y", "-c", "conda-forge", "--no-pyc", "--relocate-prefix=/opt/conda"
    run("micromamba", "create", *options, "-p", conda / "conda", f"python={PYTHON}", "pip", "numpy=1.26")
    build("conda-base", conda / "conda.Dockerfile", conda)

    pip("download", f"--dest={system / 'old'}", *OLD)
    if mirror:
        make_mirror(system / "mirror")
    build("system-base", system / "system.Dockerfile", system)


def build_with_stoker(folder, mirror):
    for path in context():
        copy = folder / path.relative_to(ROOT)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy)
    wheels = folder / "docker/wheels"
    offline = int(wheels.is_dir())

    def add_stoker(name, base):
        dockerfile = ROOT / "docker/training.Dockerfile"
        build(name, dockerfile, folder, TRAINING_IMAGE=tag_of(base), PIP_NO_INDEX=offline)

    build("worker", ROOT / "docker/Dockerfile", folder, PIP_NO_INDEX=offline)
    add_stoker("team", "venv-base")
    if offline:  # beside the newest, which wants NumPy 2
        pip("download", f"--dest={wheels}", "ml_dtypes", OLD[1])
    add_stoker("conda", "conda-base")
    if mirror:  # so that this build has to get a compiler, as one with a network does
        shutil.rmtree(next(wheels.glob("stoker-*")))
    add_stoker("system", "system-base")


def main():
    shutil.rmtree(LIBRARIES, ignore_errors=True)
    pip("install", "--no-compile", f"--target={LIBRARIES}", "pillow", "tqdm")
    mirror = os.environ.get("STOKER_E2E_MIRROR") == "1"
    with tempfile.TemporaryDirectory() as scratch:
        build_bases(Path(scratch), mirror)
        build_with_stoker(Path(scratch, "context"), mirror)


if __name__ == "__main__":
    main()
