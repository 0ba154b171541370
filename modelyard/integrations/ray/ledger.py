"""Counts the workers that died on each piece of work. Without it, Ray retries a row that kills them for ever."""

from collections import Counter


class Ledger:
    """An actor beside the driver. A restarted worker keeps its id, so one that never released its work has died."""

    def __init__(self) -> None:
        self._held: dict[str, bytes] = {}
        self._deaths: Counter[bytes] = Counter()

    def hold(self, worker: str, work: bytes) -> int:
        """Returns how many workers have died holding that work."""
        if worker in self._held:
            self._deaths[self._held[worker]] += 1
        self._held[worker] = work
        return self._deaths[work]

    def release(self, worker: str) -> None:
        del self._held[worker]
