"""A job as one `memfd`, for a template that does not descend from the trainer.

    | buffer | buffer | ... | pickle | side table | code files | index | where the index starts |

Large buffers lie out of band at page boundaries, so that the template maps them rather than copies them.
"""

import io
import os
import pickle
from collections.abc import Iterable

import msgspec
import xxhash

from stoker_protocol import classes
from stoker_protocol.ring.memfd import PAGE, map_file
from stoker_protocol.shipping import module_state
from stoker_protocol.shipping.job_sections import FOOTER, index_of
from stoker_protocol.shipping.pickler import JobPickler, JobUnpickler
from stoker_protocol.sources import Factory, Job
from stoker_protocol.system.syscalls import memfd_create


class Pickled:
    """A job, pickled once. `like_a_fork` takes along the variables of modules that its code reads."""

    def __init__(self, job: Job, *, like_a_fork: bool = False) -> None:
        stream = io.BytesIO()
        pickler = JobPickler(
            stream, job.roots(), has_set_up=isinstance(job.source, Factory) or bool(job.worker_init)
        )
        variables = module_state.read_by(job.all_roots()) if like_a_fork else []
        pickler.dump(module_state.WithVariables(variables, job.source) if variables else job.source)
        source_size, source_buffers = stream.tell(), len(pickler.buffers)
        pickler.dump((job.collate, job.worker_init, job.env, *filter(None, [job.caching])))
        job_size = stream.tell()
        pickler.dump(list(pickler.by_value))
        pickled, buffers = stream.getbuffer(), pickler.buffers
        self.source_digest = digest_of([pickled[:source_size], *buffers[:source_buffers]])
        self.digest = digest_of(
            [self.source_digest.encode(), pickled[source_size:job_size], *buffers[source_buffers:]]
        )
        self.modules, self.definitions = pickler.modules, pickler.definitions
        self._sections = [*buffers, pickled, memoryview(pickle.dumps(pickler.aside))]

    def write(self, files: dict[str, bytes]) -> int:
        """A descriptor, which the caller owns."""
        index = []
        with open(memfd_create("stoker-job"), "wb") as file:
            for section in (*self._sections, memoryview(msgspec.msgpack.encode(files))):
                index.append((file.seek(-(-file.tell() // PAGE) * PAGE), len(section)))
                file.write(section)
            index_start = file.tell()
            file.write(msgspec.msgpack.encode(index) + FOOTER.pack(index_start))
            return os.dup(file.fileno())


def digest_of(parts: Iterable[bytes | memoryview]) -> str:
    digest = xxhash.xxh3_128()
    for part in parts:
        digest.update(FOOTER.pack(len(part)))
        digest.update(part)
    return digest.hexdigest()


def load(fd: int) -> Job:
    (*buffers, _, aside, _), pickle_start = _sections(fd)
    with open(f"/proc/self/fd/{fd}", "rb") as file:  # its own offset: executors may load side by side
        file.seek(pickle_start)
        unpickler = JobUnpickler(file, buffers, pickle.loads(aside))
        job = Job(unpickler.load(), *unpickler.load())
        classes.adopt(unpickler.load())
    return job


def _sections(fd: int) -> tuple[list[memoryview], int]:
    """Views of them all, and where the pickle starts."""
    memory = map_file(fd, os.fstat(fd).st_size, private=True)
    index = index_of(fd)
    return [memory[start : start + size] for start, size in index], index[-3][0]
