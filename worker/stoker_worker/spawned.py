"""The script that starts a template in a fresh interpreter: `spawned.py CHANNEL SHIPMENT PATH...`."""

import sys


def main(channel_fd: int, shipment_fd: int) -> None:
    import os

    from stoker_protocol import shipment
    from stoker_protocol.channel import Channel
    from stoker_protocol.messages import ToTemplate
    from stoker_worker import inheritance, lifetime, setup, template

    def prepare() -> setup.Prepared:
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
    descriptors, sys.path[:], sys.argv[1:] = sys.argv[1:3], sys.argv[3:], []
    main(*map(int, descriptors))
