"""The distribution in light/, in an environment of its own."""

import json
import subprocess
import tomllib
from pathlib import Path

import pytest
from environments import LIGHT, make_environment, size_of
from servers import TIMEOUT_S, counting, in_thread

ROOT = Path(__file__).parents[1]
DRIVE = """
import json, sys, time
sys.path.append(sys.argv[2])
import vlachunk
from fakes import UNLIMITED, Arm

arm, ticks = Arm(start=7.0), []
with vlachunk.Executor(vlachunk.load_policy(sys.argv[1]), arm, safety=UNLIMITED, trace="traces") as executor:
    executor.run("Go.", until=lambda: len(arm.sent) >= 3)
with vlachunk.Controller(vlachunk.load_policy(sys.argv[1] + "?jpeg=90"), safety=UNLIMITED) as controller:
    while not (command := controller.step(Arm(start=5.0).get_observation(), "Go.")):
        time.sleep(0.01)
print(json.dumps([arm.path()[0], command]))
"""


def test_it_is_the_same_release_with_some_of_the_same_dependencies():
    whole, light = (
        tomllib.loads((folder / "pyproject.toml").read_text())["project"] for folder in (ROOT, ROOT / "light")
    )
    assert set(light["dependencies"]) < set(whole["dependencies"])
    for key in ("version", "requires-python", "scripts"):
        assert light[key] == whole[key]


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    return make_environment(tmp_path_factory.mktemp("light"), LIGHT)


@pytest.mark.slow
def test_it_is_under_200_mb(programs):
    assert size_of(programs.parent) < 200e6


@pytest.mark.slow
def test_it_drives_a_robot_from_a_served_policy(programs, tmp_path):
    with in_thread(counting()) as server:
        command = [programs / "python", "-I", "-c", DRIVE, server.url, ROOT / "tests" / "support"]
        driven = subprocess.check_output(command, cwd=tmp_path, timeout=TIMEOUT_S)
        report = subprocess.check_output([programs / "vlachunk", "doctor", "--policy", server.url], text=True)
    assert json.loads(driven) == [7.0, {"a.pos": 5.0}]
    assert "vlachunk-light" in report and "keeps up" in report


@pytest.mark.slow
@pytest.mark.parametrize(
    "command", ["demo", "serve", "eval", "bench", "doctor", "generate Go", "collect --out x"]
)
def test_asking_for_more_gets_one_line_that_names_what_to_install(programs, command, tmp_path):
    result = subprocess.run(
        [programs / "vlachunk", *command.split()], cwd=tmp_path, capture_output=True, text=True
    )
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2
    assert "is not installed" in line and "`pip install .`" in line
