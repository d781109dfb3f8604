import io
import pickle
import tracemalloc
from contextlib import suppress

import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image

from vlachunk.errors import InputError
from vlachunk.remote.codec import MAX_DEPTH, Jpeg, compress, expanded, pack, unpack

NUMBERS = arrays.boolean_dtypes() | arrays.integer_dtypes() | arrays.floating_dtypes()


def array(**changes):
    fields = {"__ndarray__": True, "data": b"1234", "dtype": "<f4", "shape": [1]} | changes
    return msgpack.packb({"x": {key.encode(): value for key, value in fields.items()}})


def nested(depth):
    return {"x": nested(depth - 1)} if depth else 0


@given(arrays.arrays(NUMBERS, arrays.array_shapes(min_dims=0, min_side=0, max_side=4)))
def test_any_array_of_numbers_arrives_as_it_was_however_it_lay_in_memory(values):
    arrived = unpack(pack({"x": values.T}))["x"]
    np.testing.assert_array_equal(arrived, values.T)
    assert arrived.shape == values.T.shape and arrived.dtype == values.dtype.newbyteorder("=")


def test_an_array_is_written_with_openpis_keys():
    written = msgpack.unpackb(pack({"x": np.uint8([[1, 2]])}))
    assert written == {"x": {b"__ndarray__": True, b"data": b"\1\2", b"dtype": "|u1", b"shape": [1, 2]}}


def test_scalars_and_wrapped_text_arrive_as_pythons_own():
    scalar = {b"__npgeneric__": True, b"data": 1.5, b"dtype": "<f4"}
    assert unpack(msgpack.packb({"x": scalar})) == {"x": 1.5}
    wrapped = {"a": np.array("süß"), "b": np.array([b"go"]), "c": np.str_("x"), "d": np.array("é", ">U3")}
    assert unpack(pack(wrapped)) == {"a": "süß", "b": "go", "c": "x", "d": "é"}


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("text", "must be binary"),
        (pickle.dumps({"x": 1}), "not valid MessagePack"),
        (msgpack.packb([1]), "must be a map"),
        (msgpack.packb({b"\xff": 1}), "not text"),
        (msgpack.packb({"x": msgpack.ExtType(1, b"")}), "extension"),
        (msgpack.packb({"x": msgpack.Timestamp(1)}), "not valid MessagePack"),
        (array(dtype="|O"), "dtype must be"),
        (array(dtype="V4"), "dtype must be"),
        (array(dtype=[["a", "<f4"]]), "dtype must be"),
        (array(shape=[2]), "needs 8 bytes"),
        (array(shape=[-1]), "shape must have"),
        (array(shape=[0, 65_536, 65_536], data=b""), "shape must have"),
        (array(shape=[1] * 7), "shape must have"),
        (array(dtype="<U1", data=b"\xff" * 4), "not valid Unicode"),
        (msgpack.packb(nested(MAX_DEPTH + 1)), "over 8 deep"),
        (b"\x91" * 100_000, "over 8 deep"),
        (msgpack.packb({"x": [[0] * 1000] * 51}), "over 50000 items"),
        (b"\xdd\xff\xff\xff\xff", "past a limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_wrong_with_a_message_is_named(data, cause):
    with pytest.raises(InputError, match=cause):
        unpack(data)


@given(st.data())
def test_a_damaged_message_is_read_or_refused_and_nothing_else(data):
    message = bytearray(
        pack({"images": {"a": np.ones((1, 2, 3), np.uint8)}, "prompt": "go", "n": [1.0, None]})
    )
    for at, value in data.draw(st.lists(st.tuples(st.integers(0, len(message) - 1), st.integers(0, 255)))):
        message[at] = value
    with suppress(InputError):
        assert isinstance(unpack(bytes(message)), dict)


def test_a_messages_keys_are_not_kept():
    tracemalloc.start()
    for number in range(200):
        unpack(msgpack.packb({f"{number:10000}": 0}))
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 200_000


def test_jpeg_comes_back_near_and_is_refused_by_its_size_before_it_is_decoded():
    image = np.linspace(0, 255, 32 * 32 * 3).reshape(32, 32, 3).astype(np.uint8)
    message = unpack(pack({"x": [compress(image, 90)] * 2}))
    assert np.abs(expanded(message, 2 * image.size)["x"][1].astype(int) - image).mean() < 2
    with pytest.raises(InputError, match="would take over"):
        expanded(message, 2 * image.size - 1)
    png = io.BytesIO()
    Image.fromarray(image).save(png, "PNG")
    for data in (png.getvalue(), message["x"][0].data[:-100]):
        with pytest.raises(InputError, match="damaged"):
            expanded({"x": Jpeg(data)}, 10**6)
