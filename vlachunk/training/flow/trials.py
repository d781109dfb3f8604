"""The check, tried on held-out frames: on the policy's own chunks, on drafts, and on spoiled chunks."""

from collections import deque
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from vlachunk.errors import InputError
from vlachunk.policies.flow.check import Check
from vlachunk.policies.flow.draft import FlowDraft
from vlachunk.policies.lerobot.flow import ExactFlow
from vlachunk.training.flow.answers import Answer
from vlachunk.training.flow.stretches import Stretch, shards_of
from vlachunk.training.store import Rows, build_store
from vlachunk.training.team import Team

LEVELS = (0.1, 0.2, 0.3, 0.5, 0.7)  # of noise, from which calibration chooses
KINDS = ("own", "draft", "other_scene", "flipped")


def try_check(
    team: Team, model: ExactFlow, draft: FlowDraft, stretches: Sequence[Stretch], others: Tensor, run_key: str
) -> dict[str, Tensor]:
    """For each frame, under the context of an earlier one. `others` are chunks from other episodes.

    `chunks` is [n, kinds, rows, joints] and `moves` [n, kinds, levels, rows, joints]. `first_action`
    [n, joints] is that of the earlier frame's chunk, and `stretch` [n] says where the frame lies.
    """
    size = draft.size
    check = Check.at(model.engine.network, LEVELS, size.rows, model.config.max_action_dim, draft.actions.std)

    def trial(old: Answer, new: Answer) -> dict[str, Tensor]:
        (own,), signs = new.chunk, torch.ones(size.joints, device=team.device)
        signs[torch.randint(size.joints, ())] = -1
        (drafted,) = draft(new.glimpse, old.gist, torch.ones(1, 1, device=team.device))
        chunks = own, drafted, others[torch.randint(len(others), ())].to(team.device), own * signs
        state = model.engine.upload(new.request.state.float())
        moves = torch.stack([check(old.reading, state, each) for each in chunks])
        return {"chunks": torch.stack(chunks), "moves": moves, "first_action": old.chunk[0, 0]}

    @torch.inference_mode()
    def try_stretches(span: range) -> Rows:
        torch.manual_seed(span.start)
        trials = []
        for index in span:
            recent: deque[Answer] = deque(maxlen=stretches[index].reach)
            for new in stretches[index].answers(1):
                old = recent[int(torch.randint(len(recent), ()))] if recent else new
                trials.append(trial(old, new) | {"stretch": torch.tensor(index if recent else -1)})
                recent.append(new)
        return {name: np.stack([each[name].cpu().numpy() for each in trials]) for name in trials[0]}

    store = build_store(team, "checks", run_key, shards_of(stretches), try_stretches, "stretch")
    rows = store.take(range(len(store)))
    if not (is_later := rows["stretch"] >= 0).any():
        raise InputError(
            "The held-out episodes are too short to calibrate on: each needs five ticks or more."
        )
    return {name: each[is_later] for name, each in rows.items()}
