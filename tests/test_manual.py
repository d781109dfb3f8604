"""The manual's Python examples run, and its links and flags exist."""

import re
import runpy
import shlex
from argparse import ArgumentParser
from importlib import import_module
from pathlib import Path

import pytest
import tiny_text
import toy_dataset
from tiny_flow import save_flow
from tiny_token_policies import save_token_policy

from vlachunk.cli.arguments import take_lerobot_flags

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def save_text_model(folder):
    tiny_text.save_model(folder, vocabulary=len(tiny_text.BYTES))
    tiny_text.save_tokenizer(folder)


# Tiny stand-ins for what the examples load. A folder wins over a Hub id of the same name.
STAND_INS = {
    "outputs/my_smolvla": lambda folder: save_flow(
        folder, "smolvla", toy_dataset.CAMERAS, joints=7, recorded=toy_dataset.CAMERAS
    ),
    "outputs/my_nat_vla": lambda folder: save_token_policy(folder, "nat_vla", steps=0),
    "data/my_dataset": lambda folder: toy_dataset.save_dataset(folder, [toy_dataset.episode(0, 2)]),
    "HuggingFaceTB/SmolLM2-360M-Instruct": save_text_model,
}


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
@pytest.mark.slow
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch):
    code = "\n".join(blocks(page, "python"))
    for name, save in STAND_INS.items():
        if name in code:
            (tmp_path / name).parent.mkdir(exist_ok=True)
            save(tmp_path / name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples")
    exec(compile(code, page.name, "exec"), {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_commands_parse(page):
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        if found := re.search(r"\bvlachunk (\w+)([^<&]*)", line):
            import_module(f"vlachunk.cli.{found[1]}").add_arguments(
                parser := ArgumentParser(allow_abbrev=False)
            )
            options, unknown = parser.parse_known_args(shlex.split(found[2], comments=True))
            unknown = take_lerobot_flags(options, unknown)
            assert [
                name for name in unknown if not name.startswith(("--robot.", "--teleop.", "..."))
            ] == [], line


def test_the_reference_is_up_to_date():
    script = runpy.run_path(ROOT / "docs" / "write_reference.py")
    assert script["PAGE"].read_text() == script["reference"](), "Run `uv run docs/write_reference.py`."


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    for path, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
