"""Builds the suite's images, and makes them available to the cluster.

STOKER_E2E_BUILD is a command that does so for `TAG DIR [--build-arg ...]`; the default is for kind.
STOKER_E2E_REPOSITORY is what the tags begin with.
"""

import hashlib
import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parent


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
    for path in context() + files_in(*sorted(ROOT.glob("docker/*Dockerfile")), HERE / "training"):
        digest.update(path.read_bytes())
    return f"{os.environ.get('STOKER_E2E_REPOSITORY', 'localhost')}/stoker-{name}:{digest.hexdigest()[:12]}"


def build(name, folder, **arguments):
    command = shlex.split(os.environ.get("STOKER_E2E_BUILD", "")) or [HERE / "build-for-kind"]
    flags = [f"--build-arg={key}={value}" for key, value in arguments.items()]
    subprocess.run([*command, tag_of(name), folder, *flags], check=True)


def main():
    build("training", HERE / "training")
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary, "context")
        for path in context():
            copy = folder / path.relative_to(ROOT)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, copy)
        shutil.copy(ROOT / "docker/Dockerfile", folder)
        offline = int((folder / "docker/wheels").is_dir())
        build("worker", folder, PIP_NO_INDEX=offline)
        shutil.copy(ROOT / "docker/training.Dockerfile", folder / "Dockerfile")
        build("team", folder, TRAINING_IMAGE=tag_of("training"), PIP_NO_INDEX=offline)


if __name__ == "__main__":
    main()
