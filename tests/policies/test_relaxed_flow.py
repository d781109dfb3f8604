"""Audited drafts of flow policies: the audit against LeRobot's own network, and the callers around it."""

import json
import shutil
from copy import deepcopy
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from fakes import TICK_S, UNLIMITED, latencies
from lerobot.configs import NormalizationMode
from lerobot.policies import get_policy_class
from safetensors.torch import load_file
from tiny_flow import KINDS, ROWS, TASK, add_draft, apart, observe, randomise, save_flow, seeded
from tiny_lerobot import edit_json

from vlachunk import Controller, VlachunkError, accelerate, load_policy
from vlachunk.control.clocks import work_of
from vlachunk.control.draft import run_draft
from vlachunk.control.messages import Proposal, Request, Reset
from vlachunk.policies import relaxed as auditing
from vlachunk.policies.audit import distances
from vlachunk.policies.flow.draft import DraftSize, FlowDraftNetwork
from vlachunk.policies.lerobot.stored_draft import load_flow_draft
from vlachunk.policies.weights import write_part
from vlachunk.types import STATE

CPU = {"device": "cpu", "dtype": "float32"}
JOINTS = [f"joint_{index}.pos" for index in range(6)]


@pytest.fixture(scope="module")
def models(drafted_flows):
    return {
        kind: load_policy(drafted, "relaxed", **CPU).load_model() for kind, drafted in drafted_flows.items()
    }


@pytest.fixture
def session(models, monkeypatch):
    """SmolVLA's. Its audit finds each row near, up to `near_rows`."""
    model = models["smolvla"]
    monkeypatch.setattr(model.drafted, "threshold", 1.0)
    monkeypatch.setattr(auditing.AuditedDraft, "audit_cost", 0.0)  # with its 3 steps, few would pay

    def start(near_rows=ROWS, refresh=8):
        monkeypatch.setattr(model.drafted, "refresh", refresh)
        made = model.session()
        made.near_rows = near_rows
        monkeypatch.setattr(auditing, "distances", lambda *_: 1.5 * (torch.arange(ROWS) >= made.near_rows))
        return made

    return start


def kind_of(chunk):
    """d is drafted and D audited too. e is exact, E after a pass, and x after a refusal."""
    return {None: "ed", "passed": "ED", "refused": "xx"}[chunk.verdict][chunk.drafted]


def kinds_of(session, count, task=TASK):
    chunks = [session.predict(observe(), task) for _ in range(count)]
    assert all(chunk.lossy and chunk.complete and len(chunk.actions) == ROWS for chunk in chunks)
    return "".join(map(kind_of, chunks))


@pytest.mark.sweep
@pytest.mark.parametrize("kind", KINDS)
def test_the_audit_is_lerobots_expert_on_the_same_frame(kind, models, flows):
    model, actions, found = models[kind].exact, torch.randn(ROWS, 6), []
    auditor = models[kind].drafted.auditor
    request = model.adapter.request(model.batch(observe(), TASK))
    list(
        model.engine.sample(
            request,
            needs_steps=lambda context: found.append(
                torch.tensor(auditor.residuals(context, actions.numpy()))
            ),
        )
    )

    plain, velocities = load_policy(flows[kind], "plain", **CPU).session.model, []
    flow = plain.policy.model
    flow.action_out_proj.register_forward_hook(lambda *call: velocities.append(call[2][0, :, :6]))
    noise = torch.tensor(auditor.noise)
    for level, move in zip((0.3, 0.5), *found, strict=True):
        fixed = {
            "sample_noise": lambda *_, n=noise: n[None],
            "sample_time": lambda *_, t=level: torch.tensor([t]),
        }
        with patch.multiple(flow, **fixed), torch.no_grad():
            plain.policy.forward(plain.batch(observe(), TASK) | {"action": actions[None]})
        assert apart(move, level * (noise[:, :6] - actions - velocities[-1])) < 1e-4


