"""The steps that the Dockerfiles share. Each runs under the Python that is to have Stoker.

wheel FOLDER      leaves a wheel with the compiled loops there. It may install a compiler, so it belongs in a
                  stage that is thrown away
install FOLDER    installs that wheel with the k8s extra, and keeps the packages that are there as they are
offline           fills docker/wheels, for builds that have no network
"""

import contextlib
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import tomllib
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path

from pip._vendor.packaging.requirements import InvalidRequirement, Requirement
from pip._vendor.packaging.utils import canonicalize_name
from pip._vendor.packaging.version import InvalidVersion, Version

ROOT = Path(__file__).resolve().parents[1]  # which every other path starts from
WHEELS = Path("docker/wheels")
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
INIT = "dumb-init==1.2.5.post1"
LOOPS = "stoker_protocol._packed_rows, stoker_protocol._padding, "
LOOPS += "stoker_worker._copying, stoker_worker._rows, stoker_worker._seeding"
MUST_COMPILE = os.environ.setdefault("STOKER_REQUIRE_COMPILED", "1") == "1"

NO_COMPILER = """\
Stoker's loops need a C compiler and Python's headers. The image lacks them, and they could not be installed.
With no network, run `make wheels` on a machine that has them and the image's Python version, and again after
any change to Stoker. To do with the slower loops in Python, add --build-arg STOKER_REQUIRE_COMPILED=0."""
NO_FIT = f"""\
Stoker was not installed. If pip tells of a conflict with a constraint, that is a package of the image:
upgrade it there first. With no network, {WHEELS} may lack releases that fit the image. Fill it with
`PIP_CONSTRAINT=FILE make wheels`, where FILE has the image's `pip list --format=freeze`."""


def run(*command: str | Path) -> bool:
    return subprocess.run(command).returncode == 0


def pip(*arguments: str | Path, failure: str = "pip has failed, for the reason above.") -> None:
    if not run(sys.executable, "-m", "pip", *arguments):
        sys.exit(failure)


def local_wheels() -> list[str]:
    return [f"--find-links={WHEELS}"] if WHEELS.is_dir() else []


def prebuilt_folder() -> Path:
    """It is named after the sources and this Python's ABI, so that no image gets a stale wheel."""
    digest = hashlib.sha256(sysconfig.get_config_var("SOABI").encode())
    files = [path for name in ("protocol", "worker", "trainer_client") for path in Path(name).rglob("*")]
    for path in sorted([Path("pyproject.toml"), Path("setup.py"), *files]):
        if path.suffix in (".c", ".h", ".py", ".pyi", ".toml"):
            digest.update(bytes(path) + path.read_bytes())
    return WHEELS / f"stoker-{digest.hexdigest()[:16]}"


def ensure_compiler() -> bool:
    has_headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    if has_headers and shutil.which(shlex.split(os.environ.get("CC") or "cc")[0]):
        return True
    python = f"python{sysconfig.get_python_version()}"
    if shutil.which("apt-get"):
        os.environ["DEBIAN_FRONTEND"] = "noninteractive"
        run("apt-get", "update", "-qq")  # which also fails for a source that is not needed
        packages = ["gcc", "libc6-dev", *([] if has_headers else [f"lib{python}-dev"])]
        return run("apt-get", "install", "-qq", "--no-install-recommends", *packages)
    if dnf := shutil.which("dnf") or shutil.which("microdnf"):
        return run(dnf, "install", "-y", "gcc", *([] if has_headers else [f"{python}-devel"]))
    return False


def needs_of(distributions: Iterable[metadata.Distribution]) -> Iterator[Requirement]:
    for text in (text for each in distributions for text in each.requires or ()):
        with contextlib.suppress(InvalidRequirement):
            need = Requirement(text)
            if not need.marker or need.marker.evaluate({"extra": ""}):
                need.name = canonicalize_name(need.name)
                yield need


def pins() -> list[str]:
    """One for each installed package, but for those that are older than Stoker can use. Those must still
    suit the other packages, which pip would not see to."""
    needs = PROJECT["project"]["dependencies"] + PROJECT["project"]["optional-dependencies"]["k8s"] + [INIT]
    bounds = {canonicalize_name(each.name): each.specifier for each in map(Requirement, needs)}
    # Of two with one name, Python imports the first.
    installed = {canonicalize_name(each.name or ""): each for each in reversed([*metadata.distributions()])}
    kept = []
    for name in sorted(installed.keys() - {"", "stoker"}):
        try:
            version = Version(installed[name].version)
        except InvalidVersion:  # some of a distribution's own, which pip ignores too
            continue
        if name in bounds and not bounds[name].contains(version, prereleases=True):
            print(f"WARNING: {name} {version} is replaced, since Stoker needs {bounds[name]}", flush=True)
            kept += [f"{name}{each.specifier}" for each in needs_of(installed.values()) if each.name == name]
        else:
            kept.append(f"{name}=={version}")
    return kept


def wheel(folder: str) -> None:
    if prebuilt_folder().is_dir():
        shutil.copytree(prebuilt_folder(), folder)
    elif ensure_compiler() or not MUST_COMPILE:
        pip("wheel", "--no-cache-dir", "--no-deps", *local_wheels(), f"--wheel-dir={folder}", ".")
    else:
        sys.exit(NO_COMPILER)


def install(folder: str) -> None:
    (file,) = Path(folder).glob("*.whl")
    os.environ["PIP_BREAK_SYSTEM_PACKAGES"] = "1"  # as an option, it would stop a pip before 23
    command = "install", "--no-cache-dir", "--no-user", *local_wheels()
    if any(metadata.distributions(name="stoker")):  # pip would keep one that has the same version
        pip(*command, "--force-reinstall", "--no-deps", file)
    with tempfile.TemporaryDirectory() as scratch:
        constraints = Path(scratch, "constraints.txt")
        constraints.write_text("\n".join(pins()))
        pip(*command, f"--constraint={constraints}", f"{file}[k8s]", INIT, failure=NO_FIT)
    if MUST_COMPILE and not run(sys.executable, "-c", f"import {LOOPS}"):
        sys.exit("The compiled loops do not load in this image, for the reason above.")


def offline() -> None:
    shutil.rmtree(WHEELS, ignore_errors=True)
    pip("wheel", "--quiet", "--no-deps", f"--wheel-dir={prebuilt_folder()}", ".")
    (file,) = prebuilt_folder().iterdir()
    needs = f"{file}[k8s]", INIT, *PROJECT["build-system"]["requires"]
    pip("download", "--quiet", "--prefer-binary", f"--dest={WHEELS}", *needs)
    (WHEELS / file.name).unlink()


if __name__ == "__main__":
    os.chdir(ROOT)
    match sys.argv[1:]:
        case ["wheel", folder]:
            wheel(folder)
        case ["install", folder]:
            install(folder)
        case ["offline"]:
            offline()
        case _:
            sys.exit(__doc__)
