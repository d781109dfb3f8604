"""LeRobot's own policies through `load_policy` and the executor."""

import json
import shutil
from contextlib import suppress

import gymnasium as gym
import numpy as np
import pytest
from lerobot.policies import get_policy_class
from safetensors.torch import load_file
from tiny_flow import seeded
from tiny_lerobot import Reference, edit_json, edit_tensors, save_policy

from vlachunk import Executor, Safety, VlachunkError, evaluate, load_policy
from vlachunk.control.clocks import VirtualClock
from vlachunk.policies.lerobot.folder import read_lerobot_spec
from vlachunk.sim.conveyor.env import SimulatedArm
from vlachunk.sim.conveyor.world import CAMERAS, JOINT_KEYS


@pytest.fixture(scope="module")
def act(tmp_path_factory):
    return save_policy(tmp_path_factory.mktemp("act"), "act", CAMERAS)


@pytest.fixture
def copy(act, tmp_path):
    return shutil.copytree(act, tmp_path / "copy")


def test_actions_are_lerobots_own(act, start):
    chunk = seeded(load_policy(act, device="cpu", dtype="float32").predict, *start)
    np.testing.assert_allclose(chunk.actions, seeded(Reference(act).actions, *start, 20), atol=1e-4)
    assert chunk.actions.std(0).min() > 0


def test_a_policy_with_history_sees_the_tick_before(tmp_path, env):
    folder = save_policy(tmp_path, "diffusion", {"wrist": (48, 48, 3)})
    policy, reference = load_policy(folder, device="cpu", dtype="float32"), Reference(folder)
    seen, answer = [], policy.session.answer
    policy.session.answer = lambda request: seen.append(request.observation) or answer(request)
    ticks, executor = (
        [],
        Executor(policy, SimulatedArm(clock=(clock := VirtualClock())), clock=clock, replan_ticks=4),
    )
    assert policy.spec.replan_ticks == 8  # by default, its own n_action_steps
    executor.run("go", 5 / 30, on_tick=ticks.append)
    del seen[0]  # the warm-up's
    (earlier,), latest = seen[1]["history"], seen[1]
    assert earlier["agent_pos"].tolist() == [ticks[3].reading[key] for key in JOINT_KEYS]

    reference.actions(earlier, "go", 8)
    expected = seeded(reference.actions, latest, "go", 8)
    np.testing.assert_allclose(seeded(policy.predict, latest, "go").actions, expected, atol=1e-3)


@pytest.mark.slow
def test_it_runs_in_the_worker_within_the_limits_of_its_statistics(act):
    arm, ticks = SimulatedArm(), []
    pan = arm.sorting.world.joints[0]
    with Executor(
        load_policy(act, device="cpu"), arm, safety=Safety(refuse_untrained_state=True)
    ) as executor:
        report = executor.run(
            "go", until=lambda: len(ticks) > 5 and not ticks[-5].starved, on_tick=ticks.append
        )
    commands = [tick.action[0] for tick in ticks if not tick.starved]
    assert np.abs(np.diff([pan, *commands])).max() <= 19.3
    assert (report.drafted, report.chunk_rows[0]) == (0, 20)


def test_joints_and_rate_come_from_the_training_dataset_if_it_is_at_hand(copy, tmp_path, start):
    names = list(reversed(JOINT_KEYS))
    info = {"fps": 25, "features": {key: {"names": names} for key in ("action", "observation.state")}}
    (tmp_path / "meta").mkdir()
    (tmp_path / "meta/info.json").write_text(json.dumps(info))
    (copy / "train_config.json").write_text(json.dumps({"dataset": {"root": str(tmp_path)}}))
    policy, seen = load_policy(copy, device="cpu"), []
    answer = policy.session.answer
    policy.session.answer = lambda request: seen.append(request.observation) or answer(request)
    arm = SimulatedArm(clock=(clock := VirtualClock()))
    Executor(policy, arm, clock=clock, safety=Safety(refuse_untrained_state=False)).run("go", 0.01)
    assert (policy.spec.rate_hz, seen[-1]["agent_pos"].tolist()) == (25, start[0]["agent_pos"].tolist()[::-1])


