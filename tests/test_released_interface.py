"""Every name, signature and flag of the latest release still works. Additions are free.

`python tests/test_released_interface.py` prints today's interface, to store at a release.
"""

import inspect
import json
import sys
from argparse import ArgumentParser
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name

import pytest
import torch

import vlachunk
from vlachunk.bench import requests as bench_requests
from vlachunk.cli import main

_STORED = Path(__file__).with_name("released_interface.json")
_COMMANDS = "demo rollout robot eval generate bench collect train distill doctor"
_SHOWN = (
    "vlachunk.adapters.conveyor_robot:ConveyorRobot",
    "vlachunk.adapters.conveyor_robot:ConveyorRobotConfig",
)
# None stands for the old default wherever that applied. The last two tests show it.
_WIDENED = {"dtype": "'float32'", "observations": "200"}


def parameters(function):
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def callables():
    found = {}
    for name in (*(f"vlachunk:{name}" for name in vlachunk.__all__), *_SHOWN):
        value = resolve_name(name)
        if not (inspect.isclass(value) and issubclass(value, Exception)):
            found[name] = parameters(value)
        for method, function in vars(value).items() if inspect.isclass(value) else ():
            if inspect.isfunction(function) and not method.startswith("_"):
                found[f"{name}.{method}"] = parameters(function)
    return found


def flags(command):
    import_module(f"vlachunk.cli.{command}").add_arguments(parser := ArgumentParser())
    return {
        flag: [action.nargs, action.required, repr(action.default)]
        for action in parser._actions
        for flag in action.option_strings or [action.dest]
    }


def interface():
    return {
        "names": vlachunk.__all__,
        "callables": callables(),
        "flags": {command: flags(command) for command in _COMMANDS.split()},
        "policy": [name for name in dir(vlachunk.load_policy("conveyor")) if not name.startswith("_")],
    }


@pytest.fixture(scope="module")
def released():
    return json.loads(_STORED.read_text())


def same_default(name, old, new):
    return old == new or (new == "None" and _WIDENED.get(name.lstrip("-")) == old)


def test_every_name_is_still_exported(released, exact):
    assert set(released["names"]) <= set(vlachunk.__all__)
    assert [name for name in released["policy"] if not hasattr(exact, name)] == []


def test_every_call_still_binds_as_it_did(released):
    for name, old in released["callables"].items():
        new = parameters(resolve_name(name))
        by_name = {each[0]: each for each in new}
        for place, (parameter, kind, default) in enumerate(old):
            assert by_name[parameter][1] == kind, (name, parameter)
            assert kind != "POSITIONAL_OR_KEYWORD" or new[place][0] == parameter, (name, parameter)
            assert default is None or same_default(parameter, default, by_name.pop(parameter)[2]), name
        added = by_name.keys() - {each[0] for each in old}
        assert all(by_name[each][2] is not None for each in added), name


@pytest.mark.parametrize("command", _COMMANDS.split())
def test_every_flag_is_still_taken(released, command):
    old, new = released["flags"][command], flags(command)
    for flag, (count, required, default) in old.items():
        assert new[flag][0] == count and new[flag][1] <= required, flag
        assert same_default(flag, default, new[flag][2]), flag
    assert not [flag for flag in new.keys() - old.keys() if new[flag][1]]


def test_the_default_precision_is_still_float32(exact, start):
    named = vlachunk.load_policy("conveyor", device="cpu", dtype="float32")
    assert exact.predict(*start).actions.tobytes() == named.predict(*start).actions.tobytes()
    assert str(exact.resident().model.decoder.embeddings.dtype) == "torch.float32"


def test_bench_still_times_200_observations_by_default(monkeypatch, tmp_path):
    def from_scenes(policy, envs, seed, count):
        sys.exit(f"{count} observations")

    monkeypatch.setattr(bench_requests, "from_scenes", from_scenes)
    with pytest.raises(SystemExit, match=r"^200 observations"):
        main(["bench", f"--out={tmp_path}", f"--threads={torch.get_num_threads()}"])


if __name__ == "__main__":
    print(json.dumps(interface()))
