"""Starts a template in a fresh interpreter, where it waits for its job: `__main__.py CHANNEL PATH...`."""

import gc
import sys


def main(channel_fd: int) -> None:
    gc.disable()  # until the imports are done: they leave no garbage
    import importlib
    import os
    import signal
    from pathlib import Path
    from typing import Any

    from stoker_protocol.messages.local import Load, ToTemplate
    from stoker_protocol.shipping import job_file, shared_objects
    from stoker_protocol.system.channel import Channel
    from stoker_worker.executor import job_setup
    from stoker_worker.process import after_fork, job_signals, lifetime
    from stoker_worker.template import main as template

    gc.freeze()
    gc.enable()

    def prepare(code_folder: str, fd: int) -> job_setup.Prepared:
        if code_folder:
            if not os.listdir(code_folder):  # or else an earlier set-up has done it
                job_file.unpack_files(fd, Path(code_folder))
            sys.path.insert(0, code_folder)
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
        for bundle in bundles:
            shared_objects.unbundle(bundle)
        template.run(server, lambda: prepare(os.fsdecode(load.code_folder), fd))

    os.set_inheritable(channel_fd, False)
    lifetime.run_and_exit(run)


if __name__ == "__main__":
    channel, sys.path[:], sys.argv[1:] = sys.argv[1], sys.argv[2:], []
    main(int(channel))
