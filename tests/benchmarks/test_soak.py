"""The soak passes what is right, and each of its checks fails what is wrong."""

import copy
import math
import subprocess
import sys
from itertools import islice
from pathlib import Path

import psutil
import pytest
from benchmarks.soak import corpus, gauges, sources
from benchmarks.soak.audit import Audit, Place, WrongBatch
from benchmarks.soak.mix_audit import MixAudit, MixPlace
from benchmarks.soak.reference import BATCH_SIZE, WORKLOADS, Workload
from benchmarks.soak.run import leftovers
from coordination import PATIENCE
from processes import write_files
from workers import PACKAGES, environment

import stoker

pytestmark = pytest.mark.long

SEED = 5


@pytest.fixture(autouse=True)
def quick_samples(monkeypatch):
    monkeypatch.setattr(sources, "SAMPLE_SECONDS", 0)


def inline(workload):
    return stoker.Loader(batch_size=BATCH_SIZE, seed=SEED, workers=0, **workload.arguments)


@pytest.mark.parametrize("name", WORKLOADS)
def test_the_reference_and_a_loader_agree(name):
    audit = Audit(WORKLOADS[name], SEED, Place())
    with inline(WORKLOADS[name]) as loader:
        for epoch in range(2):
            for batch in loader:
                audit.check(batch, epoch)
    assert audit.place == Place(epoch=2, checked=52)


def flip_a_bit(batch):
    batch["data"][-1, -1, -1, -1] ^= 1


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda batches: flip_a_bit(batches[3]), "batch 3 of epoch 0 has wrong bytes"),
        (lambda batches: batches[3].update(data=batches[3]["data"].view("int8")), "batch 3 .* wrong bytes"),
        (lambda batches: batches[3]["name"].reverse(), "batch 3 .* wrong bytes"),
        (lambda batches: batches.insert(3, batches[1]), "batch 3 .* repeats a sample"),
        (lambda batches: batches.pop(3), "batch 3 .* out of order"),
    ],
)
def test_a_wrong_batch_is_named(spoil, complaint):
    audit = Audit(WORKLOADS["crops"], SEED, Place())
    with inline(WORKLOADS["crops"]) as loader:
        batches = list(islice(loader, 5))
    spoil(batches)
    with pytest.raises(WrongBatch, match=complaint):
        for batch in batches:
            audit.check(batch, 0)


def test_a_batch_that_changes_after_its_delivery_is_caught():
    audit = Audit(WORKLOADS["crops"], SEED, Place())
    with inline(WORKLOADS["crops"]) as loader, pytest.raises(WrongBatch, match="changed while"):
        for batch in loader:
            audit.check(batch, 0)
            flip_a_bit(batch)


def test_a_sample_that_the_reference_loses_too_is_missed():
    crops = WORKLOADS["crops"]
    short = Workload(crops.arguments, crops.make, crops.collate, lambda *at: list(crops.rows(*at))[:-1])
    audit = Audit(short, SEED, Place())
    with inline(crops) as loader, pytest.raises(WrongBatch, match="epoch 0 lacks the samples"):
        for batch in loader:
            audit.check(batch, 0)


@pytest.fixture
def mix_steps(tmp_path):
    """As two ranks would take them, into a second pass."""
    corpus.write(tmp_path)
    with stoker.Loader(
        corpus.pipeline(tmp_path), 20, shuffle=True, seed=SEED, steps=math.inf, workers=0
    ) as loader:
        batches = list(map(copy.deepcopy, islice(loader, 24)))
    return [batches[at : at + 2] for at in range(0, len(batches), 2)]


def test_the_mixs_reference_goes_on_from_a_saved_place(mix_steps):
    place = MixPlace()
    for step in mix_steps:
        MixAudit(SEED, place).check(step, 20)
    assert (place.checked, sum(place.taken.values())) == (12, 480)


