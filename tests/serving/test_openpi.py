import json
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from threading import Event, Thread

import msgpack
import numpy as np
import pytest
from fakes import Arm
from servers import TIMEOUT_S, eventually, in_thread, observe
from websockets.sync.server import serve

from vlachunk import Executor, Safety, load_policy
from vlachunk.control.messages import Request
from vlachunk.control.runners import await_reply
from vlachunk.errors import InputError, PolicyError
from vlachunk.observations import read_inputs
from vlachunk.policies.loading import open_policy
from vlachunk.remote.codec import pack, unpack
from vlachunk.remote.openpi import LAYOUTS, OpenpiReader, match_cameras, to_openpi
from vlachunk.serving.scheduler import load_for_serving
from vlachunk.spec import PolicySpec

FRONT, WRIST, STATE = np.full((4, 5, 3), 1, np.uint8), np.full((4, 5, 3), 2, np.uint8), np.arange(3.0)
SPEC = PolicySpec(3, 3, cameras={"front": FRONT.shape, "wrist": WRIST.shape})
TURNED = {"front": FRONT.transpose(2, 0, 1), "wrist": WRIST.transpose(2, 0, 1)}
MESSAGES = {
    "libero": {"observation/image": FRONT, "observation/wrist_image": WRIST, "observation/state": STATE},
    "droid": {
        "observation/exterior_image_1_left": FRONT,
        "observation/wrist_image_left": WRIST,
        "observation/joint_position": STATE[:2],
        "observation/gripper_position": STATE[2:],
    },
    "aloha": {
        "images": {
            "cam_high": TURNED["front"],
            "cam_low": 9 * TURNED["front"],
            "cam_left_wrist": TURNED["wrist"],
        },
        "state": STATE,
    },
    "lerobot": {
        "observation.images.front": TURNED["front"],
        "observation.images.wrist": WRIST,
        "observation.state": STATE,
    },
    "ours": {"pixels": {"front": FRONT, "wrist": WRIST}, "agent_pos": STATE.tolist()},
}


def read(message, rename_map=None, spec=SPEC, task="Go."):
    (frame, task), _ = OpenpiReader(spec, rename_map or {}, task).read(message)
    images, state = read_inputs(frame, spec)
    return [int(image.max()) for image in images.values()], state.tolist(), task


@pytest.mark.parametrize("robot", MESSAGES)
def test_each_robots_keys_reach_the_right_camera_and_joint(robot):
    assert read(MESSAGES[robot] | {"prompt": "Stack."}) == ([1, 2], [0, 1, 2], "Stack.")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_what_our_client_sends_in_a_layout_is_read_back(layout):
    aloha = ("cam_high", "cam_left_wrist") if layout == "aloha" else SPEC.cameras
    sent = to_openpi(LAYOUTS[layout], dict(zip(aloha, (FRONT, WRIST), strict=True)), STATE, "Stack.")
    assert sent.keys() - {"prompt", "task"} == MESSAGES[layout].keys()
    assert read(sent) == ([1, 2], [0, 1, 2], "Stack.")


def test_a_rename_map_wins_and_can_swap_and_name_the_state():
    swapped = {"observation/image": "wrist", "observation/wrist_image": "observation.images.front"}
    assert read(MESSAGES["libero"], swapped)[0] == [2, 1]
    assert read(MESSAGES["ours"], {"front": "wrist", "wrist": "front"})[0] == [2, 1]
    message = {"a": FRONT, "b": WRIST, "qpos": STATE, "say": "Hop."}
    assert read(message, {"a": "front", "b": "wrist", "qpos": "state", "say": "prompt"}) == (
        [1, 2],
        [0, 1, 2],
        "Hop.",
    )
    with pytest.raises(InputError, match="Did you mean 'front'"):
        OpenpiReader(SPEC, {"a": "frnt"}, None)


def test_a_checkpoints_own_rename_map_applies():
    cameras, renames = (
        {"camera1": FRONT.shape, "camera2": WRIST.shape},
        {"front": "camera1", "wrist": "camera2"},
    )
    assert read(MESSAGES["lerobot"], spec=replace(SPEC, cameras=cameras, renames=renames))[0] == [1, 2]


@pytest.mark.parametrize(
    ("wanted", "offered", "found"),
    [
        (["image", "image2"], ["image", "wrist_image"], {"image": "image", "image2": "wrist_image"}),
        (["camera1", "camera2"], ["image", "wrist_image"], {}),
        (["top", "wrist"], ["cam_high", "cam_left_wrist", "cam_right_wrist"], {"top": "cam_high"}),
        (["right_wrist"], ["cam_left_wrist"], {}),
        (["right_wrist"], ["wrist_image_left"], {"right_wrist": "wrist_image_left"}),
        (
            ["right_wrist_0_rgb"],
            ["cam_left_wrist", "cam_right_wrist"],
            {"right_wrist_0_rgb": "cam_right_wrist"},
        ),
    ],
)
def test_cameras_are_matched_only_where_there_is_one_way(wanted, offered, found):
    assert match_cameras(wanted, offered) == found


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ({"observation/image": FRONT, "state": STATE, "prompt": "Go."}, "camera wrist.*--rename-map"),
        ({"front": FRONT, "wrist": WRIST, "prompt": "Go."}, "no state"),
        (MESSAGES["libero"], "no 'prompt'.*--task"),
        (MESSAGES["libero"] | {"prompt": 3}, "not text"),
        (MESSAGES["libero"] | {"observation/state": "up"}, "must be numbers"),
        (MESSAGES["libero"] | {"state": STATE}, "'state' twice"),
    ],
)
def test_what_an_observation_lacks_is_named(message, cause):
    with pytest.raises(InputError, match=cause):
        read(message, task=None)


