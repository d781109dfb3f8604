"""A full-size SmolVLA under LeRobot, OpenVINO and vlachunk, from frames in to actions out.

    uv run --group benchmarks benchmarks/runtimes.py speed      # all of them, in turns
    uv run --group benchmarks benchmarks/runtimes.py ours       # only LeRobot and our two ways in
    uv run --group benchmarks benchmarks/runtimes.py precision  # each one's distance from float32
    uv run --group benchmarks benchmarks/runtimes.py start      # new processes: first chunk and peak memory

The frames are crops of the photographs that come with scikit-image. Without --policy, the checkpoint is made
from the real SmolVLM2 weights and an untrained expert, with two 640x480 cameras. They run on the GPU if
there is one, where OpenVINO cannot follow, and with TF32 on, as LeRobot's commands have it.
"""

import argparse
import random
import re
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

if TYPE_CHECKING:
    from lerobot.policies.smolvla import SmolVLAPolicy

CAMERAS = ("observation.images.front", "observation.images.wrist")
STATE = "observation.state"
TASK = "Pick up the red cube and put it in the box."
PHOTOGRAPHS = ("astronaut.png", "chelsea.png", "coffee.png", "motorcycle_left.png", "rocket.jpg")
JOINTS = 6
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")

type Frame = dict[str, np.ndarray]
type Predict = Callable[[Frame], np.ndarray]
"""To actions [rows, joints]. Each runtime imports only what it needs, as `start` times that too."""


def save_checkpoint(
    folder: Path, mean: Sequence[float] = (0,) * JOINTS, std: Sequence[float] = (1,) * JOINTS
) -> None:
    from lerobot.configs import FeatureType, PolicyFeature
    from lerobot.policies import get_policy_class, make_policy_config, make_pre_post_processors

    cameras = dict.fromkeys(CAMERAS, PolicyFeature(FeatureType.VISUAL, (3, 480, 640)))
    config = make_policy_config(
        "smolvla",
        device="cpu",
        load_vlm_weights=True,
        input_features=cameras | {STATE: PolicyFeature(FeatureType.STATE, (JOINTS,))},
        output_features={"action": PolicyFeature(FeatureType.ACTION, (JOINTS,))},
    )
    torch.manual_seed(0)
    statistics = {key: {"mean": Tensor(mean), "std": Tensor(std)} for key in (STATE, "action")}
    policy = get_policy_class("smolvla")(config)
    for part in (policy, *make_pre_post_processors(config, dataset_stats=statistics)):
        part.save_pretrained(folder)


def observations(count: int) -> list[Frame]:
    from importlib.resources import files

    from PIL import Image

    rng = np.random.default_rng(0)

    def crop() -> np.ndarray:
        image = Image.open(str(files("skimage") / "data" / rng.choice(PHOTOGRAPHS))).convert("RGB")
        left, top, right, bottom = rng.uniform(0, 0.25, 4)
        box = left * image.width, top * image.height, (1 - right) * image.width, (1 - bottom) * image.height
        return np.array(image.resize((640, 480), box=box))

    return [
        {key: crop() for key in CAMERAS} | {STATE: rng.normal(size=JOINTS).astype(np.float32)}
        for _ in range(count)
    ]


def lerobot(folder: Path, change: Callable[["SmolVLAPolicy"], object] = lambda policy: None) -> Predict:
    from lerobot.policies import make_pre_post_processors, prepare_observation_for_inference
    from lerobot.policies.smolvla import SmolVLAPolicy

    policy = SmolVLAPolicy.from_pretrained(folder).to(DEVICE)
    policy.config.device = DEVICE.type
    on_device = {"device_processor": {"device": DEVICE.type}}
    before, after = make_pre_post_processors(policy.config, str(folder), preprocessor_overrides=on_device)
    change(policy)

    @torch.inference_mode()
    def predict(frame: Frame) -> np.ndarray:
        batch = before(prepare_observation_for_inference(dict(frame), DEVICE, TASK))
        return after(policy.predict_action_chunk(batch))[0].float().cpu().numpy()

    return predict


