"""What a flow policy's drafted and checked request costs, and each stage's cost as a profile for `eval`."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vlachunk.bench.stages import Mode, Predict
from vlachunk.bench.timer import median_ms
from vlachunk.models.devices import synchronize
from vlachunk.policies.flow.check import Check
from vlachunk.policies.flow.draft import DraftSize, FlowDraft
from vlachunk.policies.flow.engine import FlowEngine, FlowRequest, Reading
from vlachunk.policies.flow.speculator import Drafter, Speculator
from vlachunk.types import Chunk, Observation, Query

LABEL = "relaxed (lossy), drafted and checked"
_HIDDEN, _LEVELS = 256, (0.3, 0.5)  # the most levels that `distill` chooses
_LEAST_CALLS = 3

type Prepare = Callable[[Observation, str], tuple[FlowRequest, Tensor]]
"""To the engine's request, and the state that a draft reads."""


def untrained_drafter(engine: FlowEngine, cameras: int, rows: int, joints: int) -> Drafter:
    """It costs the most that a trained one can. The state has as many values as there are joints."""
    backbone = engine.network.backbone
    gist = joints + 2 * backbone.heads.keys * backbone.heads.size
    size = DraftSize(cameras, joints, backbone.embeddings.shape[1], gist, rows, joints, _HIDDEN)
    draft = FlowDraft(size).requires_grad_(False).to(engine.device)
    check = Check.at(engine.network, _LEVELS, rows, joints, draft.actions.std)
    return Drafter(engine, draft, check, "state", 1.0, [])


def through_engine(drafter: Drafter, prepare: Prepare) -> Predict:
    """Relaxed decoding that never refreshes."""
    speculator = Speculator(drafter, 1.0, 2**62)

    def predict(observation: Observation, task: str) -> Chunk:
        request, state = prepare(observation, task)
        proposal = speculator.propose(request, state, task)
        actions = proposal.actions if proposal else next(speculator.exact(request, state, 0))[0]
        return Chunk(actions.numpy(), drafted=proposal is not None)

    return predict


def drafted_mode(drafter: Drafter, predict: Predict) -> Mode:
    """Every draft is checked, and then let through, since the verdict does not change the time."""
    drafter.threshold, drafter.grippers = math.inf, []
    checked = drafter.checked  # nor does its place in the plan, whose end would bring an exact chunk
    drafter.checked = lambda *given: checked(*given)._replace(start=0)  # type: ignore[method-assign]
    tasks: list[str] = []

    def drafted(observation: Observation, task: str) -> Chunk:
        if not tasks:  # this warms up, and leaves the context. A new instruction would need another
            tasks.append(task)
            predict(observation, task)
        chunk = predict(observation, tasks[0])
        assert chunk.drafted
        return chunk

    return Mode(LABEL, drafted, {"draft": (drafter, "guess"), "check": (drafter, "judge")}, is_lossy=True)


def measure_profile(name: str, drafter: Drafter, prepare: Prepare, query: Query) -> dict[str, Any]:
    """Median ms, interleaved. Encoding and the prefill are for each camera. The draft starts from frames."""
    engine, (request, _) = drafter.engine, prepare(*query)
    kept: list[Reading] = []
    next(engine.sample(request, keep=kept.append))
    with engine.running():
        images, prompt, rows = engine.inputs(request)
        tokens = engine.encode(images).clone()
    (reading,), (_, count, steps) = kept, rows.pull.shape
    counts = [*(2**power for power in range(count.bit_length()) if 2**power < count), count]
    twice = rows.noise.expand(2, -1, -1), torch.zeros(2, dtype=torch.long, device=engine.device), steps

    def timed(function: Callable[..., object], *arguments: object) -> None:
        with engine.running():
            function(*arguments)
            synchronize(engine.device)

    parts: dict[Any, Callable[[], object]] = {
        "encode_ms": partial(timed, engine.encode, images),
        "prefill_ms": partial(timed, engine.prefill, tokens, prompt),
        "state_ms": partial(timed, engine.stage(engine.network.restated), reading, prompt.state),
        "draft_ms": lambda: drafter.unchecked(*prepare(*query)),
        **{
            each: partial(timed, engine.integrate, reading.context, rows.part(0, each), [], 0)
            for each in counts
        },
        2 * count: partial(timed, engine.stage(engine.network.expert.velocities), reading.context, *twice),
    }
    ms = median_ms(parts, _LEAST_CALLS)
    return {
        "decoder": name,
        "tokens": [*counts, 2 * count],
        "ms": [*(ms[each] / steps for each in counts), ms[2 * count]],
        **{key: ms[key] / len(images) for key in ("encode_ms", "prefill_ms")},
        **{key: ms[key] for key in ("state_ms", "draft_ms")},
    }
