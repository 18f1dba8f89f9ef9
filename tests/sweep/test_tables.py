"""`table export`, `table merge` and `tune --csv` destroy no file. test_tune.py has their use."""

import json

import pytest

from weightpress.autotune import store


@pytest.fixture
def tables(tmp_path, monkeypatch):
    monkeypatch.setenv("WEIGHTPRESS_CACHE", str(tmp_path / "cache"))
    store.add_table("gpu", {"cached": {"B": 1}})
    for name in "abc":
        (tmp_path / name).write_text(json.dumps({"gpu": "gpu", name: {"B": 2}}))
    return [tmp_path / name for name in "abc"]


@pytest.mark.parametrize("content", [b'{"hidden_size": 8}', b"{}", b"notes", b"\x80\x02"])
def test_a_file_that_is_no_table_is_kept(content, tables, tmp_path, cli):
    (path := tmp_path / "config.json").write_bytes(content)
    for run in (cli("table", "export", path), cli("table", "merge", path, *tables)):
        assert (run.code, "is not a tuned table" in run.err) == (1, True)
    assert "would overwrite" in cli("tune", "--shape", "8x8", "--csv", path).err
    assert path.read_bytes() == content


def test_an_input_is_kept(tables, tmp_path, cli):
    (link := tmp_path / "link").symlink_to(tables[0])
    imported = next((tmp_path / "cache").rglob("*.*"))
    before = tables[0].read_bytes(), imported.read_bytes()
    assert "would be lost" in cli("table", "merge", *tables).err
    assert "one of the tables" in cli("table", "merge", link, *tables).err
    assert "lies in the cache" in cli("table", "export", imported).err
    assert (tables[0].read_bytes(), imported.read_bytes()) == before


def test_an_earlier_result_or_an_empty_file_is_replaced(tables, tmp_path, cli):
    (path := tmp_path / "all").touch()
    for count in (1, 3):
        assert cli("table", "merge", path, *tables[:count]).code == 0
    assert json.loads(path.read_text()).keys() == {"gpu", "a", "b", "c"}
    assert cli("table", "export", path).code == 0
    assert json.loads(path.read_text()).keys() == {"gpu", "cached"}