def sample_with_openvino(policy: "SmolVLAPolicy") -> None:
    """LeRobot's whole sampler as one model, of the first request's shapes, in OpenVINO's own precision."""
    import openvino

    flow = policy.float().model.requires_grad_(False)
    compiled = []

    class Sampler(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.flow = flow

        def forward(
            self, images: Tensor, words: Tensor, is_word: Tensor, state: Tensor, noise: Tensor
        ) -> Tensor:
            present = [torch.ones(1, dtype=torch.bool)] * len(CAMERAS)
            return type(flow).sample_actions(flow, list(images), present, words, is_word, state, noise=noise)

    def sample_actions(images: list[Tensor], _: object, *others: Tensor, noise: None) -> Tensor:
        shape = 1, policy.config.chunk_size, policy.config.max_action_dim
        inputs = [torch.stack(images), *others, flow.sample_noise(shape, "cpu")]
        if not compiled:
            with torch.inference_mode(False), torch.no_grad():
                examples = tuple(each.clone() for each in inputs)
                traced = torch.jit.trace(Sampler().eval(), examples, check_trace=False)
                model = openvino.convert_model(
                    traced, example_input=examples, input=[x.shape for x in inputs]
                )
            compiled.append(openvino.compile_model(model, "CPU", {"PERFORMANCE_HINT": "LATENCY"}))
            precision = compiled[0].get_property("INFERENCE_PRECISION_HINT").get_type_name()
            print(f"OpenVINO {openvino.__version__} computes in {precision}.")
        return torch.from_numpy(compiled[0]([each.numpy() for each in inputs])[0])

    flow.sample_actions = sample_actions


def load_policy(folder: Path, to_first_rows: bool = False) -> Predict:
    import vlachunk

    policy = vlachunk.load_policy(folder, device=DEVICE.type)
    if to_first_rows:
        return lambda frame: next(policy.stream(frame, TASK)).actions
    return lambda frame: policy.predict(frame, TASK).actions


def accelerate(folder: Path) -> Predict:
    import vlachunk

    return lerobot(folder, vlachunk.accelerate)


FLOAT32 = "LeRobot, float32"
BFLOAT16 = "LeRobot, bfloat16"
OURS = ("load_policy", "accelerate")
RUNTIMES: dict[str, Callable[[Path], Predict]] = {
    FLOAT32: partial(lerobot, change=torch.nn.Module.float),
    BFLOAT16: lerobot,
    "OpenVINO": partial(lerobot, change=sample_with_openvino),
    "load_policy": load_policy,
    "load_policy, first 8 actions": partial(load_policy, to_first_rows=True),
    "accelerate": accelerate,
}


def baselines() -> list[str]:
    """Without instructions for it, bfloat16 is several times slower."""
    from vlachunk.models.devices import has_fast_bfloat16

    return [FLOAT32, BFLOAT16] if has_fast_bfloat16(DEVICE) else [FLOAT32]


def seeded(predict: Predict, frame: Frame, seed: int) -> np.ndarray:
    torch.manual_seed(seed)
    return predict(frame)


def distances(chunks: list[np.ndarray], expected: list[np.ndarray]) -> np.ndarray:
    """Each chunk's root mean square error, as a share of its size."""
    pairs = ((chunk, whole[: len(chunk)]) for chunk, whole in zip(chunks, expected, strict=True))
    return np.array([np.linalg.norm(chunk - right) / np.linalg.norm(right) for chunk, right in pairs])


def compare_speed(folder: Path, count: int, others: Sequence[str]) -> Iterator[str]:
    from vlachunk.bench.timer import time_calls

    modes = {name: partial(seeded, RUNTIMES[name](folder)) for name in (*baselines(), *others)}
    calls = [(frame, seed) for seed, frame in enumerate(observations(count))]
    timings = time_calls(modes, calls, seed=0, warm_ups=2)
    times_ms = {name: np.array(each.ms) for name, each in timings.items()}
    references = {"LeRobot": min((times_ms[name] for name in baselines()), key=np.median)}
    references |= {name: times_ms[name] for name in ("OpenVINO", "load_policy") if name in others}
    yield f"| | ms | {' | '.join(f'Against {name}' for name in references)} | Distance from float32 |"
    for name, ms in times_ms.items():
        ratios = (np.median(other / ms) for other in references.values())
        distance = distances(timings[name].results, timings[FLOAT32].results).max()
        cells = name, f"{np.median(ms):.1f}", *(f"{each:.2f}x" for each in ratios), f"{distance:.1e}"
        yield f"| {' | '.join(cells)} |"


def compare_precision(folder: Path, count: int) -> Iterator[str]:
    torch.backends.cuda.matmul.fp32_precision = "ieee"  # or float32 would be no reference
    frames = observations(count)
    chunks = {}
    for name in (FLOAT32, BFLOAT16, *OURS):
        predict = RUNTIMES[name](folder)
        chunks[name] = [seeded(predict, frame, seed) for seed, frame in enumerate(frames)]
    expected = chunks.pop(FLOAT32)
    yield "| Distance from float32 | Least | Median | Most |"
    for name, made in chunks.items():
        cells = (f"{each:.1e}" for each in np.quantile(distances(made, expected), [0, 0.5, 1]))
        yield f"| {name} | {' | '.join(cells)} |"


def compare_starts(folder: Path, count: int) -> Iterator[str]:
    from vlachunk.bench.timer import interleave

    def peaks_gb(name: str) -> Iterator[float]:
        for _ in range(count + 1):  # the first fills the caches
            command = [sys.executable, __file__, "one-chunk", f"--policy={folder}", f"--runtime={name}"]
            status = subprocess.run(command, check=True, capture_output=True, text=True).stdout
            yield int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) * 1024 / 1e9

    names = [*baselines(), *OURS]
    yield "| | First start, s | Peak, GB | Later starts, s | Peak, GB |"
    for name, runs in interleave({name: peaks_gb(name) for name in names}, random.Random(0)).items():
        first = f"{runs.ms[0] / 1000:.1f} | {runs.results[0]:.2f}"
        yield f"| {name} | {first} | {np.median(runs.ms[1:]) / 1000:.1f} | {max(runs.results[1:]):.2f} |"