def test_the_checkpoints_own_rename_map_applies(copy, start):
    renames = {"observation.images.top": "observation.images.front"}
    edit_json(
        copy / "policy_preprocessor.json",
        lambda stored: stored["steps"][0]["config"].update(rename_map=renames),
    )
    policy, (observation, task) = load_policy(copy, device="cpu"), start
    pixels = {"top": observation["pixels"]["front"], "wrist": observation["pixels"]["wrist"]}
    assert (
        policy.predict(observation | {"pixels": pixels}, task).actions == policy.predict(*start).actions
    ).all()


def statistics(folder, side):
    return next(folder.glob(f"policy_{side}processor*.safetensors"))


def drop_a_tensor(folder):
    edit_tensors(folder / "model.safetensors", lambda stored: stored.pop("model.action_head.bias"))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (drop_a_tensor, "model.action_head.bias"),
        (lambda at: (at / "model.safetensors").write_bytes(b"\x10" * 99), "model.safetensors is cut short"),
        (lambda at: (at / "model.safetensors").unlink(), "no model.safetensors"),
        (lambda at: statistics(at, "pre").unlink(), "statistics .* missing"),
        (
            lambda at: edit_tensors(statistics(at, "post"), lambda stored: stored.pop("action.std")),
            "action.std",
        ),
        (
            lambda at: edit_tensors(statistics(at, "pre"), lambda stored: stored.clear()),
            "observation.state.mean",
        ),
        (lambda at: (at / "policy_postprocessor.json").unlink(), "policy_postprocessor.json"),
        (lambda at: edit_json(at / "config.json", lambda stored: stored.update(type="novel")), "'novel'"),
        (
            lambda at: edit_json(at / "config.json", lambda stored: stored.update(dim_feedforward=10**8)),
            "far more|allocate",
        ),
        (
            lambda at: edit_json(at / "config.json", lambda stored: stored.update(n_obs_steps=10**9)),
            "limit is 1000",
        ),
        (lambda at: (at / "config.json").write_text("[" * 10**6), "Cannot read .*config.json"),
    ],
)
def test_a_damaged_checkpoint_is_refused_by_name(copy, damage, cause):
    damage(copy)
    with pytest.raises(VlachunkError, match=cause):
        load_policy(copy, device="cpu")


def test_a_loader_that_hides_its_failure_gives_no_random_weights(copy, monkeypatch):
    def as_pi0_does(cls, folder, config, strict):
        model = cls(config)
        with suppress(Exception):
            model.load_state_dict(load_file(folder / "model.safetensors"), strict=strict)
        return model

    monkeypatch.setattr(get_policy_class("act"), "from_pretrained", classmethod(as_pi0_does))
    drop_a_tensor(copy)
    with pytest.raises(VlachunkError, match=r"model\.action_head\.bias"):
        load_policy(copy, device="cpu")


def test_lossy_decodings_and_misread_images_are_refused(act, start):
    with pytest.raises(VlachunkError, match="no draft"):
        load_policy(act, "relaxed")
    observation, task = start
    floats = {name: image.astype(np.float32) for name, image in observation["pixels"].items()}
    with pytest.raises(VlachunkError, match="uint8"):
        load_policy(act, device="cpu").predict(observation | {"pixels": floats}, task)


@pytest.mark.slow
def test_a_policy_that_samples_repeats_in_an_evaluation(tmp_path):
    folder = save_policy(tmp_path, "diffusion", dict.fromkeys(["wrist"], (48, 48, 3)))
    settings = {"env": lambda: gym.make("vlachunk/ConveyorSort-v0"), "max_ticks": 6, "device": "cpu"}
    among = evaluate(folder, episodes=2, decoding=["plain", "exact"], **settings)
    assert [condition["decoding"] for condition in among["conditions"]] == ["plain", "exact"] and among[
        "errors"
    ] == 0
    (alone,) = evaluate(folder, episodes=1, seed=1, **settings)["episodes"]
    assert alone | {"condition": 1} == among["episodes"][-1]


