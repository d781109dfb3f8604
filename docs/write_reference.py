"""Write docs/reference.md from the docstrings of the public names: `uv run docs/write_reference.py`."""

import dataclasses
import inspect
import re
from collections.abc import Iterator
from pathlib import Path

import vlachunk
from vlachunk.control.runners import BasePolicy
from vlachunk.control.trace import RunReport
from vlachunk.files import write_text
from vlachunk.text.model import Generation, Piece, TextModel

PAGE = Path(__file__).with_name("reference.md")
INTRODUCTION = """\
# Python reference

This page is generated from the docstrings, by `uv run docs/write_reference.py`.
Import these names from `vlachunk`. The last five are only returned, so you need not import them."""
RETURNED = {
    "The loaded policy": BasePolicy,
    "RunReport": RunReport,
    "TextModel": TextModel,
    "Generation": Generation,
    "Piece": Piece,
}
# Public in Python's sense, but only for vlachunk's other modules.
INTERNAL = {
    *("answer", "assume_cost", "batcher", "describe_speed", "describe_weights", "make_runner", "physics"),
    *("picture", "ready", "session", "state", "steered", "warm_up", "warn", "writer_for"),
    *("calibrate", "configure", "depth_limits", "sorting"),
}
FIELD = re.compile(r"^    ([a-z]\w*): [^#\n]*?(?:  # (.*))?$", re.MULTILINE)


def reference() -> str:
    public = {name: getattr(vlachunk, name) for name in sorted(vlachunk.__all__, key=str.lower)}
    parts = [INTRODUCTION]
    for name, value in (public | RETURNED).items():
        parts += [f"## {name}", *describe(name, value)]
    return "\n\n".join(parts) + "\n"


def describe(name: str, value: object) -> Iterator[str]:
    if not isinstance(value, type):
        yield f"```text\n{signature(name, value)}\n```"
    yield inspect.getdoc(value) or ""
    if dataclasses.is_dataclass(value):
        fields = FIELD.findall(inspect.getsource(value))
        yield "\n".join(f"- `{field}`: {comment}" if comment else f"- `{field}`" for field, comment in fields)
    elif isinstance(value, type) and name not in RETURNED and (text := own_docstring(value, "__init__")):
        yield f"```text\n{signature(name, value.__init__)}\n```\n\n{text}"
    for member in dir(value) if isinstance(value, type) else ():
        if not member.startswith("_") and member not in INTERNAL and (text := own_docstring(value, member)):
            function = getattr(value, member)
            yield f"**`{signature(member, function) if callable(function) else member}`**\n\n{text}"


def own_docstring(kind: type, member: str) -> str | None:
    """Return the docstring of a method or a property, if vlachunk defines it."""
    value = getattr(kind, member)
    function = inspect.unwrap(getattr(value, "fget", value))
    is_ours = inspect.isfunction(function) and function.__module__.startswith("vlachunk")
    is_placeholder = is_ours and function.__qualname__.startswith("Session.")
    return inspect.getdoc(value) if is_ours and function.__doc__ and not is_placeholder else None


def signature(name: str, function: object) -> str:
    """Return a call's signature with its defaults, and without `self` and the annotations."""
    parameters = inspect.signature(function).parameters.values()
    plain = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
    return f"{name}{inspect.Signature([parameter for parameter in plain if parameter.name != 'self'])}"


if __name__ == "__main__":
    write_text(PAGE, reference())