@pytest.mark.parametrize("cameras", [0, 2])
def test_the_draft_that_runs_is_the_one_that_was_trained(cameras):
    torch.manual_seed(0)
    network = FlowDraftNetwork(DraftSize(cameras, 3, 5, 7, 4, 16)).requires_grad_(False)
    randomise([*network.parameters(), network.skip, network.mean_views.view(-1), network.actions.mean])
    given = torch.randint(256, (cameras, 96, 96, 3), dtype=torch.uint8), 9 * torch.randn(3), torch.randn(5)
    expected = network(*(tensor[None] for tensor in given))[0]
    assert apart(run_draft(network.arrays(), *(tensor.numpy() for tensor in given)), expected) < 1e-5


def test_a_draft_of_version_3_runs_as_it_did_with_no_older_frame(drafted_flows, tmp_path):
    folder = shutil.copytree(drafted_flows["smolvla"], tmp_path / "released")
    settings = json.loads((folder / "draft/config.json").read_text())["settings"]
    weights = load_file(folder / "draft/model.safetensors")
    del weights["skip"]
    weights |= {"gist.mean": torch.ones(9), "gist.std": torch.ones(9)}
    weights |= {"read_gist.weight": torch.ones(16, 9), "read_gist.bias": torch.ones(16)}
    released = SimpleNamespace(model_dump=lambda: settings | {"gist": 9, "anchor": "plan", "grippers": [5]})
    write_part(folder / "draft", "vlachunk_flow_draft", released, weights, {"held_out": {}})
    assert json.loads((folder / "draft/config.json").read_text())["format_version"] == 3

    chunks = [
        load_policy(source, "draft", **CPU).predict(observe(), TASK)
        for source in (folder, drafted_flows["smolvla"])
    ]
    assert np.array_equal(chunks[0].actions, chunks[1].actions)
    assert load_policy(folder, "relaxed", **CPU).predict(observe(), TASK).verdict == "passed"
    edit_json(folder / "draft/config.json", lambda config: config.update(format_version=6))
    with pytest.raises(VlachunkError, match="Upgrade vlachunk"):
        load_flow_draft(folder)


@pytest.mark.sweep
@pytest.mark.parametrize("kind", KINDS)
def test_a_tolerance_of_0_is_exact(kind, drafted_flows):
    def run(policy):
        first = policy.predict(observe(0), TASK)
        return [first, *policy.stream(observe(1), TASK, first.actions[2:5])]

    exact = seeded(run, load_policy(drafted_flows[kind], **CPU))
    relaxed = seeded(run, load_policy(drafted_flows[kind], "relaxed", tolerance=0, **CPU))
    for ours, theirs in zip(relaxed, exact, strict=True):
        assert np.array_equal(ours.actions, theirs.actions)
        assert (work_of(ours), ours.lossy, ours.complete) == (work_of(theirs), False, theirs.complete)


@pytest.mark.parametrize("kind", KINDS)
def test_an_episode_and_a_new_instruction_start_on_an_exact_chunk(kind, models):
    session = models[kind].session()
    requests = [(0, TASK), (1, TASK), (2, "Go"), (3, "Go")]
    chunks = [session.predict(observe(seed), task) for seed, task in requests]
    assert "".join(map(kind_of, chunks)) == "EdEd"
    assert [work.stage for work in work_of(chunks[1])] == ["draft"]
    session.reset()
    assert kinds_of(session, 1, "Go") == "E"


def test_a_caller_that_waits_is_audited_in_turn(session):
    assert kinds_of(session(), 12) == "EddddddddDdd"
    assert kinds_of(session(refresh=1), 5) == "EdDdD"
    assert kinds_of(session(refresh=0), 3) == "EDD"
    assert kinds_of(session(ROWS - 1, refresh=0), 3) == "EEE"  # as each of its rows must be verified
    failing = session(refresh=1)
    assert kinds_of(failing, 2) == "Ed"
    failing.near_rows = 3
    assert kinds_of(failing, 2) == "xx"
    failing.near_rows = 4
    assert kinds_of(failing, 3) == "EDd"