@pytest.mark.slow
def test_an_evaluation_from_before_act_had_decodings_resumes_in_float32(act, tmp_path):
    settings = {"max_ticks": 6, "device": "cpu", "videos": 0, "out": tmp_path / "out"}
    first = evaluate(act, episodes=1, dtype="float32", **settings)
    journal = tmp_path / "out" / "episodes.jsonl"
    header, *episodes = journal.read_text().splitlines(keepends=True)
    journal.write_text("".join([header.replace('"decoding": "exact"', '"decoding": null'), *episodes]))
    assert journal.read_text().count('"decoding": null') == 1
    resumed = evaluate(act, episodes=2, **settings)
    header, *episodes = map(json.loads, journal.read_text().splitlines())
    assert (len(episodes), resumed["episodes"][0]) == (2, first["episodes"][0])
    assert [options["dtype"] for options in header["run"]["policy options"].values()] == ["float32"]


@pytest.mark.slow
def test_a_rename_map_whose_names_overlap_is_applied_once(tmp_path):
    folder = save_policy(tmp_path, "diffusion", dict.fromkeys(("one", "two"), (48, 48, 3)))
    swap = {"observation.images.one": "observation.images.two"}
    swap |= {target: source for source, target in swap.items()}
    edit_json(
        folder / "policy_preprocessor.json",
        lambda stored: stored["steps"][0]["config"].update(rename_map=swap),
    )
    frames = np.random.default_rng(0).integers(256, size=(2, 48, 48, 3), dtype=np.uint8)
    observation = {"pixels": {"one": frames[0], "two": frames[1] // 9}, "agent_pos": np.zeros(6, np.float32)}
    expected = seeded(Reference(folder).actions, observation, "go", 8)
    chunk = seeded(load_policy(folder, device="cpu", dtype="float32").predict, observation, "go")
    np.testing.assert_allclose(chunk.actions, expected, atol=1e-3)


def test_relative_actions_are_kept_near_the_trained_states(copy):
    relative = {"enabled": True, "exclude_joints": ["gripper"], "action_names": list(JOINT_KEYS)}
    step = {"registry_name": "relative_actions_processor", "config": relative}
    absolute = read_lerobot_spec(copy)
    edit_json(copy / "policy_preprocessor.json", lambda pipeline: pipeline["steps"].insert(1, step))
    for path in copy.glob("policy_postprocessor*.safetensors"):
        edit_tensors(path, lambda tensors: (tensors["action.min"].fill_(-5), tensors["action.max"].fill_(5)))
    ranges = read_lerobot_spec(copy).action_range
    assert (ranges[:, :5].tolist(), ranges[:, 5].tolist()) == (absolute.state_range[:, :5].tolist(), [-6, 6])


def test_a_chunk_that_is_not_finite_is_rejected_and_the_run_goes_on(act, monkeypatch):
    policy = load_policy(act, "plain", device="cpu")
    predict = get_policy_class("act").predict_action_chunk
    factors = iter([1, np.nan])

    def spoil_the_second(*arguments, **options):
        return predict(*arguments, **options) * next(factors, 1)

    arm = SimulatedArm(clock=(clock := VirtualClock()))
    with Executor(policy, arm, clock=clock, safety=Safety(refuse_untrained_state=False)) as executor:
        executor.run("go", 0.01)
        monkeypatch.setattr(get_policy_class("act"), "predict_action_chunk", spoil_the_second)
        report = executor.run("go", 2)
    assert report.rejected_deliveries == 1 and report.starved_ticks <= 2
