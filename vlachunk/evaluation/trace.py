"""The per-tick trace, as JSON lines. docs/formats.md describes it."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any

from vlachunk.evaluation.rollouts import Recording

FORMAT_VERSION = 1


def trace_header(action_keys: Iterable[str], settings: dict[str, Any]) -> str:
    header = {
        "format": "vlachunk.trace",
        "format_version": FORMAT_VERSION,
        "joints": [key.removesuffix(".pos") for key in action_keys],
        "settings": settings,
    }
    return json.dumps(header) + "\n"


def trace_lines(recording: Recording) -> Iterator[str]:
    for tick, joints in zip(recording.ticks, recording.joints, strict=True):
        line = {
            "seed": recording.result.seed,
            "tick": tick.index,
            "time_s": tick.time_s,
            "lateness_s": tick.lateness_s,
            "overrun": tick.overrun,
            "starved": tick.starved,
            "state": joints.tolist(),
            "action": None if tick.action is None else tick.action.tolist(),
            "request": tick.request_id,
            "row": tick.row,
            "observation_age_s": tick.observation_age_s,
            "lead": tick.lead,
            "chunks": [
                {
                    "request": each.id,
                    "inference_s": each.inference_s,
                    "rounds": list(map(asdict, each.chunk.rounds)),
                }
                for each in tick.deliveries
                if each.chunk.complete
            ],
        }
        yield json.dumps(line) + "\n"
