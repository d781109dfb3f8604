"""How an evaluation runs: its workers, its folder and its report."""

import base64
import csv
import io
import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
import time
from html.parser import HTMLParser
from xml.etree import ElementTree

import av
import numpy as np
import pytest
from filelock import FileLock
from toy_scene import Forward, Line

from vlachunk import VlachunkError, evaluate
from vlachunk.cli import main
from vlachunk.evaluation import charts
from vlachunk.evaluation import journal as identities
from vlachunk.evaluation.journal import merge_identities
from vlachunk.evaluation.plan import make_plan
from vlachunk.evaluation.run import _episodes_to_film
from vlachunk.evaluation.statistics import roughness
from vlachunk.evaluation.suite import Suite
from vlachunk.remote.process import await_exit, start_child

TOY = ("toy_scene:Forward", "toy_scene:Line-v0")
SETTINGS = {"episodes": 6, "seed": 7, "pass_ms": 150, "env_options": {"global_generator": True}}


@pytest.fixture(scope="module")
def reference():
    return evaluate(Forward(), TOY[1], **SETTINGS)["episodes"]


def flags(out, *more):
    return ["eval", "--policy", TOY[0], "--env", TOY[1], "--videos", "0", "--out", str(out), *map(str, more)]


def command(arguments, **variables):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), **variables}
    return subprocess.run([sys.executable, "-m", "vlachunk", *arguments], env=environment, timeout=120)


def read(out):
    return json.loads((out / "results.json").read_text())


@pytest.mark.slow
def test_the_command_writes_results_for_the_bundled_policy(tmp_path, capsys):
    arguments = ["--policy", "conveyor", "--env", "vlachunk/ConveyorSort-v0", "--decoding", "exact"]
    arguments += [
        "--episodes",
        "2",
        "--seed",
        "5",
        "--pass-ms",
        "10",
        "--videos",
        "1",
        "--out",
        str(tmp_path),
    ]
    assert main(["eval", *arguments]) == 0
    results = read(tmp_path)
    assert (results["format"], results["format_version"], results["success_rate"]) == (
        "vlachunk.eval",
        1,
        1.0,
    )
    assert [(episode["seed"], episode["success"]) for episode in results["episodes"]] == [
        (5, True),
        (6, True),
    ]
    assert 0 < results["episodes"][0]["starved_ticks"] < results["episodes"][0]["ticks"]
    assert (
        20 < results["latency_ms"]["p50"] <= results["latency_ms"]["p99"]
        and results["acceptance"]["rate"] > 0
    )
    assert {"mujoco", "torch", "vlachunk"} <= results["versions"].keys() and len(results["videos"]) == 1
    assert results["simulated"] and "Simulated" in capsys.readouterr().out


@pytest.mark.sweep
@pytest.mark.parametrize("workers", [1, 3])
def test_a_seed_gives_the_same_distinct_starts_whatever_the_workers_and_global_generator(reference, workers):
    np.random.seed(workers)
    assert evaluate(*TOY, workers=workers, **SETTINGS)["episodes"] == reference
    assert len({episode["task"] for episode in reference}) == 6


def test_the_callers_generators_are_left_alone():
    random.seed(1), np.random.seed(1)
    evaluate(Forward(), TOY[1], **SETTINGS)
    assert (random.random(), np.random.random()) == (
        random.Random(1).random(),
        np.random.RandomState(1).random(),
    )


@pytest.mark.slow
def test_an_environment_that_the_caller_registered_reaches_the_workers(caplog):
    assert evaluate(TOY[0], "Line-v0", episodes=2, workers=2)["errors"] == 0
    assert "one worker" not in caplog.text
    evaluate(Forward(), "Line-v0", episodes=2, workers=2)
    assert "one worker" in caplog.text


@pytest.mark.slow
def test_ray_gives_the_same_episodes(reference, tmp_path):
    head = start_child("local_ray", str(tmp_path), threads=1)
    try:
        address = head.stdout.readline().decode().strip()
        assert address.startswith("127.0.0.1:")
        settings = [
            "--episodes",
            6,
            "--seed",
            7,
            "--pass-ms",
            150,
            "--env-options",
            '{"global_generator": true}',
        ]
        arguments = flags(tmp_path / "out", *settings, "--workers", 2, "--ray", address)
        assert command(arguments, HOME=str(tmp_path)).returncode == 0  # where the cluster keeps its token
    finally:
        head.stdin.close()
        head.stdout.read()
        await_exit(head)
    assert read(tmp_path / "out")["episodes"] == reference


