"""Builds the bundle for the Python that runs this: `python benchmarks/bundle/pack.py FOLDER`."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
MAX_BYTES = 60_000_000
EXTRA = ("pynrrd",)  # what the benchmarks need and Stoker does not
TOO_LARGE = {"numpy", "pandas", "scikit-image"}  # for spares
FOLDERS = ("benchmarks", "tests/support", "tests/trainer_client/outputs")
FILES = ("pyproject.toml", "tests/conftest.py", "tests/trainer_client/conftest.py")


def canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def add_wheels(folder: Path, spares: Path) -> None:
    """Stoker's, and those of all that it needs. The stock image's are spares, for an image that lacks one."""
    command = [sys.executable, "-m", "pip", "wheel", "--quiet", "--prefer-binary", "--wheel-dir"]
    env = os.environ | {"STOKER_REQUIRE_COMPILED": "1"}
    lines = (HERE / "stock.txt").read_text().splitlines()
    stock = {canonical(line) for line in lines if not line.startswith("#")}
    subprocess.run([*command, str(folder), str(ROOT), *EXTRA], check=True, env=env)
    subprocess.run([*command, str(spares), *sorted(stock - TOO_LARGE)], check=True)
    for wheels, unwanted in (folder, stock), (spares, TOO_LARGE):
        for wheel in list(wheels.iterdir()):
            if canonical(wheel.name.partition("-")[0]) in unwanted:
                wheel.unlink()


def pack(bundle: Path) -> None:
    bundle.mkdir(parents=True)
    add_wheels(bundle / "wheels", bundle / "spares")
    for name in FOLDERS:
        shutil.copytree(ROOT / name, bundle / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in FILES:
        shutil.copy(ROOT / name, bundle / name)
    shutil.copy(HERE / "start.py", bundle / "__main__.py")

    size = sum(path.stat().st_size for path in bundle.rglob("*") if path.is_file())
    if size >= MAX_BYTES:
        sys.exit(f"{bundle} has {size / 1e6:.1f} MB, and must stay under {MAX_BYTES / 1e6:.0f}")
    print(f"{bundle} has {size / 1e6:.1f} MB. On the GPU's machine, run: python3 {bundle} RESULTS_FOLDER")


if __name__ == "__main__":
    pack(Path(sys.argv[1]))
