"""Dynamic depth, on scripted models whose passes have stated costs."""

import random
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest
import torch

from vlachunk.models.pretrained import Decoder
from vlachunk.speculation import depth as planning
from vlachunk.speculation.costs import CostCurve
from vlachunk.speculation.depth import DynamicDepth, measure_costs
from vlachunk.speculation.loop import decode
from vlachunk.speculation.types import DecodeRequest, SequenceState
from vlachunk.text.drafts import Lookup, ModelDraft

VOCABULARY = 50
# Flat over a few tokens and then linear, as on a CPU; the draft is a tenth of the target.
TARGET_S = CostCurve((1, 6, 16, 64), (1.0, 1.2, 2.5, 9.0))
DRAFT_S = CostCurve(TARGET_S.tokens, tuple(pass_s / 10 for pass_s in TARGET_S.seconds))


def truth(row, length):
    rng = random.Random(row)
    return [rng.randrange(VOCABULARY) for _ in range(length)]


@dataclass
class Costed:
    """Continues each row's script, and goes wrong if what it has read is not its row's true text."""

    texts: list
    scripts: list
    pass_s: CostCurve
    seconds: float = 0.0
    read: dict = field(default_factory=dict)

    def score(self, rows, tokens, last):
        self.seconds += self.pass_s(sum(map(len, tokens)))
        logits = []
        for row, feed, count in zip(rows, tokens, last, strict=True):
            read = self.read[row] = [*self.read.get(row, []), *feed]
            ends = range(len(read) - count + 1, len(read) + 1)
            picks = [(self.scripts[row][n] + (read[:n] != self.texts[row][:n])) % VOCABULARY for n in ends]
            logits.append(10 * torch.eye(VOCABULARY)[picks])
        return logits, logits

    def rollback(self, row, length):
        self.read[row] = self.read.get(row, [])[:length]


def simulate(rows, length, is_right, depth):
    """The seconds taken, and each row's rounds. `is_right(row, position)` scripts the draft."""
    texts = [truth(row, length + 1) for row in range(rows)]
    guesses = [
        [token if is_right(row, at) else token + 7 for at, token in enumerate(text)]
        for row, text in enumerate(texts)
    ]
    target, draft = Costed(texts, texts, TARGET_S), Costed(texts, guesses, DRAFT_S)
    decoder = Decoder("scripted", lambda *_: draft, VOCABULARY, None, torch.device("cpu"), 0)
    drafter = ModelDraft(decoder, VOCABULARY, rows, length + 1, DRAFT_S)
    if depth == "dynamic":
        drafter, depth = DynamicDepth(TARGET_S).steering(drafter), 31
    rounds = [[] for _ in texts]
    for verified in decode(target, [DecodeRequest(text[:1], length) for text in texts], drafter, depth):
        rounds[verified.row].append(verified)
    assert [[token for verified in row for token in verified.tokens] for row in rounds] == [
        text[1:] for text in texts
    ]
    return target.seconds + draft.seconds, rounds


@pytest.mark.parametrize("rows", [1, 4, 16, 32])
@pytest.mark.parametrize("rate", [0.0, 0.6, 0.95])
@pytest.mark.slow
def test_dynamic_depth_costs_within_a_tenth_of_the_best_fixed_depth(rows, rate):
    def is_right(row, at):
        return random.Random(1000 * row + at).random() < rate

    length = 200 if rows == 1 else 60
    best_s = min(simulate(rows, length, is_right, depth)[0] for depth in (0, 1, 2, 5, 10))
    assert simulate(rows, length, is_right, "dynamic")[0] <= 1.1 * best_s


def test_speculation_stops_for_a_wrong_draft_and_resumes_when_it_turns_perfect():
    assert simulate(1, 150, lambda *_: False, "dynamic")[0] <= 1.1 * 150 * TARGET_S(1)
    _, (rounds,) = simulate(1, 300, lambda _, at: at > 150, "dynamic")
    assert sum(verified.drafted for verified in rounds[20:140]) == 0
    assert all(verified.accepted == verified.drafted >= 4 for verified in rounds[-8:-1])


def test_the_batchs_tokens_go_to_the_rows_that_use_them():
    _, (right, wrong) = simulate(2, 120, lambda row, _: row == 0, "dynamic")
    assert len(right) < 40
    assert (
        sum(verified.drafted for verified in wrong[: len(right)])
        < sum(verified.drafted for verified in right) / 3
    )


def test_a_batch_that_fills_the_machine_drafts_nothing():
    _, rounds = simulate(32, 20, lambda _, at: at % 2, "dynamic")
    assert sum(verified.drafted for row in rounds for verified in row) == 0


def test_rows_that_accept_0_2_and_4_each_keep_their_own_text():
    _, rounds = simulate(3, 12, lambda row, at: at != (1, 3, 5)[row], 4)
    assert [row[0].accepted for row in rounds] == [0, 2, 4]


def test_lookup_copies_from_the_prompt_and_continues_a_pattern():
    passage = list(range(10, 40))
    for prompt, output, passes in (([*passage, 1, 10], passage[1:], 1), ([1, 2, 3, 1], [2, 3, 1] * 9, 1)):
        target = Costed([prompt + output], [prompt + output], TARGET_S)
        rounds = list(decode(target, [DecodeRequest(prompt, len(output))], Lookup(), 31))
        assert (rounds[0].tokens, len(rounds)) == (output, passes)


def test_measuring_finds_the_curve_and_stops_once_it_is_a_line():
    target = Costed([[0] * 300], [[0] * 300], TARGET_S)
    curve = measure_costs(target, 256, now_s=lambda: target.seconds)
    assert curve.tokens[-1] < 64
    assert [curve(n) for n in (1, 5, 16)] == pytest.approx([TARGET_S(n) for n in (1, 5, 16)])
    assert curve(200) == pytest.approx(TARGET_S(200), rel=0.05)


def test_a_draft_model_is_charged_for_the_tokens_that_it_has_yet_to_read():
    draft = ModelDraft(SimpleNamespace(context=None), VOCABULARY, 1, 99, CostCurve((1, 2), (1.0, 1.5)))
    assert draft.catch_up_s(SequenceState(0, DecodeRequest([0] * 11, 5))) == 10 * 0.5


@pytest.mark.parametrize(
    ("pass_s", "could_pay"), [(lambda count: 0.01, True), (lambda count: count / 100, False)]
)
def test_guessing_could_pay_only_where_more_tokens_cost_less_each(pass_s, could_pay):
    drafts = SimpleNamespace(
        sequences=[SequenceState(0, DecodeRequest([0], 5))], drafter=SimpleNamespace(step_s=lambda rows: 0)
    )
    assert planning._Round(drafts, pass_s, False, None).could_pay() == could_pay
