"""Offers a preloaded job as a trainer would, for the same identity: `CHANNEL module:name PATH...`."""

import sys


def main(channel_fd: int, target: str) -> None:
    from stoker_protocol.faults import fault_of
    from stoker_protocol.messages.local import Pack
    from stoker_protocol.messages.tasks import Broken
    from stoker_protocol.shipping.job_offer import offer
    from stoker_protocol.sources import Factory, Job
    from stoker_protocol.system.channel import Channel
    from stoker_worker.executor import job_setup
    from stoker_worker.process import lifetime

    def run() -> None:
        server: Channel[Pack] = Channel(channel_fd, Pack)
        lifetime.tie_to_server(server)
        try:
            found = job_setup.target_of(Factory(target))
        except BaseException as error:
            server.send(Broken(fault_of(error, "could not be imported:")))
            return
        offer(
            server, Job(found if isinstance(found, Factory) else Factory(target), "stack", None, {}), None, ()
        )

    lifetime.run_and_exit(run)


if __name__ == "__main__":
    (channel, name), sys.path[:], sys.argv[1:] = sys.argv[1:3], sys.argv[3:], []
    main(int(channel), name)