def test_a_refusal_gives_the_exact_chunk_from_the_context_of_its_audit(session, models, flows):
    engine = models["smolvla"].exact.engine
    with patch.object(engine, "encode", wraps=engine.encode) as encode:
        refused = seeded(session(0).predict, observe(), TASK)
    exact = seeded(load_policy(flows["smolvla"], **CPU).predict, observe(), TASK)
    assert (refused.verdict, encode.call_count, refused.passes) == ("refused", 1, exact.passes + 1)
    assert np.array_equal(refused.actions, exact.actions)


@pytest.mark.parametrize("near", range(ROWS + 1))
def test_a_robots_draft_gets_back_only_the_rows_before_the_first_far_one(near, session):
    auditing = session(near)
    own, actions = auditing.ready(Reset(0, draft_for=TASK)).draft.guess(
        list(observe()["pixels"].values()), observe()["agent_pos"]
    )
    (chunk,) = auditing.answer(Request(0, observe(), TASK, None, streams=False, proposal=Proposal(own, 6)))
    assert (chunk.drafted, chunk.rounds[0].accepted) == (near >= 6, near * (near >= 4))
    if chunk.drafted:
        assert apart(chunk.actions, actions[:near]) < 1e-5


@pytest.mark.parametrize("actions", [np.zeros((ROWS, 5)), np.zeros((3, 6)), np.full((ROWS, 6), np.nan)])
def test_a_proposal_that_is_no_chunk_is_refused(actions, session):
    with pytest.raises(VlachunkError, match="The drafted chunk"):
        list(session().answer(Request(0, observe(), TASK, None, proposal=Proposal(actions))))


def test_after_a_refusal_rtc_joins_only_the_drafted_rows_that_will_have_run(session, models):
    adapter = models["smolvla"].exact.adapter
    guess = np.random.default_rng(0).normal(size=(ROWS, 6)).astype(np.float32)
    request = Request(0, observe(), TASK, np.zeros((3, 6)), proposal=Proposal(guess, is_driving=True))
    with patch.object(adapter, "request", wraps=adapter.request) as asked:
        list(session(0).answer(request))
    assert asked.call_args.kwargs["inference_delay"] == 3
    assert np.array_equal(asked.call_args.kwargs["prev_chunk_left_over"], guess[:3])


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("kind", "settings", "runs_on_the_robot"),
    [
        *((kind, {}, True) for kind in KINDS),
        ("pi0", {"use_relative_actions": True}, True),
        ("smolvla", {"normalization_mapping": {"STATE": NormalizationMode.MIN_MAX}}, True),
        ("smolvla", {"normalization_mapping": {"VISUAL": NormalizationMode.MEAN_STD}}, False),
    ],
)
def test_a_robot_scales_the_draft_as_the_processors_do_or_leaves_it_to_them(
    kind, settings, runs_on_the_robot, drafted_flows, tmp_path
):
    folder = (
        add_draft(save_flow(tmp_path / kind, kind, **settings), tmp_path / "out")
        if settings
        else drafted_flows[kind]
    )
    policy = load_policy(folder, "relaxed", **CPU)
    draft = policy.session.ready(Reset(0, draft_for=TASK)).draft
    assert (draft is not None) == runs_on_the_robot
    # pi0.5's state is among its words, which a robot is given once.
    seen = observe(3) | (
        {"agent_pos": policy.spec.dummy_observation()["agent_pos"]} if kind == "pi05" else {}
    )
    expected = load_policy(folder, "draft", **CPU).predict(seen, TASK).actions
    if draft:
        assert apart(draft.guess(list(seen["pixels"].values()), seen["agent_pos"])[1], expected) < 1e-4
    clock = latencies(0)
    with Controller(policy, joints=JOINTS, safety=UNLIMITED, clock=clock) as controller:
        for _ in range(12):
            controller.step(seen, TASK)
            clock.sleep_until(clock.now() + TICK_S)
    assert controller.report.drafted_ticks >= 8


def test_the_tolerance_multiplies_the_threshold(drafted_flows, monkeypatch):
    monkeypatch.setattr(auditing, "distances", lambda *_: torch.full((ROWS,), 1500))
    policies = (
        load_policy(drafted_flows["smolvla"], "relaxed", tolerance=tolerance, **CPU)
        for tolerance in (1.4, 1.6)
    )
    assert [kinds_of(policy, 2) for policy in policies] == ["xx", "Ed"]


