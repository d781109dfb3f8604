"""Distil a draft for a policy that writes tokens, and try it on episodes that it did not learn from."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from copy import deepcopy
from dataclasses import replace
from itertools import batched, groupby, islice

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, pad, smooth_l1_loss

from vlachunk.errors import ChunkError, InputError
from vlachunk.files import Fields, Json
from vlachunk.policies.lerobot.tokens import LeRobotTokens, TokenModel
from vlachunk.policies.native.checkpoint import load_checkpoint, save_checkpoint
from vlachunk.policies.native.config import DraftConfig
from vlachunk.policies.native.model import CheckpointDraft, Encoded, VlaModel, read_observation
from vlachunk.policies.native.network import NativeDraftNetwork
from vlachunk.policies.native.policy import VlaPolicy
from vlachunk.policies.tokens.drafts import (
    HORIZON,
    ChunkDrafter,
    TokenDraft,
    TokenDraftConfig,
    save_token_draft,
)
from vlachunk.policies.tokens.writers import TokenPolicy, WriterTarget, require_exact
from vlachunk.policies.weights import build_unfilled, copy_without_draft, shapes_of, target_digest
from vlachunk.sim.env import Simulation, training_rng
from vlachunk.sim.scenes import find_scene
from vlachunk.speculation.loop import decode
from vlachunk.speculation.types import DecodeRequest
from vlachunk.training.dataset import Dataset, spans
from vlachunk.training.distill_job import MAX_FRAMES, DistillJob
from vlachunk.training.fit import fit, require_room
from vlachunk.training.store import Columns, ProcessGroup, Store, build_store, process_group
from vlachunk.types import Chunk, Policy, Query

_EPISODES_A_SHARD = 100
_FRAMES_A_SHARD = 512
_BATCH = 128
_BACKBONE_BATCH = 32
_PLAYED_TICKS = (1, 2, 3)  # shorter than the executor's, for more answers from each episode
_PLACES_A_FRAME = 32  # which bounds the disk: 2.6 GB for 20,000 frames with features 2,048 wide
_WRITTEN_FRAMES_A_SHARD = 64
_ROWS_AT_ONCE = 2048
_PAST_THE_END = -1
_LATER_STEP_WEIGHT = 0.85  # a guess counts only if those before it were right
_HELD_OUT_FRAMES = 100
_HELD_OUT_SHARE = 0.1
_MAX_EPISODES = 50
_TICKS_A_CHUNK = 4


def distill_native(job: DistillJob) -> None:
    """Write the checkpoint, with a new draft, to `out`. Without a dataset, the target's rollouts serve."""
    if job.frames:
        raise InputError("--frames is for LeRobot's policies. For this one, choose frames with --episodes.")
    checkpoint = load_checkpoint(job.folder)
    recipe = job.recipe.distill
    target_sha256 = checkpoint.sha256()
    require_room(shapes_of(build_unfilled(NativeDraftNetwork, checkpoint.config, recipe.hidden_size)))
    with process_group(job.out, job.device) as group:
        model = VlaModel(checkpoint, group.device, torch.float32, fixed_shapes=False)
        if job.source:
            dataset = Dataset(job.source)
            run_key = f"{target_sha256} {dataset.fingerprint}"
            answers = answer_frames(group, model, dataset, first_held_out(dataset), run_key)
            requests = dataset_requests(dataset, held_out_frames(dataset))
        else:
            scenes = job.recipe.collect.scenes(recipe.episodes)
            run_key = f"{target_sha256} {recipe.seed} {recipe.episodes} {job.recipe.collect.env}"
            answers = answer_rollouts(group, model, scenes, recipe.seed, run_key)
            requests = scene_requests(VlaPolicy(model), scenes, 0, _HELD_OUT_FRAMES)
        torch.manual_seed(recipe.seed)
        network = NativeDraftNetwork(checkpoint.config, recipe.hidden_size).to(group.device)

        def loss(batch_size: int) -> Tensor:
            rows = answers.draw(batch_size)
            features = rows["features"].to(group.device)
            return _native_draft_loss(network, features, rows["tokens"].long().to(group.device))

        run_key += f" {recipe.seed} {recipe.hidden_size}"
        fit(group, "draft", network, loss, recipe.draft, recipe.seed, run_key)
        if group.is_main_process:
            model.draft = network
            depth = checkpoint.config.chunk_tokens
            drafted = VlaPolicy(model, depth=depth)
            undrafted = VlaPolicy(model, first_guess=drafted.stand_still, depth=depth)
            report = measure_acceptance({"with_draft": drafted, "without_draft": undrafted}, requests)
            width = recipe.hidden_size
            config = DraftConfig(hidden_size=width, bins=network.bins, target_sha256=target_sha256)
            draft = CheckpointDraft(config, network.state_dict(), report)
            save_checkpoint(replace(checkpoint, draft=draft), job.out)
            print(describe_acceptance(report), f"Wrote the policy and its draft to {job.out}", sep="\n")


