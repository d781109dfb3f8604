"""The flow engine in the place of `sample_actions`, inside a LeRobot policy that its owner goes on using."""

from itertools import chain
from threading import RLock
from typing import Any

import torch
from torch import Tensor

from vlachunk.policies.flow.engine import Camera, FlowEngine, FlowRequest
from vlachunk.policies.lerobot.checking import checked_engine, unchecked_engine, warn_of_plain
from vlachunk.policies.lerobot.layout import FlowLayout
from vlachunk.policies.lerobot.reader import DeclinedError, Reader

SAMPLING = ("noise", "num_steps", "inference_delay", "prev_chunk_left_over", "execution_horizon")


class EngineSampler:
    """It borrows the policy's weights, and reads them again if they are moved, replaced or trained."""

    def __init__(self, layout: FlowLayout, dtype: torch.dtype | None) -> None:
        self.layout, self._dtype, self._turn = layout, dtype, RLock()
        self._engine: FlowEngine | None = None
        self._places: list[object] = []
        self._versions: list[int] = []
        self._is_checking = False

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the policy gets an engine of its own."""
        return type(self), (self.layout, self._dtype)

    @torch.compiler.disable
    def __call__(self, images: list[Tensor], present: list[Tensor], *inputs: Tensor, **named: Any) -> Tensor:
        """As LeRobot calls it: images from -1 to 1, then words, their mask, and maybe the state."""
        with self._turn:
            sampling = {name: value for name, value in named.items() if value is not None}
            # LeRobot's own code serves a caller who wants gradients, or who passes more than its policies do.
            is_usual = len(inputs) <= 3 and sampling.keys() <= set(SAMPLING) and not torch.is_grad_enabled()
            if not (engine := not self._is_checking and self.engine()) or not is_usual:
                flow = self.layout.policy.model
                return type(flow).sample_actions(flow, images, present, *inputs, **named)
            words, is_word, *state = inputs
            cameras = [Camera((each + 1) / 2, seen.cpu()) for each, seen in zip(images, present, strict=True)]
            rows = self.layout.rows(len(words), **sampling)
            request = FlowRequest(
                cameras, words.cpu(), is_word.bool().cpu(), state[0] if state else words[:, :1], rows
            )
            (actions,) = engine.sample(request)
            return actions.clone()  # out of inference mode, as LeRobot may change it in place

    def engine(self) -> FlowEngine | None:
        """None if LeRobot's own code must run."""
        layout = self.layout
        tensors = list(chain(layout.policy.parameters(), layout.policy.buffers()))
        # Switching an adapter on or off changes which tensors train.
        places: list[object] = [(each.data_ptr(), each.requires_grad) for each in tensors]
        places.append(layout.config.rtc_config and layout.config.rtc_config.debug)
        versions = [each._version for each in tensors if not each.is_inference()]
        reader = Reader(layout.device, self._dtype, owns=False)
        if places != self._places:
            self._engine = None
            self._engine = self._checked(reader)
        elif versions != self._versions and self._engine:
            self._engine = unchecked_engine(layout, reader, fixed_shapes=False)  # too often for new graphs
        self._places, self._versions = places, versions
        return self._engine

    def _checked(self, reader: Reader) -> FlowEngine | None:
        config = self.layout.config
        named = [key for key in config.image_features if "empty_camera" not in key] or config.image_features
        cameras = {key: config.image_features[key].shape[1:] for key in named}
        self._is_checking = True
        try:
            return checked_engine(self.layout, reader, cameras)
        except DeclinedError as why:
            warn_of_plain(config.type, why)
            return None
        finally:
            self._is_checking = False
