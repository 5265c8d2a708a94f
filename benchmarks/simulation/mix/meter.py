"""What the ranks and the workers count."""

import time
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


class Meter(Counter[str]):
    def timed(self, name: str, action: Callable[..., T], *arguments: Any) -> T:
        """Adds the real CPU seconds of a call into the product. They never move the simulated clock."""
        began = time.thread_time()
        result = action(*arguments)
        self[name] += time.thread_time() - began  # type: ignore[assignment]
        return result