def _native_draft_loss(network: NativeDraftNetwork, features: Tensor, tokens: Tensor) -> Tensor:
    places, logits = network(features)
    absolute = network.is_absolute
    offsets = smooth_l1_loss(places[:, ~absolute], tokens[:, ~absolute].float(), reduction="sum")
    positions = cross_entropy(logits.flatten(0, 1), tokens[:, absolute].flatten(), reduction="sum")
    return (offsets + positions) / tokens.numel()


def answer_rollouts(
    group: ProcessGroup, model: VlaModel, scenes: list[str], seed: int, run_key: str
) -> Store:
    """Store the target's answers along its own episodes, one in each of `scenes`."""

    def answer(span: range) -> Columns:
        runs = groupby(span, scenes.__getitem__)
        played = (_roll_out(model, scene, list(episodes), seed) for scene, episodes in runs)
        return _rows(itertools.chain.from_iterable(played))

    return build_store(group, "answers", run_key, spans(len(scenes), _EPISODES_A_SHARD), answer, "episode")


def answer_frames(group: ProcessGroup, model: VlaModel, dataset: Dataset, count: int, run_key: str) -> Store:
    """Store the target's answers for the dataset's first `count` frames."""
    config = model.config
    dataset.require_layout(config)

    def answer(span: range) -> Columns:
        requests = dataset.requests(span)
        encoded = (model.encode(*read_observation(seen, config), task) for seen, task in requests)
        batches = batched(encoded, _BACKBONE_BATCH if config.backbone else _BATCH)
        return _rows(_answer(model, some) for some in batches)

    return build_store(group, "answers", run_key, spans(count, _FRAMES_A_SHARD), answer)


def _rows(batches: Iterable[tuple[Tensor, Tensor]]) -> Columns:
    features, tokens = map(torch.cat, zip(*batches, strict=True))
    return {"features": features.numpy(), "tokens": tokens.short().numpy()}


def _answer(model: VlaModel, encoded: Sequence[Encoded]) -> tuple[Tensor, Tensor]:
    tokens: list[list[int]] = [[] for _ in encoded]
    requests = [DecodeRequest(inputs.prompt, model.config.chunk_tokens) for inputs in encoded]
    for verified in decode(model.target(*encoded), requests):
        tokens[verified.row] += verified.tokens
    return torch.cat([inputs.features for inputs in encoded]).cpu(), torch.tensor(tokens)


def _roll_out(model: VlaModel, name: str, waiting: list[int], seed: int) -> list[tuple[Tensor, Tensor]]:
    """Run episodes side by side, so that the target answers them in batches."""
    scene = find_scene(name)
    cameras = list(model.config.cameras)
    answers: list[tuple[Tensor, Tensor]] = []
    with ExitStack() as stack:
        envs = [stack.enter_context(scene.make()) for _ in waiting[: scene.parallel_episodes]]
        idle = [Simulation(env, cameras) for env in envs]
        running: list[Simulation] = []
        while waiting or running:
            while waiting and idle:
                running.append(idle.pop())
                running[-1].reset(training_rng("distill", seed, waiting.pop()))
            views = [read_observation(simulation.observe(), model.config) for simulation in running]
            ticks = _PLAYED_TICKS[len(answers) % len(_PLAYED_TICKS)]
            tasks = [simulation.require_instruction() for simulation in running]
            encoded = [model.encode(*view, task) for view, task in zip(views, tasks, strict=True)]
            answers.append(_answer(model, encoded))
            for simulation, (_, state), tokens in zip(running, views, answers[-1][1].tolist(), strict=True):
                if any(map(simulation.step, model.tokenizer.decode(tokens, state)[:ticks])):
                    idle.append(simulation)
            running = [simulation for simulation in running if simulation not in idle]
    return answers


