"""Has the workers count a source's records, block by block and side by side."""

from msgspec.structs import replace

from stoker.receiver.messages import Counted
from stoker.receiver.pipelines.chores import Chores
from stoker_protocol.determinism.blocks import Blocks
from stoker_protocol.messages.orders import Recipe
from stoker_protocol.messages.tasks import Done, Fault
from stoker_protocol.messages.windows import Summary, Verb


class RecordCount:
    def __init__(self, blocks: Blocks, recipe: Recipe, chores: Chores) -> None:
        self._blocks, self._recipe, self._chores = blocks, replace(recipe, shuffle=False), chores
        self._asked = self._out = self._records = 0
        self._fault: Fault | None = None

    def advance(self, executors: int) -> Counted | None:
        """None until it is known."""
        while self._asked < len(self._blocks) and self._out < 2 * executors and not self._fault:
            window = self._blocks.window(self._recipe, 0, 0, self._asked, ())
            window.key = window.raw_key = (
                window.raw_key + b"count"
            )  # so that a store keeps it for other ranks
            self._chores.ask(Verb.COUNT, window, self._chores.home_of(window), self._ended)
            self._asked, self._out = self._asked + 1, self._out + 1
        return None if self._out else Counted(self._records, self._fault)

    def _ended(self, done: Done) -> None:
        self._out -= 1
        self._records += done.finding.records if isinstance(done.finding, Summary) else 0
        self._fault = self._fault or done.fault
