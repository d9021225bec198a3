import tempfile
from contextlib import closing
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from gpufleet.shim import logs


def read(path, tail=None, keep_following=lambda: False):
    with tempfile.TemporaryFile() as out:
        logs.copy(path, out, tail, keep_following)
        out.seek(0)
        return out.read()


def test_rotation_keeps_the_newest_parts(tmp_path):
    for number in range(100):
        logs.append(tmp_path / "log", b"%03d\n" % number, limit=20)
    assert len(list(tmp_path.iterdir())) == logs.PARTS
    assert read(tmp_path / "log").split() == [b"%03d" % number for number in range(80, 100)]


def test_following_misses_nothing_across_rotations(tmp_path):
    bursts = [[b"a", b"b"], [b"c", b"d", b"e"], [b"f"]]

    def write_more():
        for data in bursts.pop(0):
            logs.append(tmp_path / "log", data, limit=1)
        return bool(bursts)

    assert read(tmp_path / "log", keep_following=write_more) == b"abcdef"


@settings(max_examples=50)
@given(st.lists(st.text("a\n", min_size=1, max_size=6).map(str.encode), max_size=4), st.integers(0, 6))
def test_tail_counts_lines_across_parts(writes, lines):
    with tempfile.TemporaryDirectory() as folder:
        for data in writes:
            logs.append(Path(folder, "log"), data, limit=1)
        expected = b"".join(writes).splitlines(keepends=True)[-lines:] if lines else []
        assert read(Path(folder, "log"), lines) == b"".join(expected)


def test_a_new_reader_goes_on_from_any_position_across_rotations(tmp_path):
    log, position, seen = tmp_path / "log", [], b""
    for number in range(30):
        with closing(logs.Reader(log)) as reader:
            assert reader.seek(position)
            seen += next(reader.chunks(), b"")
            position = reader.position()
        logs.append(log, b"%02d" % number, limit=5)
    assert seen == b"".join(b"%02d" % number for number in range(29))


def test_a_position_that_rotation_has_dropped_is_known_to_be_lost(tmp_path):
    logs.append(tmp_path / "log", b"0", limit=1)
    with closing(logs.Reader(tmp_path / "log", tail=0)) as reader:
        position = reader.position()
    for number in range(1, 10):
        logs.append(tmp_path / "log", b"%d" % number, limit=1)
    with closing(logs.Reader(tmp_path / "log")) as reader:
        assert not reader.seek(position)
        assert b"".join(reader.chunks()) == b"6789"
