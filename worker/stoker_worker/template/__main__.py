"""Starts a template in a fresh interpreter, where it waits for its job: `__main__.py CHANNEL N PATH...`.

The first N folders are the job's own.
"""

import gc
import sys


def main(channel_fd: int, first: list[str]) -> None:
    gc.disable()  # until the imports are done: they leave no garbage
    for package in ("stoker_protocol", "stoker_worker"):  # these must be the server's release
        __import__(package)
    sys.path[:0] = first
    import importlib
    import os
    import signal
    from typing import Any

    from stoker_protocol.messages.local import Load, ToTemplate
    from stoker_protocol.shipping import job_file, shared_objects
    from stoker_protocol.system.channel import Channel
    from stoker_worker.executor import job_setup
    from stoker_worker.process import after_fork, job_signals, lifetime
    from stoker_worker.template import main as template
    from stoker_worker.template.package_finder import PackageFinder

    gc.freeze()
    gc.enable()

    def prepare(fd: int) -> job_setup.Prepared:
        importlib.invalidate_caches()
        with job_setup.fixed_seeds():
            job = job_file.load(fd)
        return job_setup.prepare(job, unpickled=True)

    def run() -> None:
        server: Channel[Any] = Channel(channel_fd, ToTemplate | Load)
        lifetime.tie_to_server(server)
        after_fork.own_output()
        (load,), (fd, *bundles) = server.receive()
        job_signals.leave_to_trainer(load.handled)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        if code_folder := os.fsdecode(load.code_folder):
            sys.path.insert(0, code_folder)
            sys.meta_path.append(PackageFinder(bundles.pop(), os.path.dirname(code_folder)))
        for bundle in bundles:
            shared_objects.unbundle(bundle)
        template.run(server, lambda: prepare(fd))

    os.set_inheritable(channel_fd, False)
    lifetime.run_and_exit(run)


if __name__ == "__main__":
    (channel, count, *path), sys.argv[1:] = sys.argv[1:], []
    sys.path[:] = path[int(count) :]
    main(int(channel), path[: int(count)])
