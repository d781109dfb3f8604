"""LeRobot's preprocessor and postprocessor, as the numbers that an export stores of them."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from vlachunk.observations import observation_history, read_environment, read_inputs, require_task
from vlachunk.policies.draft_inputs import QUERIES, Batch
from vlachunk.policies.exported.format import IS_WORD, PROCESSORS_FILE, TOKENIZER_FILE, WORDS, ExportConfig
from vlachunk.spec import PolicySpec
from vlachunk.types import ACTION, ENVIRONMENT_COLUMN, STATE, Observation

RELATIVE = "relative"  # [state, joints]: which value of the state each action counts from, if any


class Processors:
    """Scales and then offsets each feature, by the arrays "KEY.scale" and "KEY.offset"."""

    def __init__(self, folder: Path, config: ExportConfig, spec: PolicySpec) -> None:
        self._config = config
        self._spec = spec
        self.arrays: Mapping[str, np.ndarray] = config.arrays(folder, PROCESSORS_FILE)
        self._tokenizer = None
        if TOKENIZER_FILE in config.files:
            from tokenizers import Tokenizer

            self._tokenizer = Tokenizer.from_file(str(folder / TOKENIZER_FILE))

    def batch(self, observation: Observation, task: str) -> Batch:
        """Return the graph's inputs. With a history, each is [1, moments, ...], and otherwise [1, ...]."""
        require_task(task, self._spec)
        moments = [self._features(moment) for moment in observation_history(observation, self._spec)]
        batch: Batch = {key: np.stack([moment[key] for moment in moments]) for key in moments[0]}
        if len(moments) > 1:
            batch = {key: values[None] for key, values in batch.items()}
        if self._tokenizer:
            ending = self._config.task_ending
            encoded = self._tokenizer.encode(task.removesuffix(ending) + ending)
            batch[WORDS] = np.array([encoded.ids], np.int64)
            batch[IS_WORD] = np.array([encoded.attention_mask], bool)
        return batch | {QUERIES: [(observation, task)]}

    def anchor(self, observation: Observation) -> np.ndarray | None:
        """Return what relative actions count from, [joints], or None if the policy's are absolute."""
        if RELATIVE not in self.arrays:
            return None
        return read_inputs(observation, self._spec, copies=False)[1] @ self.arrays[RELATIVE]

    def to_robot(self, actions: np.ndarray, anchor: np.ndarray | None) -> np.ndarray:
        """Convert actions [rows, joints] from the policy's units."""
        return self._scaled(ACTION, actions) + (0 if anchor is None else anchor)

    def to_policy(self, actions: np.ndarray, anchor: np.ndarray) -> np.ndarray:
        """Undo `to_robot`. A joint that never moved in training has no scale, and gets zero."""
        shifted = actions - anchor - self.arrays[f"{ACTION}.offset"]
        scale = self.arrays[f"{ACTION}.scale"]
        return np.divide(shifted, scale, out=np.zeros_like(shifted), where=scale != 0).astype(np.float32)

    def _features(self, observation: Observation) -> dict[str, np.ndarray]:
        images, state = read_inputs(observation, self._spec, copies=False)
        vectors = {STATE: state, ENVIRONMENT_COLUMN: read_environment(observation, self._spec)}
        features = {key: self._scaled(key, values) for key, values in vectors.items() if len(values)}
        for name, image in images.items():
            key = self._config.camera_keys[name]
            planes = image.transpose(2, 0, 1).astype(np.float32, order="C")
            if image.dtype == np.uint8:
                planes /= 255
            planes *= self.arrays[f"{key}.scale"].astype(np.float32)
            planes += self.arrays[f"{key}.offset"].astype(np.float32)
            features[key] = planes
        return features

    def _scaled(self, key: str, values: np.ndarray) -> np.ndarray:
        """Scale and offset the values in float64, as an offset may be much larger than the result."""
        return (values * self.arrays[f"{key}.scale"] + self.arrays[f"{key}.offset"]).astype(np.float32)
