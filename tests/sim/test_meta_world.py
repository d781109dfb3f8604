import gc
import subprocess
import sys
import threading

import mujoco
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from vlachunk import VlachunkError, evaluate, load_policy
from vlachunk.files import bundled
from vlachunk.sim import metaworld as cameras
from vlachunk.sim import opengl as gl_backend
from vlachunk.sim.metaworld import _instructions, task_groups
from vlachunk.sim.scenes import expand, find_scene

pytestmark = pytest.mark.usefixtures("opengl")


def frames(observation):
    return [image.tobytes() for image in observation["pixels"].values()]


@pytest.fixture(scope="module")
def push(opengl):
    with find_scene("metaworld/push-v3").make(renders=True) as env:
        yield env


@pytest.mark.slow
def test_it_is_a_gymnasium_environment(push):
    check_env(push, skip_close_check=True)


def test_every_task_has_an_instruction():
    assert len(expand(["metaworld/mt50"])) == 50
    assert all(_instructions()[task] for task in task_groups()["mt50"])


@pytest.mark.sweep
@pytest.mark.parametrize("task", ["pick-place-v3", "window-close-v3", "basketball-v3"])
def test_the_expert_solves_a_start_that_only_the_seed_decides(task):
    with find_scene(f"metaworld/{task}").make() as env:
        first = env.reset(seed=7)[0], env.offsets()
        plan, success = env.expert_plan(6), False
        for tick in range(500):
            action = env.expert_plan(1)[0]
            assert tick >= 6 or action == pytest.approx(plan[tick], abs=1e-3)
            if success := env.advance(action)[1]:
                break
        np.random.seed(0)
        assert success and frames(env.reset(seed=8)[0]) != frames(first[0])
        assert frames(env.reset(seed=7)[0]) == frames(first[0]) and (env.offsets() == first[1]).all()


def test_a_scene_draws_the_same_after_another_has_drawn_and_closed(push):
    before = frames(push.reset(seed=0)[0])
    with find_scene("metaworld/drawer-open-v3").make() as other:
        assert frames(other.reset(seed=0)[0]) != before
        assert frames(push.observe()) == before
    assert frames(push.observe()) == before


