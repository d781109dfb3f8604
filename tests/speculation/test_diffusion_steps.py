"""Diffusion's steps against diffusers' own, and their speculation against plain steps."""

import math

import numpy as np
import pytest
import torch
from diffusers import DDIMScheduler, DDPMScheduler
from hypothesis import given
from hypothesis import strategies as st

from vlachunk.policies.diffusion.speculation import DynamicWindow, denoise_chunk
from vlachunk.policies.schedules import DiffusionSchedule

SHAPE = 1, 8, 2


def schedules(kind=DDPMScheduler, steps=100, prediction="sample", clips=True):
    theirs = kind(100, beta_schedule="squaredcos_cap_v2", prediction_type=prediction, clip_sample=clips)
    theirs.set_timesteps(steps)
    arrays = theirs.alphas_cumprod.numpy(), theirs.timesteps.numpy()
    return DiffusionSchedule(
        *arrays, kind is DDPMScheduler, prediction == "epsilon", 1.0 if clips else math.inf
    ), theirs


def steady(samples, timesteps):
    return np.full_like(samples, 0.3)


def smooth(samples, timesteps):
    return np.tanh(0.5 * samples + 0.1 * np.roll(samples, 1, axis=2))


def erratic(samples, timesteps):
    """No guess at its output is ever near, though it does not depend on its input."""
    return (
        np.stack([np.random.default_rng(timestep).uniform(-1, 1, SHAPE) for timestep in timesteps]).astype(
            np.float32
        )
        + 0 * samples
    )


def chaotic(samples, timesteps):
    return np.sin(1e5 * samples)


def run(network, window, tolerance=1e-3, seed=0, steps=100):
    start, *noise = np.random.default_rng(seed).standard_normal((steps + 1, *SHAPE), np.float32)
    return denoise_chunk(schedules(steps=steps)[0], network, start, np.array(noise), window, tolerance)


@pytest.mark.parametrize("kind", [DDPMScheduler, DDIMScheduler])
@pytest.mark.parametrize("prediction", ["epsilon", "sample"])
@pytest.mark.parametrize(("steps", "clips"), [(100, True), (7, True), (1, True), (10, False)])
def test_the_steps_and_their_noise_are_those_of_diffusers(kind, prediction, steps, clips):
    ours, theirs = schedules(kind, steps, prediction, clips)
    torch.manual_seed(0)
    expected = torch.randn(SHAPE)
    for timestep in theirs.timesteps:
        expected = theirs.step(
            torch.from_numpy(smooth(expected[None].numpy(), None)[0]), timestep, expected
        ).prev_sample
    next_number = torch.rand(())

    torch.manual_seed(0)
    start, *noise = (torch.randn(SHAPE).numpy() for _ in range(1 + ours.noise_draws))
    assert torch.rand(()) == next_number
    np.testing.assert_allclose(
        denoise_chunk(ours, smooth, start, noise).actions, expected, atol=1e-5, rtol=1e-5
    )


@given(
    st.integers(0, 2**32),
    st.integers(2, 40),
    st.integers(1, 30),
    st.sampled_from([steady, smooth, erratic, chaotic]),
)
def test_with_no_tolerance_any_window_gives_the_plain_chunk_to_the_bit(seed, window, steps, network):
    plain, speculated = (run(network, size, 0.0, seed, steps) for size in (1, window))
    assert np.array_equal(speculated.actions, plain.actions)
    assert len(speculated.windows) <= len(plain.windows) == steps


def test_right_guesses_fill_the_window_and_wrong_ones_are_recycled():
    assert run(steady, 8).windows == [1, *[8] * 12, 3]
    assert len(run(erratic, 8).windows) < 30  # each step is guessed wrong once, and then known
    assert len(run(chaotic, 8).windows) > 95


@pytest.mark.parametrize("tolerance", [1e-4, 1e-3, 1e-2])
def test_the_error_is_below_the_tolerance(tolerance):
    speculated = run(smooth, 8, tolerance)
    assert np.abs(speculated.actions - run(smooth, 1).actions).max() < tolerance
    assert len(speculated.windows) < 60


def test_nan_is_never_accepted_and_reaches_the_chunk():
    result = run(
        lambda samples, timesteps: np.where(
            timesteps[:, None, None, None] == 50, np.nan, steady(samples, None)
        ),
        8,
    )
    assert np.isnan(result.actions).all()


@pytest.mark.parametrize("network", [smooth, erratic, chaotic])
@pytest.mark.parametrize("free_steps", [1, 1.2, 1.5, 2, 3, 8, 100])
def test_a_dynamic_window_costs_3_percent_at_most_and_gains_where_passes_are_cheap(network, free_steps):
    def cost(window):
        return max(1, window / free_steps) + 0.02 * (window - 1)

    spent = sum(map(cost, run(network, DynamicWindow(cost)).windows))
    assert spent <= (70 if network is not chaotic and free_steps >= 3 else 103)
