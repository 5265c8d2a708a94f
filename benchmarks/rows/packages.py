"""Pillow on a worker whose Python lacks it: from connecting to the first batch of decoded JPEGs.

The worker runs in an environment that has all of this one's packages but Pillow, and listens on loopback. The
first run ships Pillow, and the second finds its job warm. The ceiling is a worker that has Pillow.
"""

import contextlib
import io
import json
import sysconfig
import tempfile
import time
import venv
from pathlib import Path

import numpy as np

from benchmarks.contestants import CEILING, STOKER, WORKERS
from benchmarks.pool import Pool
from benchmarks.report import Figure, Target
from benchmarks.runner import Runner, Values

BATCH_SIZE = 32
FIRST, SECOND, SET_UPS, SENT = "first batch, s", "first batch of the second run, s", "set-ups", "MiB shipped"


def measure(runner: Runner) -> list[Figure]:
    results = runner.compare(trial, [STOKER, CEILING])
    ours, installed = results[STOKER], results[CEILING]
    return [
        Figure(FIRST, ours[FIRST], "Pillow in the image", installed[FIRST], Target("value", "<=", 5)),
        Figure(SECOND, ours[SECOND], "Pillow in the image", installed[SECOND]),
        Figure(f"{SET_UPS} in both runs", ours[SET_UPS], target=Target("value", "=", 1)),
        Figure(SENT, ours[SENT]),
    ]


def trial(contestant: str) -> Values:
    from PIL import Image

    import stoker

    def decode(jpeg: bytes) -> np.ndarray:
        from PIL import Image

        return np.asarray(Image.open(io.BytesIO(jpeg)))

    pixels = np.random.default_rng(0).integers(256, size=(224, 224, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG")
    source, values = stoker.Map([file.getvalue()] * BATCH_SIZE, decode), {}
    with tempfile.TemporaryDirectory() as folder, Pool() as pool:
        python = environment_without(Path(folder), ("PIL", "pillow") if contestant == STOKER else ())
        worker = pool.start(WORKERS, wrapper=("sh", "-c", 'shift; exec "$0" "$@"', python))
        address = worker.address()
        for run in FIRST, SECOND:
            started = time.perf_counter()
            with (
                stoker.connect(address, token=pool.token) as cluster,
                stoker.Loader(source, BATCH_SIZE, cluster=cluster) as loader,
            ):
                batch = next(iter(loader))
                values[run] = time.perf_counter() - started
            if not np.array_equal(batch, [decode(file.getvalue())] * BATCH_SIZE):
                raise RuntimeError("the worker decoded other pixels than the trainer")
        events = [json.loads(line) for line in worker.log.read_text().splitlines() if line.startswith("{")]
    values[SET_UPS] = sum(event["event"] == "job_started" for event in events)
    values[SENT] = sum(event["bytes"] for event in events if event["event"] == "package_stored") / 2**20
    if contestant == STOKER and not values[SENT]:
        raise RuntimeError("the worker had Pillow after all")
    return values


def environment_without(folder: Path, hidden: tuple[str, ...]) -> str:
    """Returns its Python."""
    import stoker
    import stoker_protocol
    import stoker_worker

    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    own = [Path(package.__path__[0]) for package in (stoker, stoker_protocol, stoker_worker)]
    for entry in (*own, *Path(np.__file__).parents[1].iterdir()):
        if not entry.name.startswith(hidden) and entry.suffix != ".pth":
            with contextlib.suppress(FileExistsError):
                (site / entry.name).symlink_to(entry)
    return str(folder / "bin/python")
