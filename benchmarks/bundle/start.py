"""The packed bundle's `__main__.py`: installs its wheels in a temporary folder, and runs the steps."""

import importlib.metadata
import os
import subprocess
import sys
import tempfile
from pathlib import Path

PIP = ("-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--no-cache-dir")


def is_lacking(wheel: Path) -> bool:
    return not any(importlib.metadata.distributions(name=wheel.name.partition("-")[0]))


def main() -> int:
    bundle = Path(__file__).resolve().parent
    with tempfile.TemporaryDirectory(prefix="stoker-bundle-") as site:
        wheels = sorted((bundle / "wheels").glob("*.whl"))
        wheels += filter(is_lacking, sorted((bundle / "spares").glob("*.whl")))
        quiet = os.environ | {"PIP_ROOT_USER_ACTION": "ignore"}
        if subprocess.run([sys.executable, *PIP, "--target", site, *wheels], env=quiet).returncode:
            version = "{}.{}".format(*sys.version_info)
            sys.exit(
                f"The wheels did not install. For this Python, run `make gpu-bundle BUNDLE_PYTHON={version}`."
            )
        paths = os.pathsep.join(filter(None, [site, str(bundle), os.environ.get("PYTHONPATH")]))
        # -P, or a checkout in the working folder would take the bundle's place.
        command = [sys.executable, "-P", "-m", "benchmarks.bundle", *sys.argv[1:]]
        return subprocess.run(command, env=os.environ | {"PYTHONPATH": paths}).returncode


if __name__ == "__main__":
    sys.exit(main())
