"""Images from the command line, over HTTP and on Ray."""

import base64
import io
import json
import os
import sys
import tempfile

import numpy as np
import pytest

from tests.cli.conftest import cli  # noqa: F401
from tests.encoder_checkpoints import load
from tests.images.pictures import CLASSIFY, EMBED, encoded, picture
from tests.server.harness import refusal, serving

FILES = {"a.png": encoded(picture()), "trip/b.JPG": encoded(picture(seed=1), "JPEG")}


@pytest.fixture(scope="module")
def classify(checkpoint):
    return load(CLASSIFY, checkpoint("vit"))


@pytest.fixture(scope="module")
def embed(checkpoint):
    return load(EMBED, checkpoint("dinov2", False))


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "photos/trip").mkdir(parents=True)
    for name, content in {**FILES, "notes.txt": b"text"}.items():
        (tmp_path / "photos" / name).write_bytes(content)
    return tmp_path / "photos"


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


def test_the_command_reads_files_folders_and_stdin(cli, classify, photos, monkeypatch):  # noqa: F811
    command = "run", CLASSIFY, "--model", classify.model.model_dir
    expected = [{"input": os.path.normpath(f"photos/{name}"), **classify(content)} for name, content in FILES.items()]
    assert lines(cli(*command, "photos/a.png").out) == expected[:1]
    status, out, err = cli(*command, "photos")
    assert (status, lines(out)) == (0, expected)
    assert "passing over 1 file" in err
    status, out, _ = cli(*command, "photos/notes.txt", "photos/a.png")
    assert (status > 0, "not one of JPEG" in lines(out)[0]["error"], lines(out)[1]) == (True, True, expected[0])
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(FILES["a.png"])))
    assert lines(cli(*command).out) == [expected[0] | {"input": "stdin"}]


def test_the_command_writes_files(cli, embed, photos, tmp_path):  # noqa: F811
    command, expected = ("run", EMBED, "--model", embed.model.model_dir), embed(FILES["trip/b.JPG"])["img_embedding"]
    assert cli(*command, "photos", "-o", "vectors").status == 0
    np.testing.assert_allclose(json.loads((tmp_path / "vectors/trip/b.json").read_text())["img_embedding"], expected)
    (tmp_path / "paths.txt").write_text("photos/a.png\nphotos/trip/b.JPG\n")
    assert cli(*command, "--input", "paths.txt", "-o", "all.jsonl").status == 0
    np.testing.assert_allclose(lines((tmp_path / "all.jsonl").read_text())[1]["result"]["img_embedding"], expected)


def test_the_server_takes_bytes_and_never_a_path(classify, embed, photos):
    sent = [{"base64": base64.b64encode(content).decode()} for content in FILES.values()]
    with serving(classify, embed) as server:
        answer = server.post(f"pipelines/{CLASSIFY}", input=sent, options={"top_k": 2})
        assert answer.json() == classify(list(FILES.values()), top_k=2)
        vector = server.post(f"pipelines/{EMBED}", input=sent[0]).json()["img_embedding"]
        np.testing.assert_allclose(vector, embed(FILES["a.png"])["img_embedding"])
        for named in (str(photos / "a.png"), [sent[0], str(photos / "a.png")], f"{server.url}/a.png"):
            assert "never as a path" in refusal(server.post(f"pipelines/{CLASSIFY}", input=named))["message"]
        assert "not one of" in refusal(server.post(f"pipelines/{CLASSIFY}", input={"base64": "AAAA"}))["message"]
        raised = server.post(f"pipelines/{CLASSIFY}", input=sent[0], options={"max_pixels": 10**12})
        assert "max_pixels" in refusal(raised)["message"]


@pytest.mark.large
def test_ray_reads_a_column_of_bytes(embed, monkeypatch):
    from modelyard.integrations.ray import map_pipeline, start_local
    from modelyard.integrations.ray.cluster import import_ray

    ray, files = import_ray(), [*FILES.values(), b"text"]
    pytest.importorskip("ray.data")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:  # pytest's are too long for Ray's sockets
        monkeypatch.setenv("RAY_TMPDIR", folder)
        monkeypatch.setenv("RAY_AUTH_TOKEN", os.urandom(16).hex())
        monkeypatch.delenv("RAY_ADDRESS", raising=False)
        start_local(num_cpus=2, object_store_memory=100 * 2**20)
        try:
            dataset = ray.data.from_items([{"id": number, "bytes": content} for number, content in enumerate(files)])
            rows = map_pipeline(dataset, embed.config, input_column="bytes", actors=1).take_all()
        finally:
            ray.shutdown()
    *good, bad = sorted(rows, key=lambda row: row["id"])
    for row, content in zip(good, FILES.values(), strict=True):
        np.testing.assert_allclose(row["result"]["img_embedding"], embed(content)["img_embedding"], atol=1e-5)
    assert "not one of" in bad["error"]
