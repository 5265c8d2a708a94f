"""Answers a worker's need for packages. Files are read in a thread, and once for workers that ask alike."""

import threading
import weakref
from collections.abc import Callable, Sequence

from stoker_protocol.messages import wire
from stoker_protocol.shipping import distributions, parcels
from stoker_protocol.shipping.parcels import Parcel
from stoker_protocol.system.loop import Loop

_packing = threading.Lock()
# A parcel lives as long as an upload has a view of it.
_under_way: "weakref.WeakValueDictionary[str, Parcel]" = weakref.WeakValueDictionary()


def pack(
    loop: Loop, folders: Sequence[str], need: wire.Need, most: int, then: Callable[[Parcel], None]
) -> None:
    def work() -> Parcel:
        key = repr((folders, need, most))
        with _packing:
            if (parcel := _under_way.get(key)) is None:
                parcel = _under_way[key] = parcels.pack(folders, need, most)
            return parcel

    loop.in_thread(work, then)


def differing(folders: Sequence[str], shipped: dict[str, str]) -> dict[str, str]:
    """The trainer's stamps of those packages of a warm job of which it has another copy."""
    installed = distributions.installed_in(folders)
    ours = {name: installed[name].stamp() for name in shipped if name in installed}
    return {name: stamp for name, stamp in ours.items() if stamp != shipped[name]}
