import tempfile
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
