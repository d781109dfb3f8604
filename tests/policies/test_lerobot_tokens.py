"""LeRobot's pi0_fast and nat_vla on our core, against LeRobot's own decoding."""

import json
import shutil

import numpy as np
import pytest
import torch
from tiny_lerobot import Reference, edit_json
from tiny_token_policies import save_token_policy, tiny_paligemma
from toy_dataset import CAMERAS, JOINTS, TASK, episode, request, save_dataset

import vlachunk
from vlachunk import ChunkError, VlachunkError
from vlachunk.cli import main
from vlachunk.control.clocks import VirtualClock
from vlachunk.policies.lerobot.tokens import Pi0FastWriter

pytestmark = pytest.mark.slow  # the tiny models must be trained before their tokens decode
KINDS = ("pi0_fast", "nat_vla")
UNSEEN = [request(frame) for frame in episode(5, 48)[::4]]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    work = tmp_path_factory.mktemp("tokens")
    with tiny_paligemma():
        yield {kind: save_token_policy(work / kind, kind, steps=250) for kind in KINDS}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return save_dataset(tmp_path_factory.mktemp("toy") / "data", [episode(seed, 32) for seed in range(5)])


def load(folder, decoding="exact", **settings):
    return vlachunk.load_policy(folder, decoding, device="cpu", trust_remote_code=True, **settings)


def lerobot_method(folder, requests, **arguments):
    reference = Reference(folder, trust_remote_code=True)
    return [
        reference.after(reference.policy.predict_action_chunk(reference.batch(*request), **arguments))[
            0
        ].numpy()
        for request in requests
    ]


def answers(policy, requests):
    """Those that decode, by their place."""
    chunks = {}
    for place, arguments in enumerate(requests):
        try:
            chunks[place] = policy.predict(*arguments)
        except ChunkError:
            continue
    return chunks


class ToyRobot:
    is_connected = True

    def __init__(self):
        self.action_features = {f"{joint}.pos": float for joint in JOINTS}
        self.observation_features = self.action_features | CAMERAS
        self.pose = dict(zip(self.action_features, UNSEEN[0][0]["agent_pos"].tolist(), strict=True))
        self.sent = []

    def get_observation(self):
        return self.pose | UNSEEN[0][0]["pixels"]

    def send_action(self, action):
        self.sent.append(action)
        return action


@pytest.mark.parametrize("kind", KINDS)
def test_the_actions_are_lerobots_own_in_fewer_passes(folders, kind):
    wanted, passes = lerobot_method(folders[kind], UNSEEN), {}
    assert len({actions.tobytes() for actions in wanted}) > 4
    for name, decoding, depth in [("plain", "plain", 0), *((n, "exact", n) for n in (2, 32, "dynamic"))]:
        chunks = answers(load(folders[kind], decoding, depth=depth), UNSEEN)
        assert len(chunks) > len(UNSEEN) / 2
        for place, chunk in chunks.items():
            np.testing.assert_array_equal(chunk.actions, wanted[place])
        passes[name] = sum(chunk.passes for chunk in chunks.values())
    assert max(passes[2], passes[32]) < 0.75 * passes["plain"]


def test_actions_stream_only_where_a_token_prefix_is_a_time_prefix(folders, tmp_path):
    def lengths(folder, seen):
        return [len(part.actions) for part in load(folder, "plain").stream(*seen)]

    decodable = UNSEEN[min(answers(load(folders["pi0_fast"]), UNSEEN))]
    assert lengths(folders["pi0_fast"], decodable) == [10]
    assert lengths(folders["nat_vla"], UNSEEN[0]) == list(range(2, 17, 2))
    wide, seen = save_token_policy(tmp_path / "wide", "nat_vla", 5, joints=9), request(episode(0, 1, 9)[0])
    assert lengths(wide, seen) == [16]
    np.testing.assert_array_equal(load(wide).predict(*seen).actions, lerobot_method(wide, [seen])[0])


def test_nat_vla_continues_the_committed_actions_as_lerobot_does(folders):
    folder = folders["nat_vla"]
    policy, reference = load(folder, depth=8), Reference(folder)
    committed = policy.predict(*UNSEEN[0]).actions[4:7]
    left_over = reference.policy.predict_action_chunk(reference.batch(*UNSEEN[0]))[:, 4:]
    wanted = lerobot_method(folder, UNSEEN[6:7], inference_delay=3, prev_chunk_left_over=left_over)[0]
    assert not np.array_equal(wanted, lerobot_method(folder, UNSEEN[6:7])[0])
    np.testing.assert_array_equal(policy.predict(*UNSEEN[6], committed).actions, wanted)
    tokenizer, start = reference.policy.action_tokenizer, policy.session.start
    committed = policy.predict(*UNSEEN[0]).actions[4:7]
    assert len(start(*UNSEEN[6], committed).forced) == tokenizer.prefix_token_counts[4]  # 4 steps cover 3