@pytest.mark.parametrize(
    "spoil", [list.reverse, lambda step: step[0]["segments"].__setitem__((-1, -1), 7)], ids=["ranks", "byte"]
)
def test_a_wrong_batch_of_the_mix_is_named(mix_steps, spoil):
    audit = MixAudit(SEED, MixPlace())
    spoil(mix_steps[3])
    with pytest.raises(WrongBatch, match="rank 0 of 2 at row 120 has wrong bytes"):
        for step in mix_steps:
            audit.check(step, 20)


@pytest.fixture
def obedient(closing):
    """A process, and a function that has it run a line."""
    code = "import mmap, os, sys\nfrom stoker_protocol.system.syscalls import memfd_create\n"
    code += "kept = []\nfor line in sys.stdin: exec(line); print(flush=True)"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = closing(subprocess.Popen([sys.executable, "-c", code], text=True, **pipes))

    def run(line):
        print(line, file=process.stdin, flush=True)
        assert process.stdout.readline()

    return psutil.Process(process.pid), run


@pytest.mark.parametrize(
    ("line", "units"),
    [
        ("kept = [b'x' * 9_000_000, open(os.devnull), mmap.mmap(-1, 1)]", []),
        ("kept.append(b'x' * (9_000_000 if len(kept) == 8 else 1))", []),  # one step is no leak
        ("kept.append(b'x' * 500_000)", ["MB of PSS"]),
        ("kept = kept or memfd_create('a'); os.write(kept, bytes(500_000))", ["MB in memfds"]),
        ("kept.append(open(os.devnull))", ["descriptors"]),
        ("kept += mmap.mmap(-1, 1), mmap.mmap(-1, 1)", ["mappings"]),
    ],
)
def test_a_leak_is_told_from_a_level_process(obedient, line, units):
    process, run = obedient
    watch = gauges.Gauges()
    for _ in range(gauges.MIN_SAMPLES):
        run(line)
        watch.sample([("subject", process)])
    (trend,) = watch.trends()
    assert [unit for unit in gauges.UNITS if any(unit in leak for leak in trend.leaks())] == units


def test_a_process_or_a_file_that_is_left_behind_is_named(obedient, tmp_path):
    found = leftovers({str(tmp_path), str(tmp_path / "gone")}, grace=0)
    assert f"process {obedient[0].pid} was left behind" in found
    assert [line for line in found if str(tmp_path) in line] == [f"{tmp_path} was left behind"]


def soak(folder, *arguments):
    return subprocess.run(
        [sys.executable, "-m", "benchmarks.soak", "--minutes", "0.005", "--seed", "1", *arguments],
        cwd=Path(__file__).parents[2],
        env=environment({"TMPDIR": str(folder), "PYTHONPATH": ":".join([str(folder), *PACKAGES])}),
        capture_output=True,
        text=True,
        timeout=2 * PATIENCE,
    )


def test_the_command_passes_and_leaves_no_logs(tmp_path):
    result = soak(tmp_path, "embedded")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "1 trainer's executor killed" in result.stdout
    assert "too short to judge" in result.stdout
    assert not list(tmp_path.iterdir())


def test_the_command_fails_on_one_wrong_byte_and_keeps_the_logs(tmp_path):
    plant = """
        import sys
        if "benchmarks.soak.trainer" in sys.orig_argv:
            import stoker
            def spoiled(loader, honest=stoker.Loader.__iter__):
                for batch in honest(loader):
                    batch["data"][0, 0, 0, 0] ^= 1
                    yield batch
            stoker.Loader.__iter__ = spoiled
    """
    write_files(tmp_path, {"sitecustomize.py": plant})
    result = soak(tmp_path, "embedded")
    assert result.returncode == 1
    assert "FAILED: embedded ended by itself" in result.stdout
    assert "batch 0 of epoch 0 has wrong bytes" in result.stdout
    assert list(tmp_path.glob("soak-*/embedded.log"))