def distill_lerobot_tokens(job: DistillJob) -> None:
    """Write a copy of the folder, with a draft in it, to `out`."""
    if not job.source:
        raise InputError(
            "A draft for one of LeRobot's policies learns on a dataset's frames. Give --dataset."
        )
    recipe = job.recipe.distill
    limit = job.frames or MAX_FRAMES
    job.require_out_elsewhere()
    with process_group(job.out, job.device) as group:
        dataset = Dataset(job.source)
        loaded = job.load_target(group.device)
        assert isinstance(loaded, TokenModel)
        model = LeRobotTokens(loaded)
        first = next(dataset.requests(range(1)))
        require_exact(lambda: WriterTarget(model(*first, None)), drafts=True)
        run_key = f"{target_digest(job.folder)} {dataset.fingerprint}{f' {limit}' if job.frames else ''}"
        answers = _write_frames(group, model, dataset, limit, run_key)
        vocabulary = _tokens_written(answers)
        config = TokenDraftConfig(
            hidden_size=recipe.hidden_size,
            feature_size=answers.take([0])["features"].shape[1],
            tokens=len(vocabulary),
            positions=model(*first, None).budget,
            target_digest=target_digest(job.folder),
        )
        torch.manual_seed(recipe.seed)
        draft = TokenDraft(config).to(group.device)
        draft.vocabulary.copy_(vocabulary)
        run_key += f" {recipe.seed} {recipe.hidden_size}"

        def loss(batch_size: int) -> Tensor:
            return _token_draft_loss(draft, answers.draw(batch_size))

        fit(group, "draft", draft, loss, recipe.draft, recipe.seed, run_key)
        if group.is_main_process:
            policies = {"without_draft": TokenPolicy(model, depth=HORIZON)}
            model.draft = draft.cpu()
            policies["with_draft"] = TokenPolicy(model, depth=HORIZON)
            requests = dataset_requests(dataset, held_out_frames(dataset))
            report = measure_acceptance(policies, requests)
            with copy_without_draft(job.folder, job.out) as staging:
                save_token_draft(draft, staging, report)
            print(describe_acceptance(report), f"Wrote the policy and its draft to {job.out}", sep="\n")


