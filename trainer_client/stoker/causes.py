"""What a trainer may wait for, and what to do about each, in the words of the log and of `stoker top`."""

from typing import NamedTuple


class Cause(NamedTuple):
    what: str  # goes on "the trainer waits for"
    cure: str


CAUSES = {
    "workers": Cause("the workers", "add executors, or find what makes samples slow with `stoker profile`"),
    "network": Cause("the network", "send fewer bytes (uint8, smaller crops), or use a faster link"),
    "device": Cause("copies to the device", "send fewer bytes, and convert them on the device"),
    "setup": Cause("set-up", "keep the job warm with `key` or --preload"),
    "keys": Cause(
        "its sampler or its Map's keys, which run in the trainer", "move that work into the source"
    ),
    "unpacking": Cause(
        "Python objects to be unpickled, which happens in the trainer", "return arrays instead"
    ),
}