def test_a_drift_counts_whole_a_spike_counts_a_fifth_and_a_fast_move_may_be_off_by_more():
    spike, drift = np.zeros((1, 32, 2)), np.full((1, 32, 2), 0.3)
    spike[0, 2, 1] = -2
    assert distances(spike, drift[0], ())[:4].tolist() == pytest.approx([2 / 32, 2 / 31, 0.4, 0])
    actions = np.full((32, 2), -0.5)
    assert distances(drift, actions, [0])[0] == pytest.approx(0.3)
    assert distances(drift, actions, [0, 1])[0] == pytest.approx(0.1)


def test_sessions_and_warm_ups_leave_no_licence_behind(models, drafted_flows):
    first, second = models["smolvla"].session(), models["smolvla"].session()
    assert (kinds_of(first, 2), kinds_of(second, 1)) == ("Ed", "E")
    policy = load_policy(drafted_flows["smolvla"], "relaxed", **CPU)
    policy.warm_up(TASK)
    assert kinds_of(policy, 1) == "E"


def test_the_draft_alone_never_runs_the_policy(drafted_flows):
    policy = load_policy(drafted_flows["smolvla"], "draft", **CPU)
    policy.session.model.engine.encode = policy.session.model.engine.velocities = None
    first, second = (policy.predict(observe(seed), TASK) for seed in range(2))
    assert (first.actions.shape, first.passes, first.lossy) == ((ROWS, 6), 0, True)
    assert not np.allclose(first.actions, second.actions)
    with pytest.raises(VlachunkError, match="takes one request at a time"):
        policy.predict_batch([observe()], [TASK])


@pytest.mark.parametrize("decoding", ["exact", "plain"])
def test_fewer_steps_are_lerobots_and_are_lossy(decoding, flows):
    policy, own = (
        load_policy(flows["smolvla"], decoding, flow_steps=1, **CPU),
        load_policy(flows["smolvla"], "plain", **CPU),
    )
    own.session.model.config.num_steps = 1
    chunk = seeded(policy.predict, observe(), TASK)
    assert apart(chunk.actions, seeded(own.predict, observe(), TASK).actions) < 1e-4
    assert (chunk.passes, chunk.lossy, policy.describe_weights()["lossy"]) == (1, True, True)
    assert "1 steps (lossy)" in policy.description


@pytest.mark.parametrize("decoding", ["relaxed", "draft"])
def test_a_missing_or_foreign_draft_is_refused_with_the_command_that_makes_one(
    decoding, flows, drafted_flows, tmp_path
):
    with pytest.raises(
        VlachunkError, match=f"has no draft.*`vlachunk distill --policy {flows['pi0']} --dataset"
    ):
        load_policy(flows["pi0"], decoding)
    shutil.copytree(flows["pi0"], tmp_path / "mixed")
    shutil.copytree(drafted_flows["pi05"] / "draft", tmp_path / "mixed" / "draft")
    with pytest.raises(VlachunkError, match=r"another target. Run `vlachunk distill --policy"):
        load_policy(tmp_path / "mixed", decoding)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"decoding": "relaxed", "tolerance": -0.1}, "tolerance must be a number from 0"),
        ({"decoding": "relaxed", "tolerance": np.nan}, "tolerance must be"),
        ({"decoding": "relaxed", "tolerance": "1"}, "tolerance must be"),
        ({"decoding": "relaxed", "refresh": 1.5}, "refresh must be a whole number"),
        ({"decoding": "relaxed", "refresh": True}, "refresh must be"),
        ({"tolerance": 1}, "tolerance applies to relaxed decoding only, not to exact"),
        ({"decoding": "draft", "refresh": 2}, "refresh applies to relaxed"),
        ({"flow_steps": 0}, "flow_steps must be a whole number from 1"),
    ],
)
def test_bad_settings_are_named(settings, message, drafted_flows):
    with pytest.raises(VlachunkError, match=message):
        load_policy(drafted_flows["smolvla"], **settings)


