"""A robot that is a simulation: its episodes can be restarted, have an outcome, and can be drawn."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from PIL import Image

SUCCESS = "success"

type Picture = Callable[[int, int], Image.Image]
"""Draws one moment later on, at a width and a height."""


class SimulatedRobot(ABC):
    """It also has LeRobot's interface. Its world keeps time with a clock, with or without commands."""

    is_simulated = True

    @abstractmethod
    def reset(self, seed: int | None = None, options: Mapping[str, Any] | None = None) -> None:
        """Start the episode that the gymnasium environment has for this seed and these options."""

    @property
    @abstractmethod
    def task_description(self) -> str | None: ...

    @property
    @abstractmethod
    def outcome(self) -> str | None:
        """None while the episode goes on. Then `SUCCESS`, or a word for how it failed."""

    @abstractmethod
    def state(self) -> np.ndarray:
        """The measured joints at the last reading or command, float32 [joints]."""

    @abstractmethod
    def picture(self) -> Picture:
        """Of that same moment."""

    @abstractmethod
    def physics(self) -> tuple[Any, Any]:
        """MuJoCo's model and data, for its viewer."""