def test_ray_is_only_ever_joined():
    with pytest.raises(VlachunkError, match="HOST:PORT or auto"):
        evaluate(*TOY, ray="local")


@pytest.mark.parametrize("ending", ["SIGKILL", "SIGINT"])
@pytest.mark.slow
def test_a_killed_run_resumes_and_loses_no_finished_episode(reference, tmp_path, ending):
    options = json.dumps({"global_generator": True, "kills_on": [10]})
    arguments = flags(tmp_path, "--episodes", 6, "--seed", 7, "--pass-ms", 150, "--env-options", options)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a child inherits an ignored one
    try:
        assert (
            command(arguments, TOY_KILLS_PARENT=ending).returncode == {"SIGKILL": -9, "SIGINT": 130}[ending]
        )
    finally:
        signal.signal(signal.SIGINT, previous)
    journal = tmp_path / "episodes.jsonl"
    before = journal.read_bytes()
    assert before.count(b"\n") == 1 + 3
    journal.write_bytes(before + b'{"condition":0,"env":"toy')  # as if killed in the middle of a line
    assert main([*arguments, "--workers", "2"]) == 0
    assert journal.read_bytes().startswith(before) and journal.read_bytes().count(b"\n") == 1 + 6
    assert read(tmp_path)["episodes"] == reference


@pytest.mark.slow
def test_a_worker_that_dies_costs_one_episode_and_the_command_says_so(tmp_path, capsys):
    assert main(flags(tmp_path, "--episodes", 3, "--env-options", '{"dies_on": [1]}')) == 2
    assert [episode["success"] for episode in read(tmp_path)["episodes"]] == [True, None, True]
    assert "1 of the episodes crashed" in (error := capsys.readouterr().err) and "exit code 9" in error


def test_a_resumed_run_tries_its_crashed_episodes_again(tmp_path):
    policy = Forward(action=(np.nan, 0))
    assert evaluate(policy, TOY[1], episodes=2, out=tmp_path, videos=0)["errors"] == 2
    policy.action = (1, 0)
    assert evaluate(policy, TOY[1], episodes=2, out=tmp_path, videos=0)["successes"] == 2


def test_another_runs_folder_is_never_overwritten_unasked(tmp_path):
    def run(**settings):
        return evaluate(Forward(), TOY[1], out=tmp_path, episodes=2, videos=0, **settings)

    def contents():
        return {path: path.read_bytes() for path in tmp_path.iterdir() if path.name != ".lock"}

    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(VlachunkError, match="not empty"):
        run()
    run(overwrite=True)
    before = contents()
    with pytest.raises(VlachunkError, match=r"its seed is 0, not 1.*--overwrite"):
        run(seed=1)
    with pytest.raises(VlachunkError, match="Forward may have changed"):
        run()
    with FileLock(tmp_path / ".lock"), pytest.raises(VlachunkError, match="Another run is writing"):
        run(overwrite=True)
    assert contents() == before
    assert [episode["seed"] for episode in run(seed=1, overwrite=True)["episodes"]] == [1, 2]
    assert (tmp_path / "notes.txt").read_text() == "mine"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def embedded(self, wanted):
        return [
            base64.b64decode(attributes["src"].partition(",")[2])
            for tag, attributes in self.tags
            if tag == wanted
        ]


