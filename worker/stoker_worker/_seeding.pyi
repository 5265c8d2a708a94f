from collections.abc import Iterable
from typing import Any, Self

class Segments:
    """Iterates `keys`. Before the key at each of `starts`, it seeds every generator from that one of `seeds`.

    An entry of `plan` is a `seed` function with the generator's name and shift, as in `Seeder.seed`. If what
    `twister_states.place_of` gave follows those, the state is written there instead.
    """

    def __init__(
        self, plan: tuple[Any, ...], keys: Iterable[Any], starts: list[int], seeds: list[int], /
    ) -> None: ...
    def __iter__(self) -> Self: ...
    def __next__(self) -> Any: ...
