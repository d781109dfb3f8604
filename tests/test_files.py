import pytest

from vlachunk import VlachunkError
from vlachunk.files import (
    atomic_file,
    atomic_folder,
    cache_folder,
    cached_on_disk,
    files_digest,
    is_same_digest,
)


def test_a_digest_sees_one_byte_and_still_matches_the_one_that_a_release_stored(tmp_path):
    def digest(changed=None):
        data = bytearray(2**24)
        if changed:
            data[changed] = 1
        path = tmp_path / f"file-{changed}"
        path.write_bytes(data)
        return files_digest([path])

    assert is_same_digest(digest(), digest())
    assert not any(is_same_digest(digest(), digest(place)) for place in (1, 100_000, 2**23 - 1, 2**24 - 1))
    assert is_same_digest("bb9f8df61474d25e", digest())
    assert not is_same_digest("bb9f8df61474d25e", digest(1))


@pytest.mark.parametrize(
    "error", [OSError(28, "No space left on device"), Exception("I/O error: (os error 28)")]
)
def test_a_full_disk_is_reported_under_the_files_own_name(tmp_path, error):
    with (
        pytest.raises(VlachunkError) as caught,
        atomic_folder(tmp_path / "out") as staging,
        atomic_file(staging / "a"),
    ):
        raise error
    assert str(caught.value) == f"Cannot write {tmp_path / 'out' / 'a'}: No space left on device."
    assert isinstance(caught.value, OSError) and not list(tmp_path.iterdir())


def entries(folder):
    return sorted(path for path in folder.iterdir() if path.suffix != ".lock")


def test_a_result_is_made_once_for_each_key(empty_cache):
    asked = [("one", b"first"), ("one", b"second"), ("two", b"")]
    assert [cached_on_disk("test", key, lambda made=made: made) for key, made in asked] == [
        b"first",
        b"first",
        b"",
    ]
    assert cached_on_disk("test", "two", lambda: b"later") == b""


@pytest.mark.parametrize("damage", ["empty", "cut", "changed", "longer", "another's"])
def test_a_damaged_entry_is_made_again(damage, empty_cache):
    cached_on_disk("a", 1, lambda: b"right")
    cached_on_disk("b", 1, lambda: b"other")
    path, other = entries(empty_cache)
    whole = path.read_bytes()
    damaged = {"empty": b"", "cut": whole[:-1], "changed": whole[:-1] + b"!", "longer": whole + b"!"}
    path.write_bytes(damaged.get(damage, other.read_bytes()))
    assert cached_on_disk("a", 1, lambda: b"again") == cached_on_disk("a", 1, lambda: b"third") == b"again"


def test_a_folder_that_cannot_be_written_only_costs_time(empty_cache):
    empty_cache.write_text("a file")
    assert [cached_on_disk("test", 1, lambda made=made: made) for made in (b"one", b"two")] == [
        b"one",
        b"two",
    ]


def test_a_failure_is_not_kept(empty_cache):
    with pytest.raises(ZeroDivisionError):
        cached_on_disk("test", 1, lambda: 1 / 0)
    assert cached_on_disk("test", 1, lambda: b"fine") == b"fine"


def test_the_folder_follows_xdg(monkeypatch, tmp_path):
    monkeypatch.delenv("VLACHUNK_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache_folder() == tmp_path / "vlachunk"
