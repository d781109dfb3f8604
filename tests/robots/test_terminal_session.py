"""A day of trials at a real terminal, on the simulated SO-101, and then training on what it recorded."""

import json
import os
import select
import subprocess
import sys
import time
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest
from lerobot.datasets import LeRobotDataset

pty = pytest.importorskip("pty")
SUPPORT = Path(__file__).parents[1] / "support"


class Terminal:
    def __init__(self, *arguments):
        self.ours, theirs = pty.openpty()
        paths = os.pathsep.join(filter(None, [str(SUPPORT), os.environ.get("PYTHONPATH")]))
        ends = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        command = [sys.executable, "-m", "vlachunk", *arguments]
        self.process = subprocess.Popen(command, env=os.environ | {"PYTHONPATH": paths}, **ends)
        os.close(theirs)
        self.unread = ""

    def type_after(self, text, keys="", times=1):
        deadline = time.monotonic() + 150
        for _ in range(times):
            while text not in self.unread:
                assert time.monotonic() < deadline and self.process.poll() is None, self.unread[-2000:]
                if select.select([self.ours], [], [], 0.1)[0]:
                    self.unread += os.read(self.ours, 65536).decode(errors="replace")
            self.unread = self.unread.partition(text)[2]
        if keys == "\n":
            time.sleep(0.6)  # since an Enter just after a verdict is taken for a habit
        os.write(self.ours, keys.encode())

    def take_over_and_hand_back(self):
        self.type_after("lead ", "\t", times=4)
        self.type_after("the leader drives", " ", times=3)
        self.type_after("Running.")
        self.type_after("lead ", times=3)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()
        os.close(self.ours)


@pytest.mark.slow
def test_take_over_hand_back_mark_kill_resume_and_train(tmp_path):
    data, out = tmp_path / "data", tmp_path / "out"
    command = ["robot", "--robot.type=vlachunk_so101", "--episodes=2", "--duration=600", f"--out={out}"]
    command += ["--discover_packages_path=mock_leader", "--teleop.type=test_leader", f"--dataset.root={data}"]
    with Terminal(*command) as terminal:
        terminal.type_after("Episode 0 (2 to go)", "\n")
        terminal.take_over_and_hand_back()
        terminal.type_after("lead ", "f")
        terminal.type_after("changes the last verdict", "s")
        terminal.type_after("Episode 0: success. Successes so far: 1 of 1.")
        terminal.type_after("Episode 1 (1 to go)", "\n")
        terminal.type_after("lead ", times=6)
    with Terminal(*command, "--resume=true") as terminal:
        terminal.type_after("The last episode was cut short")
        terminal.type_after("Episode 2 (1 to go)", "\n")
        terminal.type_after("lead ", "s", times=4)
        terminal.type_after("That was the last", "d")
        terminal.type_after("Episode 2 (1 to go)", "\n")
        terminal.take_over_and_hand_back()
        terminal.type_after("lead ", "f")
        terminal.type_after("That was the last", "\n")
        terminal.type_after("Success (simulated): 1/2")
        assert terminal.process.wait(240) == 0

    frames = LeRobotDataset("local/rollout", data).hf_dataset.with_format("numpy")
    columns = frames.select_columns(["episode_index", "action", "intervention", "next.success", "next.done"])[
        :
    ]
    (path,) = out.glob("runs/*/trace.jsonl")
    lines = [json.loads(line) for line in path.read_text().splitlines()[1:] if line.endswith("}")]
    ticks = {line["wall_time_s"]: line for line in lines}
    expected = [
        ([False, True, False], True, True),
        ([False], False, False),
        ([False, True, False], False, True),
    ]
    assert columns["episode_index"].max() == 2
    for episode, (turns, is_success, is_judged) in enumerate(expected):
        own = {key: values[columns["episode_index"] == episode] for key, values in columns.items()}
        assert [bool(mark) for mark, _ in groupby(own["intervention"])] == turns
        assert (own["next.success"].sum(), own["next.success"][-1]) == (is_success, is_success)
        assert (own["next.done"].sum(), own["next.done"][-1]) == (is_judged, is_judged)
        if is_judged:
            times_s = json.loads((data / f"meta/real_times/episode_{episode:06}.json").read_text())[
                "wall_time_s"
            ]
            traced = [ticks[time_s] for time_s in times_s]
            assert own["intervention"].tolist() == [tick.get("intervention", False) for tick in traced]
            assert np.array_equal(own["action"], np.float32([tick["action"] for tick in traced]))
            assert np.allclose(own["action"][own["intervention"]][:, 0], -40)

    tiny = "dim_model=32 dim_feedforward=32 n_encoder_layers=1 chunk_size=8 n_action_steps=8 use_vae=false"
    settings = [
        *tiny.split(),
        "type=act",
        "device=cpu",
        "push_to_hub=false",
        "pretrained_backbone_weights=null",
    ]
    train = [
        sys.executable,
        "-m",
        "lerobot.scripts.lerobot_train",
        *(f"--policy.{setting}" for setting in settings),
    ]
    train += ["--dataset.repo_id=local/rollout", f"--dataset.root={data}", f"--output_dir={tmp_path / 'act'}"]
    distill = [
        sys.executable,
        "-m",
        "vlachunk",
        "distill",
        f"--policy={tmp_path / 'act'}",
        f"--dataset={data}",
    ]
    for command in (
        [*train, "--steps=2", "--batch_size=2", "--num_workers=0", "--trackio.enable=false"],
        [*distill, "--steps=4", "--frames=16", f"--out={tmp_path / 'drafted'}"],
    ):
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-3000:]
    assert (tmp_path / "drafted/draft/model.safetensors").exists()