def _write_frames(
    group: ProcessGroup, model: LeRobotTokens, dataset: Dataset, limit: int, run_key: str
) -> Store:
    """Store the `features`, the `position` of the token that they chose, and the `tokens` from there on."""
    count = first_held_out(dataset)
    stride = -(-count // limit)

    def answer(span: range) -> Columns:
        torch.manual_seed(span.start)
        guesses = ChunkDrafter(None)
        parts = []
        for request in islice(dataset.requests(span), 0, None, stride):
            writer = model(*request, None)
            tokens = []
            features = []
            target = WriterTarget(writer)
            for verified in decode(target, [target.request()], guesses, HORIZON):
                tokens += verified.tokens
                features.append(writer.features[: len(verified.tokens)].half().cpu())
            guesses.earlier = tokens
            places = torch.randperm(len(tokens))[:_PLACES_A_FRAME]
            ahead = pad(torch.tensor(tokens), (0, HORIZON), value=_PAST_THE_END).unfold(0, 1 + HORIZON, 1)
            parts.append((torch.cat(features)[places].nan_to_num(), places, ahead[places]))
        columns = (torch.cat(column).numpy() for column in zip(*parts, strict=True))
        return dict(zip(("features", "position", "tokens"), columns, strict=True))

    return build_store(group, "answers", run_key, spans(count, _WRITTEN_FRAMES_A_SHARD * stride), answer)


def _tokens_written(answers: Store) -> Tensor:
    blocks = [answers.take(span)["tokens"].unique() for span in spans(len(answers), _ROWS_AT_ONCE)]
    return torch.from_numpy(np.setdiff1d(torch.cat(blocks).numpy(), [_PAST_THE_END]))


def _token_draft_loss(draft: TokenDraft, rows: dict[str, Tensor]) -> Tensor:
    device = draft.vocabulary.device
    tokens = rows["tokens"].to(device)
    logits = draft(rows["features"].to(device).float(), tokens[:, :-1], rows["position"].to(device))
    losses = cross_entropy(logits.transpose(1, 2), draft.index(tokens[:, 1:]), reduction="none")
    weights = (tokens[:, 1:] != _PAST_THE_END) * _LATER_STEP_WEIGHT ** torch.arange(HORIZON, device=device)
    return (losses * weights).sum() / weights.sum().clamp(min=1)


def first_held_out(dataset: Dataset) -> int:
    """Return the first frame of the held-out episodes. A dataset with one episode has none."""
    starts = dataset.episode_starts
    episodes = min(_MAX_EPISODES, max(1, round(_HELD_OUT_SHARE * len(starts))))
    return starts[-episodes] if len(starts) > 1 else dataset.count


def dataset_requests(dataset: Dataset, frames: Iterable[int]) -> Iterator[Query]:
    return (request for frame in frames for request in dataset.requests(range(frame, frame + 1)))


def held_out_frames(dataset: Dataset) -> list[int]:
    """Return frames that are as far apart as the executor's requests, since a chunk drafts the next."""
    return list(range(first_held_out(dataset), dataset.count, _TICKS_A_CHUNK)[:_HELD_OUT_FRAMES])


def scene_requests(policy: VlaPolicy, scenes: list[str], seed: int, count: int) -> Iterator[Query]:
    """Yield `count` requests from the policy's own episodes, on seeds that training never uses."""
    cameras = list(policy.model.config.cameras)
    for scene, places in itertools.groupby(scenes[at * len(scenes) // count] for at in range(count)):
        with find_scene(scene).make() as env:
            simulation = Simulation(env, cameras)
            seeds = itertools.count(seed)
            is_over = True
            for _ in places:
                if is_over:
                    simulation.reset(next(seeds))
                request = deepcopy(simulation.observe()), simulation.require_instruction()
                yield request
                is_over = any(map(simulation.step, policy.predict(*request).actions[:_TICKS_A_CHUNK]))


def measure_acceptance(policies: Mapping[str, Policy], requests: Iterable[Query]) -> Fields:
    """Measure the policies "with_draft" and "without_draft", which must draft at a fixed depth."""
    chunks: dict[str, list[Chunk]] = {name: [] for name in policies}
    frames = 0
    for request in requests:
        frames += 1
        for name, policy in policies.items():
            with suppress(ChunkError):
                chunks[name].append(policy.predict(*request))
    report: Fields = {"frames": frames, "decoded": len(chunks["with_draft"])}
    return report | {name: _summary(made) for name, made in chunks.items() if made}


def describe_acceptance(report: Json) -> str:
    if not report["frames"]:
        return "The dataset has one episode, so none was held out to measure acceptance."
    if not {"with_draft", "without_draft"} <= report.keys():
        return f"On {report['frames']} held-out frames, the policy's tokens never decoded to actions."
    new = report["with_draft"]
    old = report["without_draft"]
    worth = (
        "It saves passes, so it is worth using, and"
        if new["passes"] < old["passes"]
        else "It saves no pass, but"
    )
    return (
        f"On {report['decoded']} held-out frames, acceptance is {new['acceptance']:.0%} and a chunk takes "
        f"{new['passes']:.2f} passes. Without the draft, that is {old['acceptance']:.0%} and "
        f"{old['passes']:.2f}; plain decoding takes {new['tokens']:.4g}.\n"
        f"{worth} it adds no error: the policy checks every token before the robot gets it."
    )


def _summary(chunks: list[Chunk]) -> dict[str, float]:
    rounds = [verified for chunk in chunks for verified in chunk.rounds]
    return {
        "acceptance": sum(verified.accepted for verified in rounds)
        / max(1, sum(verified.drafted for verified in rounds)),
        "passes": len(rounds) / len(chunks),
        "tokens": sum(len(chunk.tokens) for chunk in chunks) / len(chunks),
    }