def test_under_rtc_a_chunk_is_whole_whatever_n_action_steps(folders, tmp_path):
    folder = shutil.copytree(folders["nat_vla"], tmp_path / "short")
    edit_json(folder / "config.json", lambda config: config.update(n_action_steps=4))
    assert {len(chunk.actions) for chunk in answers(load(folder), UNSEEN).values()} == {16}


def script(monkeypatch, folder, letters):
    """Make pi0_fast write one FAST token for each of these strings of coefficients, and then its end mark."""
    policy = Reference(folder, trust_remote_code=True).policy
    words, fast = policy._paligemma_tokenizer, policy.action_tokenizer.bpe_tokenizer
    codes = policy._paligemma_tokens_to_act_tokens(torch.tensor(fast.convert_tokens_to_ids(letters)))
    *opening, end_mark = words.encode("Action: |", add_special_tokens=False)
    wanted = [*opening, *codes.tolist(), end_mark]
    padded = torch.tensor(wanted + [0] * 256)

    def logits(self, tokens, first):
        return torch.nn.functional.one_hot(padded[first : len(tokens) + 1], len(words)).float()

    monkeypatch.setattr(Pi0FastWriter, "logits", logits)


def test_68_coefficients_for_70_are_a_counted_error_and_a_hold(folders, monkeypatch):
    script(monkeypatch, folders["pi0_fast"], ["("] * 68)
    policy, robot = load(folders["pi0_fast"], depth=8), ToyRobot()
    with pytest.raises(ChunkError, match="68 coefficients, where 70"):
        policy.predict(*UNSEEN[0])
    report = vlachunk.Executor(policy, robot, fps=10, clock=VirtualClock()).run(TASK, 0.5)
    assert report.rejected_deliveries > 0
    assert report.starved_ticks == report.ticks == 5
    assert robot.sent == []


def test_plain_decoding_stops_at_an_end_mark_that_is_token_5_of_256(folders, monkeypatch):
    script(monkeypatch, folders["pi0_fast"], ["("])
    with pytest.raises(ChunkError) as caught:
        load(folders["pi0_fast"], "plain").predict(*UNSEEN[0])
    assert caught.value.spent.passes == len(caught.value.spent.tokens) == 5


def test_nat_vla_runs_in_the_executors_worker(folders):
    robot = ToyRobot()
    with vlachunk.Executor(load(folders["nat_vla"]), robot, fps=10) as executor:
        report = executor.run(TASK, 60, until=lambda: len(robot.sent) > 3)
    assert robot.sent[-1] != robot.sent[0]
    assert report.rejected_deliveries == 0


@pytest.mark.parametrize("kind", KINDS)
def test_a_distilled_draft_saves_passes_and_changes_nothing(folders, dataset, kind, tmp_path, capsys):
    def command(name, policy, out, *arguments):
        places = ["--policy", policy, "--dataset", dataset, "--out", out, "--device", "cpu"]
        return main([name, *map(str, [*places, *arguments]), "--trust-remote-code"])

    both = tmp_path / "both"
    assert command("distill", folders[kind], both, "--steps", 40) == 0
    held_out = json.loads((both / "draft" / "config.json").read_text())["held_out"]
    assert held_out["with_draft"]["passes"] < held_out["without_draft"]["passes"]
    assert "held-out frames" in capsys.readouterr().out
    np.testing.assert_array_equal(lerobot_method(both, UNSEEN[:1]), lerobot_method(folders[kind], UNSEEN[:1]))

    assert command("bench", both, tmp_path, "--observations", 6) == 0
    rows = {row["mode"]: row for row in json.loads((tmp_path / "bench.json").read_text())["token_policy"]}
    assert rows["exact"]["same_as_lerobot"] == rows["exact"]["decoded"] > 0

    save_token_policy(tmp_path / "other", kind, steps=1)
    shutil.copytree(both / "draft", tmp_path / "other" / "draft")
    with pytest.raises(VlachunkError, match="another target"):
        load(tmp_path / "other")


def test_a_checkpoints_own_code_runs_only_if_trusted(folders):
    with pytest.raises(VlachunkError, match="--trust-remote-code"):
        vlachunk.load_policy(folders["pi0_fast"], device="cpu")


@pytest.mark.parametrize("kind", KINDS)
def test_lossy_decodings_are_refused_and_bfloat16_is_chosen_by_hand(folders, kind):
    with pytest.raises(VlachunkError, match="not nearby actions"):
        load(folders[kind], "relaxed")
    assert answers(load(folders[kind], dtype="bfloat16", depth=8), UNSEEN[:4])
