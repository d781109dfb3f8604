"""The results as rows of text, for the terminal and the page alike."""

from typing import Any, NamedTuple

from vlachunk.tables import format_number

type Results = dict[str, Any]


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]


def describe_time(results: Results) -> str:
    if results["simulated"]:
        source = results["settings"].get("priced_as")
        compute = f". Compute is simulated too: each stage is priced as in {source}" if source else ""
        return f"Simulated time: physics runs on while each pass is charged its stated cost{compute}"
    slowed = any(each["pass_ms"] for each in results["conditions"])
    return "Real time, with each pass slowed to its stated cost" if slowed else "Real time"


def conditions_table(results: Results) -> Table:
    header = [
        "mode",
        "pass ms",
        "success",
        "95% interval",
        "roughness",
        "errors",
        "s to success",
        "latency p50/p99 ms",
        "obs. age ms",
        "starved",
    ]
    rows = [
        [
            each["mode"],
            f"{each['pass_ms']:.4g}",
            _count(each),
            _interval(each["success_interval"]),
            "-" if (rough := each["roughness"]["p50"]) is None else f"{rough:.3g}",
            str(each["errors"]),
            format_number(each["seconds_to_success"]["p50"], 2),
            "/".join(format_number(each["latency_ms"][name], 0) for name in ("p50", "p99")),
            format_number(each["observation_age_ms"]["mean"], 0),
            f"{each['starved_ticks'] / each['ticks']:.0%}" if each["ticks"] else "-",
        ]
        for each in results["conditions"]
    ]
    return Table(header, rows)


def compute_table(results: Results) -> Table:
    """No rows unless a cost profile priced the work."""
    rows = [
        [
            each["mode"],
            f"{each['pass_ms']:.4g}",
            _count(each),
            f"{each['compute_ms_per_action']:.3g}",
            percent(each["drafted_tick_share"]),
            f"{each['refusals']}/{each['audits']}" if each["audits"] else "-",
        ]
        for each in results["conditions"]
        if each["compute_ms_per_action"]
    ]
    return Table(
        [
            "mode",
            "pass ms",
            "success",
            "simulated compute, ms an action",
            "the draft drove",
            "audits refused",
        ],
        rows,
    )


def tasks_table(results: Results) -> Table:
    """No rows if there is one environment."""
    conditions = results["conditions"]
    envs = list(conditions[0]["envs"])
    rows = [[env, *(_count(each["envs"][env]) for each in conditions)] for env in envs]
    return Table(
        ["task", *(condition_name(results, each) for each in conditions)], rows if len(envs) > 1 else []
    )


def slowest_pass_table(results: Results) -> Table:
    rows = [
        [
            each["mode"],
            "none" if each["measured_ms"] is None else f"{each['measured_ms']:.4g}",
            format_number(each["crossing_ms"]),
        ]
        for each in results["slowest_pass"]
    ]
    return Table(["mode", "slowest pass tried with 80% success, ms", "crosses 80% at about, ms"], rows)


def comparisons_table(results: Results) -> Table:
    conditions = results["conditions"]
    header = [
        "mode, against baseline",
        "pass ms",
        "seeds",
        "gained",
        "lost",
        "change",
        "95% interval",
        "p",
        "same actions",
    ]
    rows = [
        [
            f"{conditions[each['other']]['mode']}, against {conditions[each['baseline']]['mode']}",
            f"{conditions[each['other']]['pass_ms']:.4g}",
            *(str(each[name]) for name in ("pairs", "gained", "lost")),
            percent(each["difference"], "+"),
            _interval(each["interval"], "+"),
            f"{each['p_value']:.2g}",
            str(each["same_actions"]),
        ]
        for each in results["comparisons"]
        if each["pairs"]
    ]
    return Table(header, rows)


def condition_name(results: Results, condition: dict[str, Any]) -> str:
    has_latency = any(each["pass_ms"] for each in results["conditions"])
    return f"{condition['mode']}, {condition['pass_ms']:.4g} ms a pass" if has_latency else condition["mode"]


def _count(summary: dict[str, Any]) -> str:
    return f"{summary['successes']}/{summary['successes'] + summary['failures']}"


def percent(share: float, sign: str = "") -> str:
    """With enough decimals that it reads as none or all only if it is."""
    decimals = next((count for count in range(5) if round(abs(share), count + 2) not in (0, 1)), 0)
    return f"{share:{sign}.{decimals}%}"


def _interval(ends: list[float] | None, sign: str = "") -> str:
    return " to ".join(percent(end, sign) for end in ends) if ends else "-"
