"""Names a job for a cluster, and packs it: at once or, if it has a key, only when a worker lacks it."""

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from stoker_protocol.faults import fault_of
from stoker_protocol.messages.local import Offer, Shipment
from stoker_protocol.messages.tasks import Broken, Fault, Manifest
from stoker_protocol.shipping import (
    attribute_digests,
    authorship,
    distributions,
    imports,
    job_identity,
    user_code,
)
from stoker_protocol.shipping.job_file import Pickled, digest_of
from stoker_protocol.shipping.unpicklable import culprit
from stoker_protocol.sources import Factory, Job, name_of, origins_of
from stoker_protocol.system.channel import Channel


def offer(
    receiver: Channel[Any], job: Job, key: str | None, ship: Sequence[str]
) -> Callable[[], None] | None:
    """Sends an Offer and, without a key, the Shipment. With one, returns the function that answers a Pack."""
    job = replace(job, source=_by_name(job.source))
    try:
        pickled = Pickled(job) if key is None else None
        modules = set(ship)
        parts = job_identity.on_cluster(job, key, pickled.source_digest if pickled else None, modules)
        modules |= pickled.modules if pickled else set()
        for each in job.source, *origins_of(job.source):
            if isinstance(each, Factory) and isinstance(each.target, str):
                modules.add(each.target.partition(":")[0])
        files = user_code.files_for(modules)
        attributes = attribute_digests.of(job, keyed=key is not None)
        folders = distributions.package_folders(sys.path)
        if packages := _installed_among(ship, files, folders):
            parts["packages"] = digest_of([ascii(packages).encode()])
    except Exception as error:
        receiver.send(Broken(unshippable(job, error)))
        return None
    code = {name: digest_of([content]) for name, content in files.items()}
    compared = imports.libraries(), variables_for(job.source), attributes
    written = authorship.author(), authorship.script(pickled.definitions if pickled else ())
    manifest = Manifest(name_of(job.source), parts, code, *compared, packages, *written)
    receiver.send(Offer(manifest, job.env, list(map(os.fsencode, folders))))

    def pack() -> None:
        try:
            whole = pickled or Pickled(job)
            # The pickle of a keyed source may need modules that the bounded search did not come across.
            fd = whole.write(user_code.files_for(whole.modules - modules) | files)
        except Exception as error:
            receiver.send(Broken(unshippable(job, error)))
            return
        with open(fd, "rb"):
            receiver.send(Shipment(whole.digest), fds=[fd])

    return pack() if pickled else pack  # type: ignore[func-returns-value]


def unshippable(job: Job, error: Exception) -> Fault:
    if isinstance(error, user_code.TooMuchCode):
        return Fault(f"cannot be shipped: {error}")
    blame = culprit(job)
    fault = fault_of(error, f"cannot be pickled, because of {blame}:" if blame else "cannot be shipped:")
    if blame:
        fault.summary += ". Leave that out in __getstate__, or build the source with stoker.Factory"
    return fault


def variables_for(source: Any) -> dict[str, str]:
    """A Factory sets up in the worker alone, so only its modules' constants should be the trainer's."""
    variables = imports.variables()
    if not isinstance(source, Factory):
        return variables
    return {name: digest for name, digest in variables.items() if name.rpartition(".")[2].isupper()}


def _installed_among(ship: Sequence[str], own_files: dict[str, bytes], folders: list[str]) -> dict[str, str]:
    """A stamp for each module that a distribution has brought."""
    if not ship:
        return {}
    tops = set(distributions.modules_in(folders)) - {name.split("/")[0].split(".")[0] for name in own_files}
    modules = sorted({module for module in ship if module.partition(".")[0] in tops})
    installed = distributions.installed_in(folders) if modules else {}
    return {module: distributions.stamp_for(module, installed) or "unrecorded" for module in modules}


def _by_name(source: Any) -> Any:
    """A Factory is the same job whether its target is given by name or not, and whatever its `length`."""
    if not isinstance(source, Factory):
        return source
    target = source.target
    module, name = getattr(target, "__module__", "__main__"), getattr(target, "__qualname__", "")
    if module != "__main__" and getattr(sys.modules.get(module), name, None) is target:
        target = f"{module}:{name}"
    return Factory(target, source.args, source.kwargs)
