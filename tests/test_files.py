import pytest

from vlachunk import VlachunkError
from vlachunk.files import atomic_file, atomic_folder, files_digest, is_same_digest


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
