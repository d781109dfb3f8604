"""A new scene or policy family is one file and one table entry, and a user's scene needs no entry."""

import json
import re
from pathlib import Path
from types import SimpleNamespace
from typing import ClassVar

import numpy as np
import pytest
from lerobot.datasets import LeRobotDataset
from PIL import Image
from tiny_recipe import command, save_recipe
from toy_scene import Forward, Line, Taught

import vlachunk
from vlachunk.cli import main
from vlachunk.control.messages import Session
from vlachunk.policies.loading import FAMILIES, Family
from vlachunk.sim.env import Scene, Simulation
from vlachunk.sim.scenes import SCENES
from vlachunk.spec import PolicySpec
from vlachunk.training import distill_tokens as answers
from vlachunk.training.dataset import Dataset

OWN = "toy_scene:Taught-v0"


def run(name, out, *flags):
    assert main([name, "--out", str(out), *map(str, flags)]) == 0
    return out


def read(path):
    return json.loads(path.read_text())


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """A policy and its draft, made in a user's scene."""
    work = save_recipe(tmp_path_factory.mktemp("seams"))
    assert command(work, "collect", "--env", OWN, "--workers", 1, "--out", work / "data") == 0
    assert command(work, "train", "--dataset", work / "data", "--out", work / "target") == 0
    assert command(work, "distill", "--env", OWN, "--policy", work / "target", "--out", work / "policy") == 0
    return work


@pytest.mark.slow
def test_collect_records_a_users_expert(work):
    dataset = LeRobotDataset("local/data", work / "data")
    assert (dataset.num_episodes, dataset.fps, dataset[0]["task"]) == (3, 10, "Go right.")
    assert dataset.features["action"]["names"] == ["delta_x", "grip"]
    assert dataset[2]["observation.state"] == 2
    assert dataset[2]["label.plan"].tolist() == pytest.approx([1, 0.5, 0.9, 0.5, 0.8, 0.5])


def test_a_scene_without_an_expert_says_what_it_lacks(work, tmp_path, capsys):
    assert command(work, "collect", "--env", "toy_scene:Line-v0", "--out", tmp_path / "data") == 2
    assert "expert_plan(steps)" in capsys.readouterr().err


def test_rollout_and_eval_see_the_same_episode_of_a_users_scene(work, tmp_path):
    flags = ["--env", OWN, "--policy", work / "policy", "--episodes", 1, "--seed", 3, "--pass-ms", 60]
    rollout = run("rollout", tmp_path / "rollout", *flags, "--clock", "virtual")
    (ours,) = read(rollout / "summary.json")["episodes"]
    (evaluated,) = vlachunk.evaluate(work / "policy", Taught, episodes=1, seed=3, pass_ms=60)["episodes"]
    shared = ("success", "ticks", "starved_ticks", "task")
    assert [ours[key] for key in shared] == [evaluated[key] for key in shared]
    header, *ticks = map(json.loads, (rollout / "trace.jsonl").read_text().splitlines())
    assert (header["joints"], ours["success"], ticks[-1]["state"][0] > 0) == (["delta_x", "grip"], True, True)


@pytest.mark.slow
def test_bench_times_a_users_scene(work, tmp_path):
    run(
        "bench",
        tmp_path,
        "--env",
        OWN,
        "--policy",
        work / "policy",
        "--observations",
        2,
        "--dtype",
        "float64",
    )
    assert read(tmp_path / "bench.json")["actions"][1]["same_as_plain"] == 2


@pytest.mark.slow
def test_the_demo_draws_a_users_scene(work, tmp_path):
    run("demo", tmp_path, "--env", OWN, "--policy", work / "policy", "--episodes", 1, "--seed", 3)
    with Image.open(tmp_path / "demo.gif") as gif:
        first = gif.convert("L").getpixel((200, 200))
        gif.seek(gif.n_frames - 1)
        assert gif.convert("L").getpixel((200, 200)) > first + 30  # it brightens as the point moves


class LineScene(Scene):
    robot_type = "line"
    labels: ClassVar = {"to_go": ["metres"]}

    def tasks(self, options=None):
        return ["line/near", "line/far"] if self.name == "line/all" else [self.name]

    def demonstrate(self, simulation, *settings):
        for frame in super().demonstrate(simulation, *settings):
            yield frame._replace(labels={"to_go": np.float32([simulation.env.goal - simulation.env.x])})

    def _make(self, arguments, renders):
        return Taught(**arguments)


def test_a_new_scene_is_one_class_and_one_entry(work, tmp_path, monkeypatch):
    monkeypatch.setitem(SCENES, "line/", LineScene)
    assert command(work, "collect", "--env", "line/all", "--out", tmp_path / "data") == 0
    assert np.diff(Dataset(tmp_path / "data").numbers(range(4))[2][:, 0]) == pytest.approx([-1] * 3)
    results = vlachunk.evaluate(Forward(), "line/all", episodes=1)
    assert [(episode["env"], episode["success"]) for episode in results["episodes"]] == [
        ("line/near", True),
        ("line/far", True),
    ]


class Steady(Session):
    def __init__(self, speed):
        self.speed = speed

    def answer(self, request):
        yield vlachunk.Chunk(np.full((8, 2), self.speed, np.float32))


def build_steady(folder, options):
    return SimpleNamespace(session=lambda: Steady(read(folder / "config.json")["speed"]))


def test_a_new_policy_family_is_one_class_and_one_entry(tmp_path, monkeypatch):
    family = Family("steady", lambda folder, overrides: PolicySpec(chunk_steps=8), build_steady)
    monkeypatch.setitem(FAMILIES, "steady", family)
    (tmp_path / "config.json").write_text('{"type": "steady", "speed": 0.75}')
    assert (vlachunk.load_policy(tmp_path).predict({}, "Go.").actions == 0.75).all()
    assert vlachunk.evaluate(tmp_path, Line, episodes=1, seed=3)["episodes"][0]["ticks"] == 11
    run("rollout", tmp_path / "out", "--policy", tmp_path, "--env", OWN, "--clock", "virtual", "--seed", 3)
    assert read(tmp_path / "out/summary.json")["episodes"][0]["ticks"] == 11


def test_only_the_simulator_and_the_commands_name_a_scene():
    package = Path(vlachunk.__file__).parent
    naming = {
        path.relative_to(package).parts[0]
        for path in package.rglob("*.py")
        if re.search("conveyor|meta.?world|cube", path.read_text(), re.IGNORECASE)
    }
    assert naming == {"sim", "cli", "__init__.py"}


def test_distill_plays_each_episode_to_its_end(work, monkeypatch):
    ends, step = [], Simulation.step
    monkeypatch.setattr(Simulation, "step", lambda *args: ends.append(step(*args)) or ends[-1])
    answers._roll_out(vlachunk.load_policy(work / "policy").session.model, OWN, [0, 1, 2], seed=0)
    assert sum(ends) == 3