def test_a_token_policy_takes_no_flow_settings():
    with pytest.raises(VlachunkError, match="Only a flow policy, Diffusion or ACT takes refresh"):
        load_policy("conveyor", "relaxed", refresh=4)


@pytest.mark.parametrize(
    "kind", [KINDS[0], *(pytest.param(kind, marks=pytest.mark.slow) for kind in KINDS[1:])]
)
def test_accelerate_drafts_as_load_policy_does(kind, models, drafted_flows, caplog):
    model, session = models[kind].exact, models[kind].session()
    policy = get_policy_class(kind).from_pretrained(drafted_flows[kind])
    assert accelerate(policy, dtype="float32", decoding="relaxed", refresh=1) is policy
    assert "relaxed (lossy)" in caplog.text
    batches = [
        {
            key: value / 255 if "images" in key else value
            for key, value in model.batch(observe(seed), TASK).items()
        }
        for seed in range(2)
    ]
    for seed, batch in enumerate(batches):
        # As floats too, since the draft's view of bytes may round to the next grey level.
        images = {key: value[0] for key, value in batch.items() if "images" in key}
        expected = seeded(session.predict, images | {STATE: observe(seed)["agent_pos"]}, TASK)
        actions = seeded(lambda b=batch: torch.cat([policy.select_action(dict(b)) for _ in range(ROWS)]))
        assert apart(model.after(actions[None])[0], expected.actions) < 1e-4
        assert expected.drafted == bool(seed)

    exact = seeded(accelerate(deepcopy(policy), dtype="float32").predict_action_chunk, dict(batches[1]))
    policy.reset()
    assert apart(seeded(policy.predict_action_chunk, dict(batches[1])), exact) < 1e-5
    assert apart(seeded(deepcopy(policy).predict_action_chunk, dict(batches[1])), exact) < 1e-5
    assert apart(seeded(policy.predict_action_chunk, dict(batches[1])), exact) > 0.1
    policy.select_action(dict(batches[1]))
    assert policy.count_queued_actions() == ROWS - 1
    policy.drop_queued_actions()
    assert policy.count_queued_actions() == 0
    two = {
        key: torch.cat([value] * 2)
        for key, value in batches[0].items()
        if torch.is_tensor(value) and value.ndim
    }
    assert len(policy.predict_action_chunk(two)) == len(two[STATE]) == 2
    accelerate(policy, dtype="float32")
    assert apart(seeded(policy.predict_action_chunk, dict(batches[1])), exact) < 1e-5


def test_a_camera_that_is_masked_out_gets_the_exact_chunk(models):
    model = models["smolvla"].exact
    batch = model.batch(observe(), TASK)
    masked = batch | {f"{next(iter(model.camera_keys.values()))}_padding_mask": torch.tensor([False])}
    sampler = models["smolvla"].drafted.sampler(model.target)
    chunks = [next(sampler.sample(inputs)).metadata for inputs in (batch, masked, batch)]
    assert "".join(map(kind_of, chunks)) == "Eed"


@pytest.mark.parametrize("changes_first", [False, True])
def test_accelerate_drops_a_draft_while_the_weights_are_not_its_targets(
    changes_first, models, drafted_flows, caplog
):
    batch = models["smolvla"].exact.batch(observe(), TASK)
    batch = {key: value / 255 if "images" in key else value for key, value in batch.items()}
    policy, lerobot_method = (
        get_policy_class("smolvla").from_pretrained(drafted_flows["smolvla"]) for _ in range(2)
    )

    def change():
        for changed in (policy, lerobot_method):
            changed.model.action_out_proj.weight.data.mul_(-1)

    def distance():
        return apart(
            *(seeded(one.predict_action_chunk, dict(batch)) for one in (policy, lerobot_method.float()))
        )

    if changes_first:
        change()
    accelerate(policy, dtype="float32", decoding="draft")
    if not changes_first:
        policy.float()  # which changes no value
        assert distance() > 0.1
        change()
    assert max(distance(), distance()) < 1e-4
    assert caplog.text.count("not those that its draft learnt from") == 1
