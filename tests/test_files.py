import pytest

from vlachunk import VlachunkError
from vlachunk.files import atomic_file, atomic_folder, sampled_digest


def test_a_digest_sees_a_change_anywhere_in_a_small_file_and_all_over_a_large_one(tmp_path):
    def digest(size, changed=slice(0)):
        data = bytearray(size)
        data[changed] = b"x" * len(data[changed])
        (tmp_path / "file").write_bytes(data)
        return sampled_digest([tmp_path / "file"])

    assert digest(300_000) == digest(300_000) != digest(300_000, slice(299_999, None))
    assert digest(2**24) != digest(2**24, slice(-(2**18), None))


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
