"""Gets one job the packages that it lacks, from one of its trainers, one request at a time.

Each answer goes into a new folder, which the job's processes learn of only once it is whole.
"""

import contextlib
import itertools
import logging
import os
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from stoker_protocol.messages import wire
from stoker_protocol.messages.local import Lack, Provided
from stoker_protocol.messages.tasks import Notice
from stoker_protocol.printable import label
from stoker_protocol.system import channel
from stoker_protocol.system.channel import Channel, Hangup
from stoker_protocol.system.loop import Link, Loop
from stoker_worker.service.file_store import Folder, Steps, Writing
from stoker_worker.service.package_store import PackageStore, StoredPackage
from stoker_worker.service.standby import Template

# Stoker tells installed code from the user's by this name, and seeds follow that.
_SITE = "site-packages"
_TRIES = 3


@runtime_checkable
class Supplier(Protocol):
    """A user of the job that may have packages."""

    @property
    def has_any_installed(self) -> bool: ...

    def has_installed(self, module: str) -> bool: ...

    def notice(self, notice: Notice) -> None: ...

    def send_packages(self, need: wire.Need, most: int) -> None:
        """Ends in a call of `JobPackages.supplied`, unless it leaves the job."""


@dataclass
class _Request:
    modules: list[str]
    answer_to: int | None  # the asking process's channel
    then: Callable[[bytes], None] | None = None  # for `replace`
    tries: int = 0


