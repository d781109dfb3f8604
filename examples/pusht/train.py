"""Make a LeRobot dataset of PushT's human demonstrations, and train LeRobot's Diffusion policy on it.

    uv run --group recipes python examples/pusht/train.py --out runs/pusht

Writes `dataset/` and `policy/` there. Run it again to go on from the last checkpoint.
"""

import argparse
import math
from pathlib import Path

import numpy as np
import torch
from gym_pusht.envs import PushTEnv
from lerobot.configs import FeatureType, NormalizationMode, PolicyFeature
from lerobot.datasets import LeRobotDataset
from lerobot.policies.diffusion.configuration_diffusion import DiffusionConfig
from lerobot.policies.diffusion.modeling_diffusion import DiffusionPolicy
from lerobot.policies.factory import make_pre_post_processors
from lerobot.utils.constants import ACTION, OBS_ENV_STATE, OBS_STATE
from pytorch_optimizer import SOAP
from safetensors.torch import load_file, save_file
from tqdm import trange

from vlachunk.files import atomic_file, atomic_folder, write_json

DEMONSTRATIONS = Path(__file__).with_name("demonstrations.npz")
INSTRUCTION = "Push the T-shaped block onto the T-shaped target."
RATE_HZ = 10
ARENA_PX = 512
AGENT = ["agent.x", "agent.y"]
CORNERS = [f"corner_{index}.{axis}" for index in range(8) for axis in "xy"]
NAMES = {OBS_STATE: AGENT, OBS_ENV_STATE: CORNERS, ACTION: AGENT}

BATCH_SIZE = 256
LEARNING_RATE = 3e-3
WARMUP_STEPS = 100
CHECKPOINT_STEPS = 500


def block_corners() -> np.ndarray:
    """(8, 2) pixels in the block's own frame, in the order of the scene's `environment_state`."""
    scene = PushTEnv()
    scene.reset(seed=0)
    return np.array([corner for shape in scene._block_shapes for corner in shape.get_vertices()])


def corners_at(poses: np.ndarray) -> np.ndarray:
    """(frames, 3) poses of the block, as x, y and angle, to (frames, 16) corners.

    The scene's own `reset_to_state` cannot do this: it turns the block about another point.
    """
    corners = block_corners() @ [1, 1j]
    placed = corners * np.exp(1j * poses[:, 2:]) + poses[:, :1] + 1j * poses[:, 1:2]
    return np.stack([placed.real, placed.imag], axis=-1).reshape(len(poses), -1).astype(np.float32)


def write_dataset(folder: Path) -> None:
    recorded = np.load(DEMONSTRATIONS)
    columns = {
        OBS_STATE: recorded["state"][:, :2],
        OBS_ENV_STATE: corners_at(recorded["state"][:, 2:]),
        ACTION: recorded["action"],
    }
    features = {
        key: {"dtype": "float32", "shape": (len(names),), "names": names} for key, names in NAMES.items()
    }
    ends = recorded["episode_ends"]
    with atomic_folder(folder) as staging:
        dataset = LeRobotDataset.create("local/pusht", RATE_HZ, features, root=staging, use_videos=False)
        for frames in np.split(np.arange(ends[-1]), ends[:-1]):
            for frame in frames:
                dataset.add_frame(
                    {key: column[frame] for key, column in columns.items()} | {"task": INSTRUCTION}
                )
            dataset.save_episode()
        dataset.finalize()


def small_diffusion() -> DiffusionConfig:
    return DiffusionConfig(
        input_features={
            OBS_STATE: PolicyFeature(FeatureType.STATE, (len(AGENT),)),
            OBS_ENV_STATE: PolicyFeature(FeatureType.ENV, (len(CORNERS),)),
        },
        output_features={ACTION: PolicyFeature(FeatureType.ACTION, (len(AGENT),))},
        normalization_mapping={
            "STATE": NormalizationMode.MEAN_STD,
            "ENV": NormalizationMode.MEAN_STD,
            "ACTION": NormalizationMode.MIN_MAX,
        },
        n_obs_steps=2,
        horizon=12,
        n_action_steps=8,
        drop_n_last_frames=0,
        down_dims=(64, 128),
        kernel_size=3,
        diffusion_step_embed_dim=32,
        noise_scheduler_type="DDPM",
        num_inference_steps=100,
        prediction_type="sample",
        device="cpu",
    )


