"""The limits that a container sets on this process."""

import contextlib
from collections.abc import Iterator
from pathlib import Path


def group_folders(controller: str, root: Path) -> Iterator[tuple[int, Path]]:
    """This process's control groups and their parents, each with its version of cgroups."""
    mount = root / "sys/fs/cgroup"
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                version, base = (1, mount / controller) if controllers else (2, mount)
                own = Path(group.lstrip("/"))
                yield from ((version, base / folder) for folder in (own, *own.parents))
