"""Starts a template in a fresh interpreter: `spawned.py CHANNEL SHIPMENT CODE_FOLDER PATH...`."""

import sys


def main(channel_fd: int, shipment_fd: int, code_folder: str) -> None:
    import os
    from pathlib import Path

    from stoker_protocol import shipment
    from stoker_protocol.channel import Channel
    from stoker_protocol.messages import ToTemplate
    from stoker_worker import inheritance, lifetime, setup, template

    def prepare() -> setup.Prepared:
        if code_folder and not os.listdir(code_folder):
            shipment.unpack_files(shipment_fd, Path(code_folder))
        sys.path[:0] = [code_folder] if code_folder else []
        with setup.fixed_seeds():
            job = shipment.load(shipment_fd)
        return setup.prepare(job, unpickled=True)

    def run() -> None:
        server: Channel[ToTemplate] = Channel(channel_fd, ToTemplate)
        lifetime.tie_to_server(server)
        inheritance.own_output()
        template.run(server, prepare)

    os.set_inheritable(channel_fd, False)
    os.set_inheritable(shipment_fd, False)
    lifetime.run_and_exit(run)


if __name__ == "__main__":
    (channel, pickled, folder), sys.path[:], sys.argv[1:] = sys.argv[1:4], sys.argv[4:], []
    main(int(channel), int(pickled), folder)