def statistics() -> dict[str, dict[str, torch.Tensor]]:
    """The U-Net passes what it observes through Mish, which flattens negative numbers. So none is one."""
    observed = {
        key: {"mean": torch.zeros(len(NAMES[key])), "std": torch.full((len(NAMES[key]),), ARENA_PX / 4)}
        for key in (OBS_STATE, OBS_ENV_STATE)
    }
    return observed | {ACTION: {"min": torch.zeros(2), "max": torch.full((2,), float(ARENA_PX))}}


def read_windows(folder: Path, config: DiffusionConfig) -> dict[str, torch.Tensor]:
    """Each frame's history and horizon, (frames, steps, size), padded with its episode's ends."""
    table = LeRobotDataset("local/pusht", root=folder).hf_dataset.with_format("torch")[:]
    episode = table["episode_index"]
    first = torch.searchsorted(episode, episode)[:, None]
    last = torch.searchsorted(episode, episode, right=True)[:, None] - 1
    offsets = dict.fromkeys(NAMES, config.observation_delta_indices) | {ACTION: config.action_delta_indices}
    frames = torch.arange(len(episode))[:, None]
    return {key: table[key][(frames + torch.tensor(offsets[key])).clamp(first, last)] for key in NAMES}


def with_mirror_images(windows: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The arena and the target are symmetric about one diagonal, so each demonstration has a twin."""
    corners = torch.from_numpy(block_corners())
    twin_corner = torch.cdist(corners * torch.tensor([-1, 1]), corners).argmin(dim=1)
    doubled = {}
    for key, values in windows.items():
        points = ARENA_PX - values.unflatten(-1, (-1, 2)).flip(-1)
        if key == OBS_ENV_STATE:
            points = points[..., twin_corner, :]
        doubled[key] = torch.cat([values, points.flatten(-2)])
    return doubled


def fit(policy: DiffusionPolicy, samples: dict[str, torch.Tensor], steps: int, checkpoint: Path) -> None:
    """LeRobot's own loss, with the SOAP optimiser in place of Adam."""
    start = 0
    if checkpoint.exists():
        saved = load_file(checkpoint)
        start = int(saved.pop("step"))
        policy.load_state_dict(saved)
    torch.manual_seed(start)
    optimizer = SOAP(policy.parameters(), lr=LEARNING_RATE, betas=(0.95, 0.99), precondition_frequency=20)
    progress = trange(start, steps, mininterval=10)
    for step in progress:
        warmup = min(1.0, (step - start + 1) / WARMUP_STEPS)
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * warmup * (1 + math.cos(math.pi * step / steps)) / 2
        chosen = torch.randint(len(samples[ACTION]), (BATCH_SIZE,))
        loss, _ = policy({key: values[chosen] for key, values in samples.items()})
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        progress.set_postfix(loss=loss.item(), refresh=False)
        if (step + 1) % CHECKPOINT_STEPS == 0:
            with atomic_file(checkpoint) as staging:
                save_file(policy.state_dict() | {"step": torch.tensor(step + 1)}, staging)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=3000)
    options = parser.parse_args()

    dataset = options.out / "dataset"
    if not dataset.exists():
        write_dataset(dataset)
    config = small_diffusion()
    preprocess, postprocess = make_pre_post_processors(config, dataset_stats=statistics())
    normalised = preprocess(with_mirror_images(read_windows(dataset, config)))
    samples = {key: normalised[key] for key in NAMES}
    samples["action_is_pad"] = torch.zeros(samples[ACTION].shape[:2], dtype=torch.bool)

    torch.manual_seed(0)
    policy = DiffusionPolicy(config).train()
    fit(policy, samples, options.steps, options.out / "checkpoint.safetensors")

    with atomic_folder(options.out / "policy") as staging:
        for part in (policy, preprocess, postprocess):
            part.save_pretrained(staging)
        features = {key: {"names": names} for key, names in NAMES.items()}
        write_json(staging / "dataset_info.json", {"format_version": 1, "fps": RATE_HZ, "features": features})


if __name__ == "__main__":
    main()
