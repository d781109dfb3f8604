"""The policy type `vlachunk`. LeRobot finds its other modules by their names."""

from dataclasses import dataclass, field
from typing import Any, NoReturn

from lerobot.configs import PreTrainedConfig

from vlachunk.errors import InputError
from vlachunk.spec import position_key


@PreTrainedConfig.register_subclass("vlachunk")
@dataclass
class VlachunkConfig(PreTrainedConfig):
    # As a checkpoint stores them.
    format_version: int = 0
    weights_sha256: str = ""
    settings: dict[str, Any] = field(default_factory=dict)

    # As `load_policy` takes them.
    decoding: str = "exact"
    tolerance: int | None = None
    depth: int | None = None  # None is dynamic

    n_action_steps: int | None = None  # None is 4 where the world waits for inference, else the whole chunk

    observation_delta_indices = None
    action_delta_indices = None
    reward_delta_indices = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.settings:
            refuse_training()
        if self.n_action_steps is not None and not 0 < self.n_action_steps <= self.chunk_size:
            raise InputError(
                f"n_action_steps must be from 1 to {self.chunk_size}, not {self.n_action_steps}."
            )

    @property
    def chunk_size(self) -> int:
        return self.settings["architecture"]["chunk_steps"]

    @property
    def action_feature_names(self) -> list[str]:
        """The names by which LeRobot puts a robot's joints in the policy's order."""
        return list(map(position_key, self.settings["joints"]))

    def validate_features(self) -> None:
        """Do nothing, as each observation is checked when it arrives."""

    def get_optimizer_preset(self) -> NoReturn:
        refuse_training()

    def get_scheduler_preset(self) -> NoReturn:
        refuse_training()


def refuse_training() -> NoReturn:
    raise InputError(
        "LeRobot runs a vlachunk checkpoint, given as --policy.path. `vlachunk train` makes one."
    )
