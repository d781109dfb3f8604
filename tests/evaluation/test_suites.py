"""Suite files, and the statistics of their results."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest, ttest_1samp

from vlachunk import VlachunkError
from vlachunk.evaluation.plan import make_plan
from vlachunk.evaluation.report import percent
from vlachunk.evaluation.statistics import first_fall, percentiles
from vlachunk.evaluation.suite import load_suite
from vlachunk.intervals import mcnemar_p, mean_interval, paired_interval, wilson_interval
from vlachunk.settings import parse_yaml, typed

TEXT = """\
policy: conveyor
decoding: [plain, exact]
executor: [sync, async]
pass_ms: [0.001, 10]
episodes: 12
depth: 8
env_options: {speed: 0.002, count: 3, lit: true, name: left}
exclude:
  - {executor: sync, decoding: exact}
"""


def load(tmp_path, content, **overrides):
    (tmp_path / "suite.yaml").write_bytes(content)
    return load_suite(tmp_path / "suite.yaml", overrides)


def test_a_suite_crosses_its_lists_and_flags_override_it(tmp_path):
    suite = load(tmp_path, TEXT.encode(), pass_ms=["5", "1e0"])
    assert (suite.depth, suite.env_options) == (8, {"speed": 0.002, "count": 3, "lit": True, "name": "left"})
    assert [
        (condition.decoding, condition.executor, condition.pass_ms)
        for condition in make_plan(suite, {}, {}).conditions
    ] == [
        (decoding, mode, ms)
        for decoding, mode in (("plain", "sync"), ("plain", "async"), ("exact", "async"))
        for ms in (1, 5)
    ]


@pytest.mark.parametrize(
    "content",
    [
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("0.001", "1e-3").replace("0.002", "2e-3").encode(),
        TEXT.replace("12", '"12"').replace("10]", "'10']").replace("8", '"8"').encode(),
        (TEXT + "seed:\ntolerance: null\n").encode(),
    ],
    ids=["bom-crlf", "utf-16", "exponent", "quoted", "left-empty"],
)
def test_a_suite_reads_the_same_however_it_was_saved(tmp_path, content):
    assert load(tmp_path, content) == load(tmp_path, TEXT.encode())


def test_an_environments_options_are_typed_as_they_look_unless_they_are_quoted(tmp_path):
    text = b"env_options: {a: no, b: Off, c: '007', d: \"1.10\", e: 010, f: [1e-3, 'true'], no: nope}"
    expected = {"a": False, "b": False, "c": "007", "d": "1.10", "e": 10, "f": [0.001, "true"], "no": "nope"}
    assert load(tmp_path, text).env_options == expected


@given(
    st.recursive(
        st.booleans()
        | st.integers(-(10**9), 10**9)
        | st.floats(allow_nan=False, allow_infinity=False)
        | st.text(st.characters(codec="ascii")),
        st.lists,
        max_leaves=5,
    )
)
def test_json_reads_as_json(value):
    assert json.dumps(typed(parse_yaml(json.dumps(value)))) == json.dumps(value)


def test_a_suite_is_found_from_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert load(tmp_path, TEXT.encode()) == load_suite("~/suite.yaml", {})


BOMB = "".join(f"  k{n}: &k{n} [{', '.join([f'*k{n - 1}' if n else 'x'] * 9)}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (TEXT.replace("episodes", "episdoes"), "'episdoes'. Did you mean 'episodes'"),
        ("pass-ms:\n", "'pass-ms'. Did you mean 'pass_ms'"),
        (TEXT.replace("{executor", "{executer"), "'executer'. Did you mean 'executor'"),
        (TEXT + "episodes: 3\n", 'duplicate key "episodes".* on line 10'),
        ("decoding: exakt", "'exakt'. Did you mean 'exact'"),
        ("pass_ms: [-1]", "pass_ms.0.*greater than or equal to 0"),
        ("pass_ms: nan", "pass_ms"),
        ("pass_ms: []", "pass_ms.*at least 1"),
        ("batch: 4\npass_ms: 10", "a batch has no latency"),
        ("tolerance: 3", "relaxed decoding only"),
        ("episodes: 1000000", "the limit is 200000"),
        ("exclude: [{decoding: exact}]", "has 0 conditions"),
        ("env: metaworld/rech-v3", "Did you mean 'reach-v3'"),
        ("# nothing", "is empty"),
        ("- policy: conveyor", "top level must be keys"),
        (f"env_options:\n{BOMB}", "too many values"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_suite_names_the_cause(tmp_path, text, cause):
    with pytest.raises(VlachunkError, match=cause):
        make_plan(load(tmp_path, text.encode()), {}, {})


@pytest.mark.parametrize(("name", "conditions", "envs"), [("latency", 60, 1), ("mt10", 4, 10)])
def test_the_bundled_suites_load_by_name(name, conditions, envs):
    plan = make_plan(load_suite(name, {}), {}, {})
    assert (len(plan.conditions), len(plan.envs)) == (conditions, envs)


@given(st.integers(0, 300), st.integers(1, 300))
def test_intervals_and_tests_agree_with_scipy(first, second):
    oracle = binomtest(first, first + second)
    assert wilson_interval(first, first + second) == pytest.approx(
        oracle.proportion_ci(method="wilson"), abs=1e-6
    )
    assert mcnemar_p(first, second) == pytest.approx(oracle.pvalue, rel=1e-6)


def test_the_paired_interval_is_walds_with_half_a_pair_added_to_each_cell():
    gained, lost, pairs = 12.5, 3.5, 52
    half = 1.959964 * ((gained + lost) / pairs - ((gained - lost) / pairs) ** 2) ** 0.5 / pairs**0.5
    assert paired_interval(12, 3, 50) == pytest.approx([9 / 52 - half, 9 / 52 + half])


def test_the_slowest_pass_is_the_last_before_success_first_falls():
    def fall(episodes, *curve):
        return first_fall([(ms, round(rate * episodes), episodes) for ms, rate in curve], 0.8)

    assert fall(100, (1, 1.0), (10, 0.9), (20, 0.5), (40, 0.85)) == (10, 10, 20, pytest.approx(12.5))
    assert fall(100, (1, 1.0), (10, 0.8)) == (10, 1, None, None)
    assert fall(100, (1, 0.7), (10, 0.9)) == (None, None, 1, None)
    assert fall(3, (1, 1.0), (10, 1 / 3)) == (1, None, 10, None)


@given(st.lists(st.integers(-100, 100), min_size=2, max_size=40, unique=True))
def test_a_means_interval_is_students(values):
    expected = ttest_1samp(values, 0).confidence_interval()
    assert mean_interval(values) == pytest.approx(expected, abs=1e-3 * (expected.high - expected.low))


def test_percentiles_weigh_each_count():
    assert percentiles({"1e+03": 2, "20": 8, "5": 90}) == {
        "mean": 26.1,
        "p50": 5,
        "p90": 5,
        "p95": 20,
        "p99": 1000,
    }


def test_a_share_reads_as_none_or_all_only_if_it_is():
    assert [percent(end) for end in wilson_interval(1000, 1000)] == ["99.6%", "100%"]
    assert [percent(share, "+") for share in (0, -0.004, 0.5, 0.99996)] == [
        "+0%",
        "-0.4%",
        "+50%",
        "+99.996%",
    ]