@pytest.mark.sweep
@pytest.mark.parametrize("latencies", [[0], [0, 100, 400]])
def test_the_report_holds_everything_and_names_in_it_stay_text(tmp_path, latencies):
    task, name = "<script>alert(1)</script> & 立方体", '_"><b>$\\x$'
    options = {"task": task, "raises_on": [2]}
    policies = {name: Forward(), "other": Forward(3)}
    evaluate(policies, TOY[1], episodes=6, pass_ms=latencies, env_options=options, videos=4, out=tmp_path)
    page = Page(tmp_path / "report.html")
    assert task in page.text and name in page.text and "the physics blew up" in page.text
    assert not {"script", "b", "link"} & {tag for tag, _ in page.tags}
    assert all(attributes["src"].startswith("data:") for _, attributes in page.tags if "src" in attributes)
    assert name in ElementTree.fromstring(page.embedded("img")[0]).itertext()
    outcomes, seeds = zip(*re.findall(r"(success|failure)\s+seed (\d+)", page.text), strict=True)
    assert (outcomes[0], "success" in outcomes, seeds[::2]) == ("failure", True, seeds[1::2])
    frames = [
        frame.to_ndarray(format="gray") for frame in av.open(io.BytesIO(page.embedded("video")[0])).decode()
    ]
    assert len(frames) == 31 and frames[0].mean() + 20 < frames[-1].mean()


def test_a_ray_address_where_nobody_listens_is_refused_at_once():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with pytest.raises(VlachunkError, match="No Ray cluster answers"):
        evaluate(*TOY, ray=f"127.0.0.1:{port}")


def test_a_plan_counts_every_episode_and_describes_only_the_callers_own_environments():
    suite = Suite(policy=TOY[0], env=("Line-v0", "vlachunk/ConveyorSort-v0"), pass_ms=(0, 1, 2), episodes=5)
    plan = make_plan(suite, {}, {})
    assert (plan.episodes, [list(description) for description in plan.envs.values()]) == (30, [["spec"], []])


def filmed(count, outcomes, envs="a", latencies=(0, 0, 0)):
    """`outcomes` has a word for each seed, with a digit for each condition."""
    episodes = [
        {"condition": condition, "env": env, "seed": seed, "success": digit == "1", "error": None}
        for env in envs
        for seed, word in enumerate(outcomes.split())
        for condition, digit in enumerate(word)
    ]
    conditions = [{"pass_ms": latency, "chunk_ms": 0} for latency in latencies]
    chosen = _episodes_to_film({"episodes": episodes, "conditions": conditions}, count)
    return " ".join(f"{episode['env']}{episode['seed']}:{episode['condition']}" for episode in chosen)


def test_videos_are_spread_over_the_environments():
    assert (filmed(2, "1 1 1", "ab", [0]), filmed(0, "1 1 1", "ab", [0])) == ("a0:0 b0:0", "")


def test_videos_show_the_compared_modes_on_a_seed_where_they_differ():
    assert filmed(4, "111 110 000") == "a1:0 a1:1 a1:2"
    assert filmed(2, "111 110 000") == "a1:0 a1:2"
    assert filmed(2, "1111 1110", latencies=(0, 9, 0, 9)) == "a1:1 a1:3"


def test_a_charts_axis_holds_every_latency(monkeypatch):
    limits, legend = [], charts._legend
    monkeypatch.setattr(
        charts, "_legend", lambda axes, *rest: limits.append(axes.get_xlim()) or legend(axes, *rest)
    )
    charts.success_chart(evaluate(Forward(), TOY[1], episodes=1, pass_ms=[2, 50]))
    assert limits[0][0] < 2 and limits[0][1] > 50


@pytest.mark.slow
def test_an_evaluation_grows_and_runs_only_what_is_new(tmp_path):
    def run(policies, **settings):
        for policy in policies.values():
            policy.asked_at.clear()
        return evaluate(policies, TOY[1], videos=0, **settings)

    quick, slow = Forward(), Forward(3)
    run({"quick": quick}, episodes=2, pass_ms=100, out=tmp_path)
    both, wider = {"slow": slow, "quick": quick}, {"episodes": 3, "pass_ms": [0, 100]}
    grown = run(both, out=tmp_path, **wider)
    assert len((tmp_path / "episodes.jsonl").read_text().splitlines()) == 1 + 12
    assert grown == run(both, **wider) | {"videos": []}
    run({"slow": slow}, episodes=4, pass_ms=0, out=tmp_path)
    assert len((tmp_path / "episodes.jsonl").read_text().splitlines()) == 1 + 13
    (tmp_path / "report.html").unlink()  # as if it had been killed while it filmed
    assert run(both, out=tmp_path, **wider) == grown and not quick.asked_at + slow.asked_at
    assert (tmp_path / "report.html").exists()
    with pytest.raises(VlachunkError, match="its replan_ticks is 4, not 2"):
        run(both, out=tmp_path, replan_ticks=2, **wider)


