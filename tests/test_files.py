from vlachunk.files import sampled_digest


def test_a_digest_sees_a_change_anywhere_in_a_small_file_and_all_over_a_large_one(tmp_path):
    def digest(size, changed=slice(0)):
        data = bytearray(size)
        data[changed] = b"x" * len(data[changed])
        (tmp_path / "file").write_bytes(data)
        return sampled_digest([tmp_path / "file"])

    assert digest(300_000) == digest(300_000) != digest(300_000, slice(299_999, None))
    assert digest(2**24) != digest(2**24, slice(-(2**18), None))
