"""Starts a template in a fresh interpreter, where it waits for its job: `spawned.py CHANNEL PATH...`."""

import gc
import sys


def main(channel_fd: int) -> None:
    gc.disable()  # until the imports are done: they leave no garbage
    import importlib
    import os
    import signal
    from pathlib import Path
    from typing import Any

    from stoker_protocol import shared_objects, shipment
    from stoker_protocol.channel import Channel
    from stoker_protocol.messages import Load, ToTemplate
    from stoker_worker import inheritance, job_signals, lifetime, setup, template

    gc.freeze()
    gc.enable()

    def prepare(code_folder: str, fd: int) -> setup.Prepared:
        if code_folder:
            if not os.listdir(code_folder):  # or else an earlier set-up has done it
                shipment.unpack_files(fd, Path(code_folder))
            sys.path.insert(0, code_folder)
        importlib.invalidate_caches()
        with setup.fixed_seeds():
            job = shipment.load(fd)
        return setup.prepare(job, unpickled=True)

    def run() -> None:
        server: Channel[Any] = Channel(channel_fd, ToTemplate | Load)
        lifetime.tie_to_server(server)
        inheritance.own_output()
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
