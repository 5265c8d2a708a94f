"""Which modules are the user's own."""

import json
import os

import numpy as np
import pytest

from stoker_protocol.inspection import origins
from stoker_protocol.shipping import imports, user_code


@pytest.mark.parametrize(
    ("path", "rest"),
    [
        ("/opt/venv/lib/python3.11/site-packages/PIL/Image.py", "PIL/Image.py"),
        ("/usr/lib/python3/dist-packages/a/site-packages/b.py", "b.py"),
        ("site-packages/b.py", "b.py"),
        ("/home/me/ml-packages/data.py", None),
    ],
)
def test_only_an_environments_folder_holds_installed_packages(path, rest):
    assert origins.below_packages(path) == rest
    assert origins.is_installed(path) == (rest is not None)


def test_pythons_and_pips_files_are_installed():
    assert origins.is_installed(json.__file__) and origins.is_installed(np.__file__)
    assert not origins.is_installed(__file__)


def test_a_module_that_would_be_shipped_is_also_watched_for_edits(tmp_path, monkeypatch):
    path = tmp_path / "ml-packages/watched.py"
    path.parent.mkdir()
    path.write_text("SIZE = 224")
    monkeypatch.syspath_prepend(path.parent)
    __import__("watched")
    assert list(user_code.files_for(["watched"])) == ["watched.py"]
    assert os.fsencode(path) in imports.stamps()
    assert "watched.SIZE" in imports.variables()
