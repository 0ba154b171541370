"""One message to every rank and one answer from each, or an error that names the rank at fault."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from multiprocessing.connection import wait
from typing import Any

from modelyard.errors import ModelError
from modelyard.models.backends.ranks.messages import Fault
from modelyard.models.backends.ranks.process import RankProcess

TIMEOUT_VARIABLE = "MODELYARD_RANK_TIMEOUT"
GRACE_SECONDS = 5  # after one rank has raised: the others may be waiting for it in a collective, and would for ever


def exchange(processes: Sequence[RankProcess], message: bytes, timeout: float) -> list[Any]:
    """Every rank's result or `Fault`. If this raises, the ranks are out of step and must be stopped."""
    for process in processes:
        with _watching(process, timeout):
            if process.channel.poll():  # it has died. A write would raise SIGPIPE, which the program may not ignore
                raise EOFError
            process.channel.send_bytes(message)

    answers: dict[int, Any] = {}
    deadline = time.monotonic() + timeout
    silent = list(processes)
    while silent and (ready := wait([process.channel for process in silent], deadline - time.monotonic())):
        process = next(process for process in silent if process.channel in ready)
        silent.remove(process)
        with _watching(process, timeout):
            answers[process.rank] = process.channel.recv()
        if isinstance(answers[process.rank], Fault):
            deadline = min(deadline, time.monotonic() + GRACE_SECONDS)

    if silent:
        for rank, answer in answers.items():
            if isinstance(answer, Fault):
                raise answer.error(rank, shared=False)
        raise _hung(silent, timeout)
    return [answers[process.rank] for process in processes]


def unwrap(answers: list[Any]) -> list[Any]:
    faults = {rank: answer for rank, answer in enumerate(answers) if isinstance(answer, Fault)}
    for rank, fault in faults.items():
        raise fault.error(rank, shared=len(faults) == len(answers))
    return answers


@contextlib.contextmanager
def _watching(process: RankProcess, timeout: float) -> Iterator[None]:
    try:
        yield
    except BlockingIOError:
        raise _hung([process], timeout) from None
    except (EOFError, OSError):
        raise ModelError(f"Rank {process.rank} {process.ending()}. The next call starts the ranks again.") from None


def _hung(silent: Sequence[RankProcess], timeout: float) -> ModelError:
    """Ranks that wait for a hung one are silent too, but they have entered a collective that it has not."""
    found = {process.rank: process.whereabouts() for process in silent}
    least = min(each.collectives for each in found.values())
    names = " and ".join(f"{rank} ({each.place})" for rank, each in found.items() if each.collectives == least)
    return ModelError(
        f"Rank {names} gave no answer in {timeout:g} seconds. The next call starts the ranks again. "
        f"If the work takes longer, set {TIMEOUT_VARIABLE}."
    )
