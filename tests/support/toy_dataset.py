"""A LeRobotDataset that our simulator had no part in: seven joints that swing, at 10 Hz."""

import numpy as np
from lerobot.datasets.lerobot_dataset import LeRobotDataset

JOINTS = ("waist", "shoulder", "elbow", "roll", "pitch", "yaw", "gripper")
CAMERAS = {"top": (32, 48, 3), "side": (32, 32, 3)}
TASK = "swing the arm"


def episode(seed, frames, joints=7, cameras=CAMERAS):
    """Its frames. The first camera shows the swing's phase, on which all else depends."""
    phases = np.random.default_rng(seed).uniform(0, 2 * np.pi) + 0.1 * np.arange(frames + 1)
    poses = (10 * (1 + np.arange(joints)) * np.sin(phases[:, None] + np.arange(joints))).astype(np.float32)
    colours = (127 + 120 * np.sin(phases[:, None] + [0, 2, 4])).astype(np.uint8)
    return [
        {
            "observation.state": poses[at].copy(),
            "action": poses[at + 1].copy(),
            "task": TASK,
            **{f"observation.images.{name}": np.full(size, colours[at]) for name, size in cameras.items()},
        }
        for at in range(frames)
    ]


def request(frame):
    pixels = {key.split(".")[-1]: value for key, value in frame.items() if "images" in key}
    return {"pixels": pixels, "agent_pos": frame["observation.state"]}, frame["task"]


def save_dataset(root, episodes, names=JOINTS, kind="image"):
    first = episodes[0][0]
    features = {
        key: {"dtype": kind, "shape": value.shape, "names": ["height", "width", "channels"]}
        if "images" in key
        else {"dtype": "float32", "shape": value.shape, "names": names and list(names)}
        for key, value in first.items()
        if key != "task"
    }
    dataset = LeRobotDataset.create("local/toy", 10, features, root, use_videos=kind == "video")
    for frames in episodes:
        for frame in frames:
            dataset.add_frame(dict(frame))
        dataset.save_episode(parallel_encoding=False)
    dataset.finalize()
    return root