COMPARISONS = {  # each with its usual number of turns
    "speed": (partial(compare_speed, others=("OpenVINO", *OURS, "load_policy, first 8 actions")), 11),
    "ours": (partial(compare_speed, others=OURS), 11),
    "precision": (compare_precision, 20),
    "start": (compare_starts, 5),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=[*COMPARISONS, "one-chunk"])
    parser.add_argument("--policy", type=Path, default=Path("outputs/smolvla-full"), help="made if missing")
    parser.add_argument("--turns", type=int, help="observations, or starts")
    parser.add_argument("--runtime", choices=RUNTIMES, default="load_policy", help="for one-chunk")
    options = parser.parse_args()
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    if not options.policy.exists():
        save_checkpoint(options.policy)
    if options.what == "one-chunk":
        RUNTIMES[options.runtime](options.policy)(*observations(1))
        print(Path("/proc/self/status").read_text())
        return

    from vlachunk.bench.timer import describe_machine
    from vlachunk.models.kernels.choice import choose_kernels

    compare, turns = COMPARISONS[options.what]
    lines = list(compare(options.policy, options.turns or turns))
    kernels = choose_kernels(DEVICE, torch.bfloat16, None).name
    print(f"\n{describe_machine(DEVICE)}, kernels: {kernels}", *lines, sep="\n")


if __name__ == "__main__":
    main()
