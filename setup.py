"""Compiles the inner loops. Where that fails, Stoker is installed without them, and runs slower ones.

With STOKER_REQUIRE_COMPILED=1, the failure is an error. All the rest is in pyproject.toml.
"""

import os
import sys
import tempfile
from pathlib import Path

import numpy
from setuptools import Extension, setup

os.environ["CC"] = os.environ.get("CC") or "cc"  # and not the one that built Python, which may not be here

loops = [
    Extension(
        ".".join(source.with_suffix("").parts[1:]),
        [str(source)],
        include_dirs=[numpy.get_include()],
        extra_compile_args=["-O2"],  # whatever CFLAGS has
        optional=os.environ.get("STOKER_REQUIRE_COMPILED") != "1",
    )
    for source in sorted([*Path("protocol").rglob("*.c"), *Path("worker").rglob("*.c")])
]

# The clone may be read-only, and a build folder that is kept would put deleted files into the next wheel.
with tempfile.TemporaryDirectory() as scratch:
    egg_info = {} if "sdist" in sys.argv else {"egg_base": scratch}
    setup(ext_modules=loops, options={"build": {"build_base": scratch}, "egg_info": egg_info})
