"""Migrating a checkpoint from LeRobot 0.3 or earlier, which kept its statistics among its weights.

This uses the parts of LeRobot's own script. That script itself fails on a config that holds a tuple, such as
Diffusion's crop, and loses the statistics of a camera whose name has an underscore.
"""

import shutil
from pathlib import Path

from lerobot.configs import PreTrainedConfig
from lerobot.policies import make_pre_post_processors
from lerobot.processor.migrate_policy_normalization import (
    extract_normalization_stats,
    remove_normalization_layers,
)
from safetensors.torch import load_file, save_file

from vlachunk.errors import CheckpointError, InputError
from vlachunk.files import atomic_folder, make_folder
from vlachunk.policies.folders import CONFIG_FILE
from vlachunk.policies.lerobot.folder import has_processors, read_lerobot_folder
from vlachunk.policies.lerobot.loading import as_checkpoint_error

_WEIGHTS_FILE = "model.safetensors"


def migrate(folder: Path, out: Path) -> None:
    """Write the policy to `out`, with its statistics in processor files. `folder` is left as it is."""
    if has_processors(folder):
        raise InputError(f"{folder} has its processor files, so it needs no migration.")
    with as_checkpoint_error(folder):
        config = PreTrainedConfig.from_pretrained(folder, cli_overrides=["--device=cpu"])
        weights = load_file(folder / _WEIGHTS_FILE)
        # A buffer's name has underscores for a key's dots, so LeRobot reads each underscore as a dot.
        keys = {key.replace("_", "."): key for key in (*config.input_features, *config.output_features)}
        found = extract_normalization_stats(weights)
        statistics = {keys[name]: values for name, values in found.items() if name in keys}
        if not statistics:
            raise CheckpointError("its weights hold no statistics, so it cannot be migrated.")
        processors = make_pre_post_processors(config, dataset_stats=statistics)
    with atomic_folder(out) as staging:
        save_file(remove_normalization_layers(weights), make_folder(staging) / _WEIGHTS_FILE)
        for processor in processors:
            processor.save_pretrained(staging)
        for name in (CONFIG_FILE, "train_config.json"):
            if (folder / name).is_file():
                shutil.copyfile(folder / name, staging / name)
        read_lerobot_folder(staging)  # which refuses missing statistics
