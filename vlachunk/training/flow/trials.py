"""The check, tried on held-out frames: on the policy's own chunks, on drafts, and on spoiled chunks."""

from collections import deque
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from vlachunk.errors import InputError
from vlachunk.policies.flow.check import LEAST_ROWS, Anchor, Check, anchored_moves
from vlachunk.policies.flow.draft import FlowDraft
from vlachunk.policies.lerobot.flow import ExactFlow
from vlachunk.training.flow.answers import Answer
from vlachunk.training.flow.stretches import Stretch, shards_of
from vlachunk.training.store import Rows, build_store
from vlachunk.training.team import Team

LEVELS = (0.1, 0.3, 0.5)  # of noise, from which calibration chooses
ANCHORS: tuple[Anchor, ...] = ("state", "plan")
KINDS = ("own", "draft", "other_scene", "flipped")
_DRIFT_ROWS = 2  # by which a session may misjudge where in the old chunk it is


def try_check(
    team: Team, model: ExactFlow, draft: FlowDraft, stretches: Sequence[Stretch], others: Tensor, run_key: str
) -> dict[str, Tensor]:
    """For each frame, under the context of an earlier one. `others` are chunks from other episodes.

    `chunks` is [n, kinds, rows, joints] and `moves` [n, anchors, kinds, levels, rows, joints].
    `first_action` [n, joints] is that of the earlier frame's chunk, and `stretch` [n] is the frame's own.
    """
    size = draft.size
    check = Check.at(model.engine.network, LEVELS, size.rows, model.config.max_action_dim, draft.actions.std)

    scale = draft.actions.std.cpu()

    def trial(old: Answer, new: Answer, ticks_between: float) -> dict[str, Tensor]:
        expected = round(ticks_between) + int(torch.randint(-_DRIFT_ROWS, _DRIFT_ROWS + 1, ()))
        memory, (own,) = old.memory._replace(expected_row=expected), new.chunk.cpu()
        signs = torch.ones(size.joints)
        signs[torch.randint(size.joints, ())] = -1
        (drafted,) = draft(new.glimpse, old.gist, torch.ones(1, 1, device=team.device)).cpu()
        chunks = torch.stack([own, drafted, others[torch.randint(len(others), ())], own * signs])
        moves = [
            torch.stack(
                [anchored_moves(check, anchor, memory, new.request.state, each, scale)[0] for each in chunks]
            )
            for anchor in ANCHORS
        ]
        return {"chunks": chunks, "moves": torch.stack(moves), "first_action": memory.chunk[0]}

    @torch.inference_mode()
    def try_stretches(span: range) -> Rows:
        torch.manual_seed(span.start)
        trials = []
        for index in span:
            within_the_chunk = int((size.rows - LEAST_ROWS) / stretches[index].ticks_apart)
            recent: deque[Answer] = deque(maxlen=max(1, min(stretches[index].reach, within_the_chunk)))
            for new in stretches[index].answers(1):
                back = int(torch.randint(len(recent), ())) + 1 if recent else 0
                found = trial(recent[-back] if recent else new, new, back * stretches[index].ticks_apart)
                trials.append(found | {"stretch": torch.tensor(index if recent else -1)})
                recent.append(new)
        return {name: np.stack([each[name].cpu().numpy() for each in trials]) for name in trials[0]}

    store = build_store(team, "checks", run_key, shards_of(stretches), try_stretches, "stretch")
    rows = store.take(range(len(store)))
    if not (is_later := rows["stretch"] >= 0).any():
        raise InputError(
            "The held-out episodes are too short to calibrate on: each needs five ticks or more."
        )
    return {name: each[is_later] for name, each in rows.items()}