class JobPackages:
    """`users` is the job's own list."""

    def __init__(self, loop: Loop, store: PackageStore, template: Template, users: Sequence[object]) -> None:
        self.stamps: dict[str, str] = {}  # of those that it has got, by name
        self.missed: set[str] = set()  # modules that it has asked for, and that no trainer had
        self.folders: list[Folder] = []
        self.first_on_path: list[str] = []
        self._loop = loop
        self._store = store
        self._template = template
        self._users = users
        self._link: Link[Lack] | None = None
        self._requests: deque[_Request] = deque()
        self._asked: Supplier | None = None
        self._writing: Writing | None = None
        self._upload: int | None = None
        self._held: list[StoredPackage] = []
        self._sites: list[bytes] = []
        self._refusals: dict[tuple[str, ...], str] = {}
        self._serial = itertools.count()

    @property
    def writing(self) -> bool:
        return self._writing is not None

    def listen(self) -> int:
        """The job's end of the channel for its questions, which the caller owns."""
        ours, theirs = channel.pair()
        self._link = Link(self._loop, ours, Lack, self._lacks, lambda: None)
        return theirs

    def replace(self, modules: list[str], then: Callable[[bytes], None]) -> None:
        """For `ship`. `then` gets the folder that must come first on the job's path, or b""."""
        self._requests.append(_Request(modules, None, then))
        self._go_on()

    def users_changed(self) -> None:
        self._refusals.clear()
        if self._asked is not None and self._asked not in self._users:
            self._asked = None
        self._loop.soon(self._go_on)

    def supplied(self, supplier: Supplier, answer: wire.Packages, fd: int) -> None:
        """`fd` stays the caller's."""
        if supplier is not self._asked or answer.modules != self._requests[0].modules:
            return
        self._asked = None
        if answer.refusal or not answer.packages:
            self._refuse(label(answer.refusal, 1000))
            return
        if answer.differing:
            text = label(
                f"the trainer's {', '.join(answer.modules)} has to use the worker's own "
                f"{'; '.join(answer.differing)}",
                1000,
            )
            self._template.processes.notice(
                Notice(logging.WARNING, f"{text}. To send the trainer's version too, name it in `ship`")
            )
        taken = [self._store.take(each.digest) for each in answer.packages]
        held = len(self._held)
        self._held += filter(None, taken)
        if all(package or each.files for package, each in zip(taken, answer.packages, strict=True)):
            self._upload = os.dup(fd)
            folders = len(self.folders)
            self._writing = Writing(
                self._loop,
                self._write(answer.packages, taken, self._upload),
                lambda failure: self._written(answer.packages, failure, held, folders),
            )
        else:  # one that the trainer was told to leave out has gone meanwhile
            self._let_go(held, len(self.folders))
            self._go_on()

    def close(self) -> None:
        if self._writing:
            self._writing.cancel()
        self._end_writing()
        self._asked = None
        if self._link:
            self._link.close()
        while self._requests:
            if (fd := self._requests.pop().answer_to) is not None:
                os.close(fd)
        self._let_go(0, 0)
        self._leave_line()

    def _lacks(self, lack: Lack, fds: list[int]) -> None:
        self._requests.append(_Request([lack.module], fds[0]))
        self._go_on()

    def _go_on(self) -> None:
        """With no user at all, a request waits for the next."""
        while self._requests and self._users and not (self._asked or self._writing):
            request = self._requests[0]
            suppliers = (user for user in self._users if isinstance(user, Supplier))
            supplier = next(
                (each for each in suppliers if all(map(each.has_installed, request.modules))), None
            )
            if tuple(request.modules) in self._refusals:
                self._answer(self._refusals[tuple(request.modules)])
            elif supplier is None or any(package.has(request.modules[0]) for package in self._held):
                if supplier is None and any(isinstance(user, Supplier) for user in self._users):
                    self.missed.add(request.modules[0].partition(".")[0])
                self._answer("")
            elif not self._store.enabled:
                self._note_refusal("the worker runs with --no-shipped-packages")
            elif request.tries == _TRIES:
                self._note_refusal("the worker's files keep being removed: check its TMPDIR and --disk")
            elif not self._store.has_turn(self._go_on):
                break
            else:
                self._asked = supplier
                request.tries += 1
                supplier.send_packages(
                    self._store.need(request.modules, self.first_on_path), self._store.most
                )
        if not (self._requests and self._users) and not self._writing:
            self._leave_line()
        self._template.processes.awaits_packages = bool(self._requests)

    def _leave_line(self) -> None:
        if go_on := self._store.leave_line(self._go_on):
            self._loop.soon(go_on)

    def _write(self, sent: list[wire.Package], taken: list[StoredPackage | None], fd: int) -> Steps[None]:
        folder = Folder(self._store.files, f"{self._template.id}-{next(self._serial)}")
        self.folders.append(folder)
        start = 0
        for each, package in zip(sent, taken, strict=True):
            if package is None:
                package = yield from self._store.add(each, fd, start)
                self._held.append(package)
            start += sum(size for _, size, _ in each.files)
            for name, file in package.files.items():
                yield from folder.link(f"{_SITE}/{name}", file)

    def _written(self, sent: list[wire.Package], failure: str, held: int, folders: int) -> None:
        self._end_writing()
        if failure:
            self._let_go(held, folders)
            self._refuse(failure)
            return
        self.stamps = {each.name: each.stamp for each in sent} | self.stamps
        self._sites.append(os.fsencode(self.folders[-1].path / _SITE))
        names = label(", ".join(f"{each.name} {each.version}" for each in sent), 1000)
        self._template.processes.notice(Notice(logging.INFO, f"its job has the trainer's {names}"))
        for user in [user for user in self._users if isinstance(user, Supplier) and user.has_any_installed]:
            user.notice(Notice(logging.NOTSET, "", packages={each.name: each.stamp for each in sent}))
        self._refusals[tuple(self._requests[0].modules)] = ""
        self._go_on()

    def _refuse(self, reason: str) -> None:
        self._note_refusal(reason)
        self._go_on()

    def _note_refusal(self, reason: str) -> None:
        """It warns too, since the job may catch the ImportError, or have the worker's own version."""
        request = self._requests[0]
        self._refusals[tuple(request.modules)] = reason and f"the trainer's cannot be shipped: {reason}"
        if reason:
            text = f"its job goes without the trainer's {label(', '.join(request.modules), 200)}: {reason}"
            self._template.processes.notice(Notice(logging.WARNING, text))
        self._answer(self._refusals[tuple(request.modules)])

    def _answer(self, refusal: str) -> None:
        request = self._requests.popleft()
        if request.then:
            request.then(self._sites[0] if self._sites else b"")
        elif request.answer_to is not None:
            asker: Channel[None] = Channel(request.answer_to, None)
            with contextlib.closing(asker), contextlib.suppress(Hangup):
                asker.send_packet(channel.encode([Provided(self._sites, refusal)]), (), wait=False)

    def _end_writing(self) -> None:
        self._writing = None
        if self._upload is not None:
            os.close(self._upload)
            self._upload = None

    def _let_go(self, held: int, folders: int) -> None:
        """Of all but the first so many."""
        while len(self.folders) > folders:
            self.folders.pop().close()
        while len(self._held) > held:
            self._held.pop().leave()
