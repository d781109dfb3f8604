"""Distil a draft for one of LeRobot's token policies, from its answers on a dataset's frames."""

from itertools import islice

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, pad

from vlachunk.errors import InputError
from vlachunk.policies.families import find_family
from vlachunk.policies.lerobot.tokens import LeRobotTokens
from vlachunk.policies.parts import copy_without_draft, target_digest
from vlachunk.policies.session import Options
from vlachunk.policies.tokens.checks import require_exact
from vlachunk.policies.tokens.draft import (
    HORIZON,
    TokenDraft,
    TokenDraftConfig,
    save_token_draft,
)
from vlachunk.policies.tokens.guesses import Guesses
from vlachunk.policies.tokens.policy import TokenPolicy
from vlachunk.policies.tokens.writers import WriterTarget
from vlachunk.speculation.loop import decode
from vlachunk.training import held_out
from vlachunk.training.dataset import Dataset, spans
from vlachunk.training.distill_job import MOST_FRAMES, DistillJob
from vlachunk.training.fitting import fit
from vlachunk.training.store import Rows, Store, build_store
from vlachunk.training.team import Team, teamwork

_PLACES_A_FRAME = 32  # which bounds the disk: 2.6 GB for 20,000 frames with features 2,048 wide
_FRAMES_A_SHARD, _ROWS_AT_ONCE = 64, 2048
_PAST_THE_END = -1
_LATER_STEP_WEIGHT = 0.85  # a guess counts only if those before it were right


def distill_tokens(job: DistillJob) -> None:
    """Write a copy of the folder, with a draft in it, to `out`."""
    if not job.source:
        raise InputError(
            "A draft for one of LeRobot's policies learns on a dataset's frames. Give --dataset."
        )
    folder, out, recipe, most = job.folder, job.out, job.recipe.distill, job.frames or MOST_FRAMES
    job.require_out_elsewhere()
    with teamwork(out, job.device) as team:
        dataset, options = (
            Dataset(job.source),
            Options(device=str(team.device), trust_remote_code=job.trusted),
        )
        model = LeRobotTokens(find_family(folder)[1].load(folder, options))
        first = next(dataset.requests(range(1)))
        require_exact(lambda: WriterTarget(model(*first, None)), drafts=True)
        run_key = f"{target_digest(folder)} {dataset.fingerprint}{f' {most}' if job.frames else ''}"
        answers = _answer_frames(team, model, dataset, most, run_key)
        vocabulary = _tokens_written(answers)
        config = TokenDraftConfig(
            hidden_size=recipe.hidden_size,
            feature_size=answers.take([0])["features"].shape[1],
            tokens=len(vocabulary),
            positions=model(*first, None).budget,
            target_digest=target_digest(folder),
        )
        torch.manual_seed(recipe.seed)
        draft = TokenDraft(config).to(team.device)
        draft.vocabulary.copy_(vocabulary)
        run_key += f" {recipe.seed} {recipe.hidden_size}"
        fit(team, "draft", draft, lambda n: _loss(draft, answers.draw(n)), recipe.draft, recipe.seed, run_key)
        if team.leads:
            policies = {"without_draft": TokenPolicy(model, depth=HORIZON)}
            model.draft = draft.cpu()
            policies["with_draft"] = TokenPolicy(model, depth=HORIZON)
            requests = held_out.dataset_requests(dataset, held_out.held_out_frames(dataset))
            report = held_out.measure_acceptance(policies, requests)
            with copy_without_draft(folder, out) as staging:
                save_token_draft(draft, staging, report)
            print(held_out.describe_acceptance(report), f"Wrote the policy and its draft to {out}", sep="\n")


def _answer_frames(team: Team, model: LeRobotTokens, dataset: Dataset, most: int, run_key: str) -> Store:
    """Rows of `features`, the `position` of the token that they chose, and `tokens` from that one on."""
    count = held_out.first_held_out(dataset)
    stride = -(-count // most)

    def answer(span: range) -> Rows:
        torch.manual_seed(span.start)
        guesses, parts = Guesses(None), []
        for request in islice(dataset.requests(span), 0, None, stride):
            writer, tokens, features = model(*request, None), [], []
            target = WriterTarget(writer)
            for verified in decode(target, [target.request()], guesses, HORIZON):
                tokens += verified.tokens
                features.append(writer.features[: len(verified.tokens)].half().cpu())
            guesses.earlier, places = tokens, torch.randperm(len(tokens))[:_PLACES_A_FRAME]
            ahead = pad(torch.tensor(tokens), (0, HORIZON), value=_PAST_THE_END).unfold(0, 1 + HORIZON, 1)
            parts.append((torch.cat(features)[places].nan_to_num(), places, ahead[places]))
        columns = (torch.cat(each).numpy() for each in zip(*parts, strict=True))
        return dict(zip(("features", "position", "tokens"), columns, strict=True))

    return build_store(team, "answers", run_key, spans(count, _FRAMES_A_SHARD * stride), answer)


def _tokens_written(answers: Store) -> Tensor:
    each = [answers.take(span)["tokens"].unique() for span in spans(len(answers), _ROWS_AT_ONCE)]
    return torch.from_numpy(np.setdiff1d(torch.cat(each).numpy(), [_PAST_THE_END]))


def _loss(draft: TokenDraft, rows: dict[str, Tensor]) -> Tensor:
    device = draft.vocabulary.device
    tokens = rows["tokens"].to(device)
    logits = draft(rows["features"].to(device).float(), tokens[:, :-1], rows["position"].to(device))
    losses = cross_entropy(logits.transpose(1, 2), draft.index(tokens[:, 1:]), reduction="none")
    weights = (tokens[:, 1:] != _PAST_THE_END) * _LATER_STEP_WEIGHT ** torch.arange(HORIZON, device=device)
    return (losses * weights).sum() / weights.sum().clamp(min=1)
