"""Whether a machine's inference can keep a robot supplied with actions."""

import math
from collections.abc import Iterator, Sequence

from vlachunk.control.messages import Delivery, Request
from vlachunk.control.runners import Runner, await_reply
from vlachunk.spec import PolicySpec

_MOST_REQUESTS = 7
_TIMING_S = 2.0


def time_request(runner: Runner, ids: Iterator[int], spec: PolicySpec, task: str) -> list[Delivery]:
    """The deliveries of the median request among a few. It may raise a ChunkError."""
    answers: list[list[Delivery]] = []
    while len(answers) < _MOST_REQUESTS and sum(each[-1].inference_s for each in answers) < _TIMING_S:
        runner.send(request := Request(next(ids), spec.stand_in_observation(), task, None))
        deliveries: list[Delivery] = []
        answers.append(deliveries)
        while not deliveries or not deliveries[-1].chunk.complete:
            if isinstance(reply := await_reply(runner, request.id), Delivery):
                deliveries.append(reply)
    # A robot must also outlast the chunks that are not drafted.
    answers = [each for each in answers if not each[-1].chunk.drafted] or answers
    return sorted(answers, key=lambda each: each[-1].inference_s)[len(answers) // 2]


def describe_keeping_up(deliveries: Sequence[Delivery], fps: float, max_age_s: float) -> str:
    """From one request's deliveries. Rows must cover their own latency, and then the next request's."""
    seconds, steps = deliveries[-1].inference_s, len(deliveries[-1].chunk.actions)
    facts = f"a chunk of {steps} steps takes {1000 * seconds:.0f} ms, and lasts {1000 * steps / fps:.0f} ms"
    if any(
        2 * math.ceil(each.inference_s * fps) <= min(len(each.chunk.actions), max_age_s * fps)
        for each in deliveries
    ):
        return f"This machine keeps up at {fps:g} Hz: {facts}."
    expires = deliveries[0].inference_s >= max_age_s
    result = (
        f"Every action would expire, at {max_age_s:g} s (`robot --max-age-s`)"
        if expires
        else "The robot will hold between chunks"
    )
    return f"This machine cannot keep up at {fps:g} Hz: {facts}. {result}."