@contextmanager
def foreign(answer):
    """A server that knows only openpi's protocol. Yields its address, and what it was sent."""
    seen = []

    def converse(connection):
        connection.send(msgpack.packb({"reset_pose": [0.0]}))
        for data in connection:
            seen.append(unpack(data))
            reply = answer(seen[-1])
            connection.send(reply if isinstance(reply, str) else pack(reply))

    with serve(converse, "127.0.0.1", 0, compression=None) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        yield f"ws://127.0.0.1:{server.socket.getsockname()[1]}", seen


def test_our_executor_and_its_limits_drive_a_foreign_server():
    arm = Arm(("a.pos", "b.pos"), ("front", "wrist"))
    with foreign(lambda _: {"actions": np.full((10, 2), 5.0)}) as (url, seen):
        safety = Safety(limits={"a": (-1, 1)}, max_step=1, return_to_start=False)
        with Executor(load_policy(url), arm, safety=safety) as executor:
            assert "not known" in executor.describe_speed("Go.")
            executor.run("Go.", until=lambda: len(arm.sent) >= 5)
    assert arm.sent[-1] == {"a.pos": 1, "b.pos": 5}
    assert seen[0].keys() == MESSAGES["libero"].keys() | {"prompt"}
    assert (seen[0]["observation/image"].max(), seen[0]["observation/wrist_image"].max()) == (0, 1)


def test_a_program_that_ends_closes_its_connection_properly(caplog):
    with foreign(dict) as (url, _):
        program = f"import vlachunk; policy = vlachunk.load_policy({url!r})"
        assert subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stderr == b""
    assert "connection handler failed" not in caplog.text


def test_the_answer_to_a_withdrawn_request_is_not_taken_for_the_next():
    go = Event()

    def answer(message):
        assert go.wait(TIMEOUT_S)
        return {"actions": message["observation/state"][None]}

    with foreign(answer) as (url, seen):
        runner = load_policy(url).make_runner()
        runner.send(Request(1, observe(1), "Go.", None))
        eventually(lambda: seen)
        for number in (2, 3):
            runner.send(Request(number, observe(number), "Go.", None))
        go.set()
        assert await_reply(runner, 3).chunk.actions.tolist() == [[3]]
        runner.close()
    assert len(seen) == 2


@pytest.mark.parametrize(
    ("reply", "cause"),
    [("Traceback:\nKeyError: 'state'", "KeyError: 'state'"), ({"act": 1}, "no numbers as 'actions'")],
)
def test_a_foreign_servers_error_is_passed_on(reply, cause):
    with foreign(lambda _: reply) as (url, _), pytest.raises(PolicyError, match=cause):
        load_policy(url).predict(observe(), "Go.")


OPENPI_PROGRAM = """
import json, sys
import numpy as np
from openpi_client.action_chunk_broker import ActionChunkBroker
from openpi_client.websocket_client_policy import WebsocketClientPolicy

assert np.__version__ < "2"
seen, task = np.load(sys.argv[2]), sys.argv[3]
front, wrist, state = seen["front"], seen["wrist"], seen["state"]
turned = lambda image: image.transpose(2, 0, 1)
messages = [
    {"observation/image": front, "observation/wrist_image": wrist, "observation/state": state.astype(float)},
    {"images": {"cam_high": turned(front), "cam_left_wrist": turned(wrist)}, "state": state},
    {
        "observation/exterior_image_1_left": front, "observation/wrist_image_left": wrist,
        "observation/joint_position": state[:5], "observation/gripper_position": state[5],
    },
    {"observation.images.front": front, "observation.images.wrist": wrist, "observation.state": state},
    {"eye": front, "wrist": wrist, "state": state},
]
client = WebsocketClientPolicy("127.0.0.1", int(sys.argv[1]), api_key="sesame")
replies = [client.infer({**message, "prompt": task}) for message in messages]
assert all(reply["server_timing"]["infer_ms"] > 0 for reply in replies)
broker = ActionChunkBroker(client, 12)
rows = [broker.infer({**messages[0], "prompt": task})["actions"].tolist() for _ in range(12)]
try:
    client.infer({"prompt": task})
except RuntimeError as error:
    print(json.dumps([[reply["actions"].tolist() for reply in replies] + [rows], str(error)]))
"""


@pytest.mark.slow
def test_the_real_openpi_client_gets_the_local_chunk(tmp_path, exact, start):
    python = tmp_path / "venv" / "bin" / "python"
    uv = [sys.executable, "-m", "uv", "--quiet"]
    subprocess.run([*uv, "venv", "--python", sys.executable, python.parents[1]], check=True)
    subprocess.run(
        [*uv, "pip", "install", "--python", python, "openpi-client==0.1.2", "typing-extensions"], check=True
    )
    (observation, task), frames = start, tmp_path / "frames.npz"
    np.savez(frames, **observation["pixels"], state=observation["agent_pos"])
    served = load_for_serving(open_policy("conveyor", decoding="exact", device="cpu"), None)
    with in_thread(served, key="sesame", rename_map={"eye": "front"}) as server:
        command = [python, "-I", "-c", OPENPI_PROGRAM, server.url.rpartition(":")[2], frames, task]
        output = subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=TIMEOUT_S).stdout
    chunks, error = json.loads(output)
    assert chunks == [exact.predict(observation, task).actions.tolist()] * 6
    assert "no image for the camera front, wrist" in error
