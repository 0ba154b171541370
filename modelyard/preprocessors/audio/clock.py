"""Keeps a track's samples in step with its container's timestamps, so that a sample's place is its time."""

LONGEST_GAP = 3600  # seconds
ALL_GAPS = 24 * 3600

_JITTER = 0.1  # seconds by which timestamps may stray and mean nothing
_RESTART = 1  # seconds: timestamps that go further back have started again, as where two files were joined
_SPLICE = 10  # seconds: as in FFmpeg, a broadcast that skips more than this in every track goes on without a gap
_TRIM, _TRIM_EVERY = 0.02, 1  # seconds: so wrong timestamps cannot cost a word


class Clock:
    """`origin` is the timestamp that a player shows as 0:00. With `splices`, timestamps may jump and mean no gap."""

    def __init__(self, origin: float, *, splices: bool) -> None:
        self.reached = 0.0  # the time at which the next sample falls
        self.gaps = 0.0
        self.lost = False  # whether a gap was too long to be believed
        self._origin, self._splices, self._spliced, self._trimmed_at = origin, splices, False, 0.0
        self._ends = {-1: origin}  # for each track, the timestamp at which its last packet ends

    @property
    def latest(self) -> float:
        return max(self._ends.values())

    def see(self, track: int, start: float, end: float) -> None:
        """Note a packet of any track."""
        self._spliced |= self._splices and start > self.latest + _SPLICE
        self._ends[track] = end if self._splices else max(end, self._ends.get(track, end))

    def place(self, timestamp: float | None, seconds: float, *, sought: bool = False) -> float:
        """The seconds of silence that go before this much audio. If negative, that much of it is left out."""
        lag = 0 if timestamp is None else timestamp - self._origin - self.reached
        shift = lag if sought else self._shift(lag) if abs(lag) > _JITTER else 0
        self.reached += shift + seconds
        return shift

    def _shift(self, lag: float) -> float:
        if self._spliced or lag < -_RESTART:
            self._origin, self._spliced = self._origin + lag, False
        elif lag > LONGEST_GAP or self.gaps + lag > ALL_GAPS:
            self._origin, self.lost = self._origin + lag, True
        elif lag > 0:
            self.gaps += lag
            return lag
        elif self.reached >= self._trimmed_at + _TRIM_EVERY:  # the sound card ran faster than the container's clock
            self._trimmed_at = self.reached
            return -_TRIM
        return 0
