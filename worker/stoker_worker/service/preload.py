"""A job that the worker sets up by itself, and keeps."""

import os
import subprocess
import sys
from pathlib import Path

from stoker_protocol.messages.tasks import Broken, Notice
from stoker_protocol.shipping.snapshot_link import SnapshotLink
from stoker_protocol.system import channel
from stoker_protocol.system.loop import Loop
from stoker_worker.process import environment
from stoker_worker.service.jobs import Jobs, WarmJob
from stoker_worker.service.log import log

_RETRY_SECONDS = 30.0
_FIRST_IMPORT_RETRY_SECONDS = 1.0


class Preload:
    preloads = True
    priority = 1.0
    author = ""

    def __init__(self, loop: Loop, jobs: Jobs, target: str) -> None:
        self._loop = loop
        self._jobs = jobs
        self._target = target
        self._job: WarmJob | None = None
        self._was_warm = self._closed = False
        self._delay = _FIRST_IMPORT_RETRY_SECONDS
        self._import()

    @property
    def warm(self) -> bool:
        """It stays true while a trainer's refresh() rebuilds the job, or all workers would leave at once."""
        self._was_warm = self._job is not None and (self._was_warm or self._job.ready)
        return self._was_warm

    def close(self) -> None:
        self._closed = True
        self._snapshot.close()
        self._reap()

    def notice(self, notice: Notice) -> None:
        pass

    def retired(self) -> None:
        job, self._job = self._job, None
        if job is not None:
            self._jobs.leave(job, self)
            if isinstance(job.processes.verdict, Broken):
                self._loop.later(1.0 if self._was_warm else _RETRY_SECONDS, self._join)
                self._was_warm = False
            else:
                self._join()

    def _import(self) -> None:
        if self._closed:
            return
        ours, theirs = channel.pair()
        self._snapshot = SnapshotLink(self._loop, ours)
        self._snapshot.listeners.append(self._offered)
        script = Path(__file__).with_name("preload_script.py")
        self._process = subprocess.Popen(
            [
                sys.executable,
                "-P",
                script,
                str(theirs),
                self._target,
                *environment.import_path(),
                os.getcwdb(),
            ],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,  # the template imports the module again, and its output is logged
            stderr=subprocess.DEVNULL,
            pass_fds=[theirs],
            env=environment.without_token(),
        )
        os.close(theirs)

    def _offered(self) -> None:
        snapshot = self._snapshot
        if fault := snapshot.fault:
            log("job_failed", "error", job=self._target, reason=fault.summary, traceback=fault.traceback)
            # Nothing restarts a pod that is only unready, and a mount or a server may just be late.
            self._loop.soon(snapshot.close)
            self._loop.later(self._delay, self._import)
            self._delay = min(2 * self._delay, _RETRY_SECONDS)
        elif snapshot.manifest and snapshot.payload is not None:
            self._jobs.stock(snapshot.manifest, snapshot.payload, snapshot.env)
            self._join()
        else:
            return
        self._reap()

    def _join(self) -> None:
        if self._snapshot.manifest and self._snapshot.payload is not None:
            self._job = self._jobs.join(self._snapshot.manifest, None, self)

    def _reap(self) -> None:
        self._process.kill()
        self._process.wait()