@pytest.mark.parametrize(
    ("working", "found"), [({"egl", "osmesa"}, "egl"), ({"osmesa"}, "osmesa"), (set(), None)]
)
def test_without_a_display_a_renderer_is_found_or_its_package_named(monkeypatch, working, found):
    for name in ("MUJOCO_GL", "PYOPENGL_PLATFORM", "DISPLAY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(gl_backend, "_works", working.__contains__)
    if found:
        assert gl_backend.backend.__wrapped__() == found
    else:
        with pytest.raises(VlachunkError, match="apt install libosmesa6"):
            gl_backend.backend.__wrapped__()


@pytest.mark.slow
def test_the_bundled_policy_is_small_and_solves_unseen_seeds():
    assert sum(path.stat().st_size for path in bundled("policies", "metaworld-mt10").rglob("*")) < 16e6
    tasks = ["metaworld/drawer-open-v3", "metaworld/window-close-v3"]
    assert evaluate("metaworld-mt10", env=tasks, episodes=1)["successes"] == 2


def test_the_bundled_policy_decodes_exactly_in_far_fewer_passes(push):
    plain, exact = (
        load_policy("metaworld-mt10", decoding, dtype="float64") for decoding in ("plain", "exact")
    )
    exact.assume_cost(lambda tokens: 1 + tokens / 40)  # what a busy machine measures would choose the depth
    observation, info = push.reset(seed=0)
    for _ in range(4):
        expected, chunk = (policy.predict(observation, info["task"]) for policy in (plain, exact))
        assert np.array_equal(chunk.actions, expected.actions) and chunk.passes <= expected.passes / 8
        for action in chunk.actions:
            push.advance(action)
        observation = push.observe()


def test_a_scene_that_was_never_closed_is_freed_when_the_next_is_made():
    model = mujoco.MjModel.from_xml_string("<mujoco/>")
    cameras.GlCameras(model, 8).close()  # the first one lives on in what importing OpenGL keeps
    cameras.GlCameras(model, 8)
    gc.collect()
    assert any(cameras._abandoned.values())
    second = cameras.GlCameras(model, 8)
    assert not cameras._abandoned[threading.get_ident()]
    second.close()


@pytest.mark.sweep
@pytest.mark.parametrize("task", ["push-v3", "window-open-v3"])
def test_a_disturbed_episode_begins_as_usual_then_moves_and_the_expert_follows(task):
    def play(**options):
        with find_scene(f"metaworld/{task}").make(options) as env:
            env.reset(seed=1)
            offsets, outcome = [], (0, False, False)
            while not any(outcome[1:3]):
                outcome = env.advance(env.expert_plan(1)[0])
                offsets.append(env.offsets())
            return np.array(offsets), outcome[1]

    (usual, _), (moved, success) = play(), play(move_at=10)
    assert success
    assert np.array_equal(moved[:10], usual[:10])
    jump = np.abs(moved[10] - usual[10])
    assert jump[3:].max() > 0.02
    assert (jump[:3].max() > 0.02) == (task != "push-v3")  # a loose object stays where it is


def test_blank_frames_are_black_and_bad_disturbances_are_named():
    scene = find_scene("metaworld/push-v3")
    with scene.make({"blank": True}) as env:
        assert not any(image.any() for image in env.reset(seed=0)[0]["pixels"].values())
    for options in ({"move_at": 0}, {"move_at": "soon"}, {"blank": "no"}):
        with pytest.raises(VlachunkError, match=f"{next(iter(options))} must be"):
            scene.make(options)


@pytest.mark.slow
def test_the_bundled_smolvla_succeeds_and_its_draft_saves_compute(tmp_path):
    tasks = ["metaworld/drawer-open-v3", "metaworld/window-open-v3"]
    variants = [{"decoding": "exact"}, {"decoding": "relaxed"}, {"flow_steps": 1, "replan_ticks": 8}]
    results = evaluate(
        env=tasks, suite="flow", variants=variants, episodes=2, pass_ms=0, videos=0, out=tmp_path
    )
    exact, relaxed, trick = results["conditions"]
    assert min(exact["successes"], relaxed["successes"]) >= 3
    assert relaxed["compute_ms_per_action"] < 0.6 * exact["compute_ms_per_action"]
    assert exact["drafted_share"] == 0 < relaxed["drafted_share"]
    assert [condition["lossy"] for condition in results["conditions"]] == [False, True, True]
    assert trick["mode"] == "exact, flow steps 1, replan ticks 8 (lossy)"
    assert trick["compute_ms_per_action"] < 0.5 * exact["compute_ms_per_action"]
    assert "simulated compute" in (tmp_path / "chart_compute.svg").read_text()

    header, *episodes = (tmp_path / "episodes.jsonl").read_text().splitlines()
    older = header.replace(', "audits": true', "")
    (tmp_path / "episodes.jsonl").write_text("\n".join([older, *episodes, ""]))
    with pytest.raises(VlachunkError, match="checked drafts in another way"):
        evaluate(env=tasks, suite="flow", variants=variants, episodes=2, pass_ms=0, videos=0, out=tmp_path)


@pytest.mark.slow
def test_the_demo_shows_the_bundled_smolvla_exact_drafted_and_audited(tmp_path):
    command = [
        sys.executable,
        "-m",
        "vlachunk",
        "demo",
        "--policy=smolvla-mini",
        "--episodes=1",
        f"--out={tmp_path}",
    ]
    said = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert all(
        phrase in said
        for phrase in ("simulated latency", "draft (lossy)", "relaxed (lossy)", "the draft drove")
    )
    assert (tmp_path / "demo.gif").exists()
