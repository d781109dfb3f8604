"""The pieces of training whose mistakes a tiny run would not show."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from vlachunk.files import bundled
from vlachunk.policies.native.checkpoint import load_checkpoint
from vlachunk.policies.native.tokenizer import without_outliers
from vlachunk.training import train as joints
from vlachunk.training.recipe import load_recipe
from vlachunk.training.stages import DecoderStage, EncoderStage
from vlachunk.training.store import progress_folder


def test_a_label_is_spread_over_as_many_bins_as_the_recipe_says():
    config = load_checkpoint(bundled("policies", "conveyor")).config
    recipe = load_recipe("conveyor").train.model_copy(update={"label_smoothing_bins": 3})
    label = DecoderStage(config, recipe, None, torch.device("cpu")).soft_labels[100]
    assert float((label * (torch.arange(len(label)) - 100) ** 2).sum().sqrt()) == pytest.approx(3, rel=1e-3)


def test_a_wrong_side_label_raises_the_encoders_loss():
    def loss(label):
        rows = {"tokens": torch.ones(1, 2), "side_labels": torch.full((1, 1), label)}
        stage = SimpleNamespace(
            _examples=SimpleNamespace(draw=lambda count: rows),
            _config=SimpleNamespace(architecture=SimpleNamespace(bins=3)),
            _device="cpu",
            _label_mean=0,
            _label_std=1,
            _encode=lambda *_: None,
            head=lambda features: torch.zeros(1, 3),
        )
        return float(EncoderStage.loss(stage, 1))

    assert loss(0.0) == 0 < loss(1.0)


def test_a_value_that_seldom_moves_loses_only_its_rarest_extremes():
    values = np.array([0.0] * 994 + [1] * 5 + [9999])
    assert np.flatnonzero(np.isnan(without_outliers(values))).tolist() == [999]


@pytest.mark.parametrize(
    ("positions", "kind"), [(np.arange(100.0), "offset"), (np.arange(100.0) % 2, "absolute")]
)
def test_a_joint_that_follows_its_action_is_an_offset_unless_it_is_a_switch(positions, kind):
    column = positions[:, None]
    sample = SimpleNamespace(chunks=column[:, None], states=column)
    dataset = SimpleNamespace(
        stated_delta_joints=[],
        joints=["lift"],
        state_names=["lift"],
        sample=sample,
        sample_state_changes=0 * column,
    )
    assert joints._kind("lift", dataset) == kind


@pytest.mark.parametrize("has_work", [False, True])
def test_a_failed_run_leaves_its_progress_folder_only_if_that_holds_work(has_work, tmp_path):
    with pytest.raises(KeyboardInterrupt), progress_folder(tmp_path / "out") as folder:
        for name in ["lock", *["shard"] * has_work]:
            (folder / name).touch()
        raise KeyboardInterrupt
    assert folder.exists() == has_work
