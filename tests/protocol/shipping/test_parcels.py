"""What a trainer packs for a worker that lacks a module, and what it refuses to."""

import pytest
from environments import install
from msgspec.structs import replace

from stoker_protocol.messages import wire
from stoker_protocol.shipping import distributions, parcels

HERE = wire.Platform("x86_64", "cpython-311-x86_64-linux-gnu", "glibc 2.39")
COMPILED = {"fast/__init__.py": "", "fast/core.so": b"\x7fELF\0GLIBC_2.17\0GLIBC_2.28\0"}


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setattr(parcels, "this_platform", lambda: HERE)
    return tmp_path / "site-packages"


def pack(site, module, *, present=(), kept=(), platform=HERE, most=1 << 20):
    return parcels.pack(
        [str(site)], wire.Need([module], list(present), list(kept), platform, "the limit"), most
    )


def names(parcel):
    return [package.name for package in parcel.answer.packages]


def test_requirements_come_along_unless_the_worker_has_them_or_they_are_extras_or_editable(site):
    requires = ["Deep_One>=1", "common", "docs; extra == 'docs'", "absent; os_name == 'nt'", "mine", "stoker"]
    install(site, "top", {"top.py": ""}, requires=requires)
    install(
        site, "deep_one", {"deep/__init__.py": ""}, requires=["top", "deeper (>=1); python_version > '3'"]
    )
    for name in ("deeper", "common", "docs", "stoker", "topmost"):
        install(site, name, {f"{name}.py": ""})
    install(site, "mine", {"mine.pth": "/src"}, extra={"direct_url.json": '{"dir_info": {"editable": true}}'})
    assert names(pack(site, "top", present=["common"])) == ["top", "deep-one", "deeper"]


def test_it_has_bundled_libraries_but_no_scripts_and_no_bytecode(site):
    files = {
        "a/__init__.py": "code",
        "a.libs/libz.so.1": "z",
        "../bin/a": "",
        "a/__pycache__/x.pyc": "",
        "a/gone.py": "",
    }
    install(site, "a", files)
    (site / "a/gone.py").unlink()
    parcel = pack(site, "a")
    listed = [name for name, _, _ in parcel.answer.packages[0].files]
    assert listed == [
        "a-1.0.dist-info/METADATA",
        "a-1.0.dist-info/WHEEL",
        "a.libs/libz.so.1",
        "a/__init__.py",
    ]
    assert parcel.endswith(b"zcode")


def test_one_part_of_a_namespace_package_goes_alone(site):
    for name in "ab":
        install(site, f"cloud_{name}", {f"cloud/{name}/__init__.py": ""})
    assert [names(pack(site, module)) for module in ("cloud.b", "cloud.c")] == [["cloud-b"], []]


def test_what_a_worker_keeps_is_named_and_not_sent_until_its_content_changes(site):
    install(site, "a", {"a.py": "1"})
    kept = [pack(site, "a").answer.packages[0].digest]
    again = pack(site, "a", kept=kept)
    assert (names(again), len(again)) == (["a"], 0)
    (site / "a.py").write_text("2")
    assert pack(site, "a", kept=kept).endswith(b"2")


def test_a_stamp_follows_the_wheel_and_not_its_installer(site):
    def stamp(code, installer):
        install(site, "a", {"a.py": code}, extra={"INSTALLER": installer})
        return distributions.installed_in([str(site)])["a"].stamp()

    assert stamp("1", "pip") == stamp("1", "uv") != stamp("2", "uv")


@pytest.mark.parametrize(
    ("differing", "refusal"),
    [
        ({"machine": "aarch64"}, "fast 1.0 is compiled for x86_64, and the worker has aarch64"),
        ({"libc": "musl"}, "fast 1.0 is compiled for glibc, and the worker has musl"),
        ({"abi": "pypy"}, "fast 1.0 is compiled for cpython-311-x86_64-linux-gnu, and the worker has pypy"),
        ({"libc": "glibc 2.27"}, "fast 1.0 needs glibc 2.28, and the worker has glibc 2.27"),
        ({"libc": "glibc 2.28"}, ""),
    ],
)
def test_compiled_files_must_fit_the_worker_and_plain_python_need_not(site, differing, refusal):
    install(site, "fast", COMPILED, tag="cp311-cp311-linux_x86_64")
    install(site, "plain", {"plain.py": ""})
    assert pack(site, "fast", platform=replace(HERE, **differing)).answer.refusal == refusal
    assert names(pack(site, "plain", platform=replace(HERE, **differing))) == ["plain"]


def test_other_refusals_say_why(site):
    install(site, "small", {"small.py": ""}, requires=["large"])
    install(site, "large", {"large.py": bytes(2 << 20)})
    install(site, "fast", COMPILED, tag="cp311-cp311-linux_x86_64", extra={"INSTALLER": "conda\n"})
    (site / "copied.py").touch()
    for module, words in {
        "small": "2.0 MiB, most of it for large 1.0, and the limit is 1.0 MiB",
        "fast": "compiled by conda",
        "copied": "no installer has recorded",
    }.items():
        parcel = pack(site, module)
        assert words in parcel.answer.refusal
        assert (names(parcel), len(parcel)) == ([], 0)
