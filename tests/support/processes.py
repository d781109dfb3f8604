"""Commands in processes of their own."""

import multiprocessing
import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from importlib import metadata

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

_LONGEST_S = 300

# One process imports these, and each of LeRobot's commands is a fork of it. It never imports vlachunk.
_WARM = multiprocessing.get_context("forkserver")
_WARM.set_forkserver_preload(
    [
        *(f"lerobot.scripts.lerobot_{name}" for name in ("eval", "rollout", "policy_server")),
        *(f"lerobot.policies.{name}.modeling_{name}" for name in ("smolvla", "pi0", "pi05")),
    ]
)


def modules_outside(*packages):
    """The installed modules that neither these packages nor their requirements provide."""
    present, waiting = {"vlachunk"}, list(packages)
    while waiting:
        if (name := canonicalize_name(waiting.pop())) not in present:
            present.add(name)
            needs = map(Requirement, metadata.requires(name) or ())
            waiting += [need.name for need in needs if not need.marker or need.marker.evaluate({"extra": ""})]
    owners = metadata.packages_distributions()
    is_gpus = ("nvidia", "cuda")  # which torch asks for through extras
    return [
        module
        for module, names in owners.items()
        if not any(canonicalize_name(name) in present or name.startswith(is_gpus) for name in names)
    ]


def run_without(modules, *arguments):
    """Run the command in a Python where these modules cannot be imported."""
    code = f"import sys; sys.modules.update(dict.fromkeys({modules}))"
    code += "; from vlachunk.cli import main; sys.exit(main())"
    done = subprocess.run([sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@contextmanager
def running(program, *arguments):
    """Yield a process that runs this Python text, and its lines of stdout and stderr as they come."""
    reader, writer = _WARM.Pipe(duplex=False)
    process = _WARM.Process(target=_run, args=(program, arguments, writer))
    process.start()
    writer.close()
    with reader, os.fdopen(reader.fileno(), closefd=False) as lines:
        try:
            yield process, lines
        finally:
            process.kill()
            process.join()


def output_of(program, *arguments):
    with running(program, *arguments) as (process, lines):
        output = lines.read()
        process.join()
        assert process.exitcode == 0, output[-3000:]
    return output


def _run(program, arguments, writer):
    for descriptor in (1, 2):
        os.dup2(writer.fileno(), descriptor)
    signal.alarm(_LONGEST_S)
    sys.argv = ["program", *arguments]
    exec(program, {})


def die(*_):
    os._exit(9)