def test_growth_refuses_other_weights_and_takes_a_first_tolerance():
    def identity(weights="w", decoding="exact", tolerance=None):
        labelled = {"weights": {"p": weights}, "policy options": {"p": {"tolerance": tolerance}}}
        return labelled | {
            "environments": {},
            "costs": {},
            "tolerance": tolerance,
            "conditions": [{"policy": "p", "decoding": decoding}],
        }

    relaxed = identities.merge_identities(identity(), identity(decoding="relaxed", tolerance=3))
    assert identities.merge_identities(relaxed, identity())["tolerance"] == 3
    for other, cause in ((identity("v"), "weights of p"), (identity("w", "relaxed", 5), "tolerance")):
        with pytest.raises(VlachunkError, match=cause):
            identities.merge_identities(relaxed, other)


def test_tables_and_charts_are_files_too_and_names_in_them_stay_text(tmp_path):
    policies = {"=1+1": Forward(), "still": Forward(action=(0, 0))}
    results = evaluate(policies, TOY[1], episodes=3, pass_ms=400, videos=0, out=tmp_path)
    with (tmp_path / "table_conditions.csv").open(newline="") as file:
        first, second = csv.DictReader(file)
    assert (first["mode"], float(first["success_interval_high"])) == (
        "'=1+1",
        results["conditions"][0]["success_interval"][1],
    )
    assert float(first["roughness_p50"]) > 0 == float(second["roughness_p50"])
    assert len((tmp_path / "table_episodes.csv").read_text().splitlines()) == 1 + 6
    assert "roughness" in ElementTree.parse(tmp_path / "chart_roughness.svg").getroot().itertext()


def test_roughness_is_the_change_in_motion_and_leaves_grippers_out():
    actions = np.float32([[0, 1, 0], [2, 1, 100], [4, 1, 0], [9, 5, 100]])
    joints = ["elbow.pos", "x.vel", "gripper.pos"], [False, True, False]
    assert (roughness(actions[:3], *joints), roughness(actions, *joints)) == (0, 2.5)


def test_overwriting_removes_only_what_an_evaluation_wrote(tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(VlachunkError, match=r"report\.html is not an evaluation's"):
        evaluate(Forward(), TOY[1], episodes=1, out=tmp_path, overwrite=True)
    (tmp_path / "report.html").unlink()
    evaluate(Forward(), TOY[1], episodes=1, out=tmp_path)
    for name in ("take1.webm", "0-mine-0.webm", ".partial-0123abcd-ours.webm", ".partial-mine"):
        (tmp_path / "videos" / name).touch()
    evaluate(Forward(), TOY[1], episodes=1, videos=0, out=tmp_path, overwrite=True)
    assert sorted(path.name for path in tmp_path.glob("videos/*")) == [
        ".partial-mine",
        "0-mine-0.webm",
        "take1.webm",
    ]


@pytest.mark.sweep
@pytest.mark.parametrize("call", ["reset", "step"])
def test_an_environment_that_hangs_is_an_error_and_the_rest_go_on(call):
    class Hanging(Line):
        metadata = Line.metadata | {"timeout_s": 0.5}

        def observe(self):
            if self.episode == 0 and bool(self.actions) == (call == "step"):
                time.sleep(1e6)
            return super().observe()

    errors = [episode["error"] for episode in evaluate(Forward(), Hanging, episodes=3)["episodes"]]
    assert errors[1:] == [None, None] and f"environment's {call} took over 0.5 s" in errors[0]


def test_a_run_resumes_whether_or_not_its_caller_had_imported_lerobot():
    def identity(**options):
        labelled = {"weights": {}, "environments": {}, "costs": {}, "policy options": {"mine": options}}
        return labelled | {"conditions": [{"policy": "mine", "decoding": "exact"}], "tolerance": None}

    stored = identity(dtype=None, plugin="lerobot.policies.smolvla")
    assert merge_identities(stored, identity(dtype=None, plugin=None))["conditions"] == stored["conditions"]
    with pytest.raises(VlachunkError, match="policy options of mine"):
        merge_identities(stored, identity(dtype="float32", plugin=None))
