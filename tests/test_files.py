import pytest

from modelyard.errors import ModelError, StorageError
from modelyard.files import read_settings, staged_folder


def test_settings_may_start_with_a_bom(tmp_path):
    (tmp_path / "a.json").write_bytes('\ufeff{\r\n"é": 1}'.encode())
    assert read_settings(tmp_path / "a.json") == {"é": 1}


@pytest.mark.parametrize(("content", "message"), [(b"{", "not valid JSON"), (b"\xff", "not valid"), (b"[]", "object")])
def test_damaged_settings_are_named(tmp_path, content, message):
    (tmp_path / "a.json").write_bytes(content)
    with pytest.raises(ModelError, match=rf"a\.json .*{message}"):
        read_settings(tmp_path / "a.json", optional=True)


@pytest.mark.parametrize(("raised", "seen"), [(OSError, StorageError), (KeyboardInterrupt, KeyboardInterrupt)])
def test_a_folder_is_replaced_whole_or_not_at_all(tmp_path, raised, seen):
    def write(name, error=None):
        with staged_folder(tmp_path / "out") as staging:
            (staging / name).touch()
            if error:
                raise error

    write("first")
    write("second")
    with pytest.raises(seen):
        write("third", raised)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["out", "second"]
