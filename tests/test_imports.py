"""import-linter sees only import statements, so no module of ours may be reached through a string."""

import ast
import re
from pathlib import Path

import vlachunk

PACKAGE = Path(vlachunk.__file__).parent
MODULES = {".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts) for path in PACKAGE.rglob("*.py")}


def modules_named_in(path):
    constants = (
        node.value for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Constant)
    )
    return {
        found[1] for constant in constants if (found := re.fullmatch(r"([\w.]+)(:[\w.]+)?", str(constant)))
    } & MODULES


def test_only_gymnasiums_entry_points_name_a_module():
    named = {path.name: found for path in PACKAGE.rglob("*.py") if (found := modules_named_in(path))}
    assert named == {"scenes.py": {"vlachunk.sim.conveyor.env", "vlachunk.sim.metaworld"}}
