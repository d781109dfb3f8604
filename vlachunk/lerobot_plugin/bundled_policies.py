"""Lets `lerobot-policy-server` find a bundled policy by its name, from any folder."""

import sys
from pathlib import Path
from typing import Any

from vlachunk.files import bundled
from vlachunk.import_hook import when_imported

_DEPLOYMENT = "lerobot.remote_inference.deployment"


def _look_in_the_bundle_too() -> None:
    deployment: Any = sys.modules[_DEPLOYMENT]
    resolve = deployment.resolve_artifact

    def resolve_artifact(name: str, revision: str | None) -> Path:
        ours = {each.name: each for each in bundled("policies").iterdir()}.get(name.removeprefix("policies/"))
        return ours if ours and not (Path(name) / "config.json").exists() else resolve(name, revision)

    deployment.resolve_artifact = resolve_artifact


when_imported(_DEPLOYMENT, _look_in_the_bundle_too)
