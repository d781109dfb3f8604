import gc
import os
import signal
import tempfile
from importlib import import_module

import gymnasium as gym
import pytest
from hypothesis import settings

import vlachunk
from vlachunk.sim.opengl import backend

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_configure(config):
    if "PYTEST_XDIST_WORKER" not in os.environ:  # a run has one cache, which is not the user's
        folder = tempfile.TemporaryDirectory(prefix="vlachunk-cache-")
        os.environ["VLACHUNK_CACHE"] = folder.name
        config.add_cleanup(folder.cleanup)
    else:  # the workers share the cores, as do their children
        os.environ["OMP_NUM_THREADS"] = "1"


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()  # importing LeRobot and transformers would set off many full collections
    try:
        return (yield)
    finally:
        gc.enable()


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    """Leave the first case of each sweep among the quick tests, and mark the others slow."""
    begun = set()
    for item in items:
        if item.get_closest_marker("sweep") and not item.get_closest_marker("cuda"):
            if item.function in begun:
                item.add_marker("slow")
            begun.add(item.function)


def pytest_unconfigure():
    gc.unfreeze()  # or Triton reports its frozen objects as leaks


def pytest_runtest_setup(item):
    if len(gc.get_objects()) > 200_000:  # which is far quicker than counting the frozen ones
        gc.freeze()  # with torch and LeRobot imported, each full collection would take most of a second
    if item.get_closest_marker("cuda") and not import_module("torch").cuda.is_available():
        pytest.skip("needs CUDA")


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VLACHUNK_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def env():
    return gym.make("vlachunk/ConveyorSort-v0")


@pytest.fixture
def start(env):
    """An episode's first observation, and its instruction."""
    observation, info = env.reset(seed=0)
    return observation, info["task"]


@pytest.fixture(scope="session")
def exact():
    return vlachunk.load_policy("conveyor", device="cpu")


@pytest.fixture(scope="session")
def opengl():
    """The backend's name. `.ci/run` makes sure that there is one."""
    try:
        return backend()
    except vlachunk.VlachunkError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def flows(tmp_path_factory):
    """A tiny checkpoint of each flow policy, by its type."""
    from tiny_flow import KINDS, save_flow, tiny_pi

    work = tmp_path_factory.mktemp("flows")
    with tiny_pi():
        yield {kind: save_flow(work / kind, kind) for kind in KINDS}


@pytest.fixture(scope="session")
def drafted_flows(flows, tmp_path_factory):
    """Copies of those, each with an untrained draft whose every row passes."""
    from tiny_flow import add_draft

    work = tmp_path_factory.mktemp("drafted")
    return {kind: add_draft(folder, work / kind) for kind, folder in flows.items()}


@pytest.fixture
def ctrl_c():
    """Presses it. A job in the background would ignore it."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.raise_signal(signal.SIGINT)
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def captures(monkeypatch):
    """Graphs as CUDA has them: Python runs once, and each replay writes its result in the same place."""
    import torch
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.utils._pytree import tree_leaves

    from vlachunk.models import devices as graphs

    made = []

    def capture(work, device, pool):
        result, traced = work(), make_fx(work)()

        def replay():
            torch._foreach_copy_(tree_leaves(result), tree_leaves(traced()))
            return result

        made.append(traced)
        return replay

    monkeypatch.setattr(graphs, "capture", capture)
    monkeypatch.setattr(graphs, "Pool", lambda device: object())
    return made
