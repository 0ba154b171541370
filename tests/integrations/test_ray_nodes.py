"""A job on two nodes that share no network stack and see none of each other's processes."""

import json
import sys
import time
from pathlib import Path
from subprocess import PIPE

import pytest

from benchmarks import nodes


def lines(path):
    return path.read_text().splitlines() if path.exists() else []


@pytest.mark.large
@pytest.mark.timeout(900)
def test_a_node_that_is_lost_during_the_job_loses_and_doubles_nothing(tmp_path):
    """The results outgrow Ray's object store, so they cannot wait there for the lost actor to come back."""
    if obstacle := nodes.obstacle():
        pytest.skip(obstacle)
    texts = [f"wait {number}" if number >= 300 else str(number) for number in range(3000)]
    texts[7] = texts[2900] = "bad"
    toys = str(Path(__file__).with_name("ray_toys.py"))
    config = {"task": "witness", "imports": [toys], "pipeline": {"folder": str(tmp_path), "ballast": 100_000}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "in.txt").write_text("\n".join(texts))
    command = [sys.executable, "-m", "modelyard", "run", "config.json", "-i", "in.txt", "-o", "out.jsonl"]

    with nodes.cluster() as (head, other):
        job = head.start([*command, "--ray", nodes.ADDRESS], tmp_path, stderr=PIPE)
        while len(lines(tmp_path / "waiting")) < 2:  # an actor on each node is within a batch
            assert job.poll() is None, job.stderr.read()
            time.sleep(0.1)
        other.lose()
        (tmp_path / "go").touch()
        _, err = job.communicate()

    assert job.returncode == 3, err
    assert "retries remaining" not in err  # Ray would say so for as long as the node is away
    records = list(map(json.loads, lines(tmp_path / "out.jsonl")))
    assert [record["result"]["echo"] if "result" in record else record["error"] for record in records] == [
        "No good." if text == "bad" else text for text in texts
    ]
    assert len({record["result"]["network"] for record in records if "result" in record}) == 2
