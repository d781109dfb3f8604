"""A LeRobot policy at its default size under LeRobot, OpenVINO and vlachunk, from frames in to actions out.

    uv run --group benchmarks benchmarks/runtimes.py speed --type act   # all of them, in turns
    uv run --group benchmarks benchmarks/runtimes.py ours               # only LeRobot and our two ways in
    uv run --group benchmarks benchmarks/runtimes.py precision          # each one's distance from float32
    uv run --group benchmarks benchmarks/runtimes.py start              # first chunk and peak memory
    uv run --group benchmarks benchmarks/runtimes.py export             # an export's speed and start
    uv run --group benchmarks --with nncf benchmarks/runtimes.py int8   # ours and OpenVINO's, which are lossy
    uv run --group benchmarks benchmarks/runtimes.py tokens             # int8's error in the image tokens
    uv run --group benchmarks benchmarks/runtimes.py floor              # SmolVLA against its matmuls alone
    uv run --group benchmarks benchmarks/runtimes.py speculation --type diffusion

The frames are crops of the photographs that come with scikit-image. Without --policy, a checkpoint with two
640x480 cameras is made. Its SmolVLM2 or ResNet-18 is trained, and all else is random.
They run on the GPU if there is one, with TF32 on, as LeRobot's commands have it. torch.compile then takes the
place of OpenVINO.
"""

import argparse
import json
import random
import re
import string
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode, redispatch_function

if TYPE_CHECKING:
    from lerobot.policies import PreTrainedPolicy

CAMERAS = ("observation.images.front", "observation.images.wrist")
STATE = "observation.state"
TASK = "Pick up the red cube and put it in the box."
PHOTOGRAPHS = ("astronaut.png", "chelsea.png", "coffee.png", "motorcycle_left.png", "rocket.jpg")
MORE_PHOTOGRAPHS = (
    *("motorcycle_right.png", "hubble_deep_field.jpg", "ihc.png", "retina.jpg", "grass.png", "gravel.png"),
    *("camera.png", "brick.png", "coins.png", "cell.png", "clock_motion.png", "moon.png", "page.png"),
    *("text.png", "microaneurysms.png"),
)
JOINTS = 6
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")

RESNET = "timm/resnet18.a1_in1k"
IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}

type Frame = dict[str, Any]
"""By LeRobot's keys. "history" has the frame before it."""
type Predict = Callable[[Frame], np.ndarray]
"""To actions [rows, joints]. Each runtime imports only what it needs, as `start` times that too."""


def save_checkpoint(
    folder: Path,
    mean: Sequence[float] = (0,) * JOINTS,
    std: Sequence[float] = (1,) * JOINTS,
    kind: str = "smolvla",
    **settings: object,
) -> None:
    from lerobot.configs import FeatureType, PolicyFeature
    from lerobot.policies import get_policy_class, make_policy_config, make_pre_post_processors

    has_resnets = kind in ("act", "diffusion")
    if kind == "smolvla":
        settings["load_vlm_weights"] = True
    if has_resnets:
        settings["pretrained_backbone_weights"] = None
    if kind == "multi_task_dit":
        clip = save_random_clip(folder.with_name(f"{folder.name}-clip"))
        settings |= dict.fromkeys(("vision_encoder_name", "text_encoder_name"), clip)
    cameras = dict.fromkeys(CAMERAS, PolicyFeature(FeatureType.VISUAL, (3, 480, 640)))
    config = make_policy_config(
        kind,
        device="cpu",
        input_features=cameras | {STATE: PolicyFeature(FeatureType.STATE, (JOINTS,))},
        output_features={"action": PolicyFeature(FeatureType.ACTION, (JOINTS,))},
        **settings,
    )
    torch.manual_seed(0)
    joints = {"mean": Tensor(mean), "std": Tensor(std)}
    joints |= {"min": joints["mean"] - 3 * joints["std"], "max": joints["mean"] + 3 * joints["std"]}
    pixels = {name: Tensor(values).view(3, 1, 1) for name, values in IMAGENET.items()}
    statistics = {STATE: joints, "action": joints} | dict.fromkeys(CAMERAS, pixels)
    policy = get_policy_class(kind)(config)
    if has_resnets:
        load_trained_resnets(policy)
    if kind == "multi_task_dit":  # whose blocks start with gates of zero, which would hide any error in them
        for weight in policy.parameters():
            if not weight.any():
                weight.data.normal_(std=0.02)
    for part in (policy, *make_pre_post_processors(config, dataset_stats=statistics)):
        part.save_pretrained(folder)


def save_random_clip(folder: Path) -> str:
    """Save a CLIP ViT-B/16, with a token for each letter. Its prompts are padded, so they cost the same."""
    from transformers import CLIPConfig, CLIPModel, CLIPTokenizer

    letters = [letter + end for letter in string.ascii_lowercase for end in ("", "</w>")]
    vocabulary = {token: index for index, token in enumerate([*letters, "<|startoftext|>", "<|endoftext|>"])}
    CLIPTokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder)
    ends = {"bos_token_id": len(letters), "eos_token_id": len(letters) + 1}
    CLIPModel(CLIPConfig(text_config=ends, vision_config={"patch_size": 16})).save_pretrained(folder)
    return str(folder.resolve())


def load_trained_resnets(policy: "PreTrainedPolicy") -> None:
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file
    from torchvision.models import resnet18

    trained = resnet18()
    trained.load_state_dict(load_file(hf_hub_download(RESNET, "model.safetensors")))
    for name, backbone in policy.named_modules():
        if name.endswith(".backbone"):
            for layer, source in zip(backbone.children(), trained.children(), strict=False):
                layer.load_state_dict(source.state_dict())


def observations(count: int) -> list[Frame]:
    from importlib.resources import files

    from PIL import Image

    rng = np.random.default_rng(0)

    def crop() -> np.ndarray:
        image = Image.open(str(files("skimage") / "data" / rng.choice(PHOTOGRAPHS))).convert("RGB")
        left, top, right, bottom = rng.uniform(0, 0.25, 4)
        box = left * image.width, top * image.height, (1 - right) * image.width, (1 - bottom) * image.height
        return np.array(image.resize((640, 480), box=box))

    def frame() -> Frame:
        return {key: crop() for key in CAMERAS} | {STATE: rng.normal(size=JOINTS).astype(np.float32)}

    return [frame() | {"history": [frame()]} for _ in range(count)]


class LeRobot:
    """A checkpoint between its processors, as LeRobot's own commands run it."""

    def __init__(
        self, folder: Path, change: Callable[["PreTrainedPolicy"], object] = lambda policy: None
    ) -> None:
        from lerobot.policies import get_policy_class, make_pre_post_processors

        self.policy = policy = get_policy_class(type_of(folder)).from_pretrained(folder).to(DEVICE)
        policy.config.device = DEVICE.type
        on_device = {"device_processor": {"device": DEVICE.type}}
        self.before, self.after = make_pre_post_processors(
            policy.config, str(folder), preprocessor_overrides=on_device
        )
        change(policy)

    @torch.inference_mode()
    def __call__(self, frame: Frame) -> np.ndarray:
        policy = self.policy
        if policy.config.n_obs_steps == 1:
            return self.to_robot(policy.predict_action_chunk(self.batch(frame)))[0]
        policy.reset()
        policy._queues["action"].append(torch.empty(0))  # with an action in hand, it only notes the frame
        policy.select_action(self.batch(frame["history"][0]))
        first = policy.select_action(self.batch(frame))
        return self.to_robot(torch.stack([first, *policy._queues["action"]], dim=1))[0]

    def batch(self, frame: Frame) -> dict[str, Any]:
        from lerobot.policies import prepare_observation_for_inference

        present = {key: frame[key] for key in (*CAMERAS, STATE)}
        return self.before(prepare_observation_for_inference(present, DEVICE, TASK))

    def to_robot(self, actions: Tensor) -> np.ndarray:
        return self.after(actions).float().cpu().numpy()


def type_of(folder: Path) -> str:
    return json.loads((folder / "config.json").read_bytes())["type"]


class OnOpenVino(torch.nn.Module):
    """Stands in for a module, which it converts for the shapes of its first call."""

    def __init__(self, module: torch.nn.Module, precision: str | None = None) -> None:
        """With no `precision`, OpenVINO picks its own."""
        super().__init__()
        self.module = module.eval().requires_grad_(False)
        self.is_int8 = precision == "int8"
        self.settings = {"PERFORMANCE_HINT": "LATENCY"}
        if precision and not self.is_int8:
            self.settings["INFERENCE_PRECISION_HINT"] = precision
        self.compiled = None

    def forward(self, *arguments: Tensor, **named: Tensor) -> Tensor:
        import openvino

        inputs = [*arguments, *named.values()]
        if self.compiled is None:
            with torch.inference_mode(False), torch.no_grad():
                examples = tuple(value.clone() for value in inputs)
                traced = torch.jit.trace(self.module, examples, check_trace=False)
                model = openvino.convert_model(
                    traced, example_input=examples, input=[x.shape for x in inputs]
                )
            if self.is_int8:
                import nncf

                # Like ours, this needs no calibration data, and rounds the activations at run time.
                model = nncf.compress_weights(model, mode=nncf.CompressWeightsMode.INT8_ASYM)
            self.compiled = openvino.compile_model(model, "CPU", self.settings)
            precision = self.compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()
            print(f"OpenVINO {openvino.__version__} computes in {precision}.")
        return torch.from_numpy(self.compiled([value.numpy() for value in inputs])[0])


def act_on_openvino(policy: "PreTrainedPolicy", precision: str | None) -> None:
    class Act(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = policy.model

        def forward(self, state: Tensor, *images: Tensor) -> Tensor:
            return self.model({STATE: state, "observation.images": list(images)})[0]

    converted = OnOpenVino(Act(), precision)
    policy.predict_action_chunk = lambda batch: converted(*(batch[key] for key in (STATE, *CAMERAS)))


def diffusion_on_openvino(policy: "PreTrainedPolicy", precision: str | None) -> None:
    model = policy.diffusion
    model.unet = OnOpenVino(model.unet, precision)
    model.rgb_encoder = torch.nn.ModuleList(OnOpenVino(encoder, precision) for encoder in model.rgb_encoder)


def smolvla_on_openvino(policy: "PreTrainedPolicy", precision: str | None) -> None:
    """Convert LeRobot's whole sampler as one model."""
    flow = policy.float().model

    class Sampler(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.flow = flow

        def forward(
            self, images: Tensor, words: Tensor, is_word: Tensor, state: Tensor, noise: Tensor
        ) -> Tensor:
            present = [torch.ones(1, dtype=torch.bool)] * len(CAMERAS)
            return type(flow).sample_actions(flow, list(images), present, words, is_word, state, noise=noise)

    converted = OnOpenVino(Sampler(), precision)

    def sample_actions(images: list[Tensor], _: object, *others: Tensor, noise: None) -> Tensor:
        shape = 1, policy.config.chunk_size, policy.config.max_action_dim
        return converted(torch.stack(images), *others, flow.sample_noise(shape, "cpu"))

    flow.sample_actions = sample_actions


ON_OPENVINO = {"smolvla": smolvla_on_openvino, "act": act_on_openvino, "diffusion": diffusion_on_openvino}


def openvino(folder: Path, precision: str | None = None) -> Predict:
    return LeRobot(folder, partial(ON_OPENVINO[type_of(folder)], precision=precision))


def compile_networks(policy: "PreTrainedPolicy") -> None:
    if policy.config.type == "smolvla":
        policy.model.sample_actions = torch.compile(
            policy.model.sample_actions, mode=policy.config.compile_mode
        )
    elif policy.config.type == "diffusion":
        policy.diffusion.unet = torch.compile(policy.diffusion.unet, mode=policy.config.compile_mode)
    else:
        policy.model = torch.compile(policy.model, mode="reduce-overhead")


class EmulatedTf32(TorchFunctionMode):
    """Rounds both factors of each matmul and convolution to the nearest TF32 value, as an NVIDIA GPU does."""

    OPERATIONS = (
        functional.linear,
        functional.conv1d,
        functional.conv2d,
        functional.conv_transpose1d,
        torch.bmm,
    )

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), named: Any = None) -> Any:
        if function is functional.multi_head_attention_forward:
            with self:
                return redispatch_function(function, types, arguments, named)
        if function in self.OPERATIONS:
            rounded = ((factor.view(torch.int32) + 0x1000).bitwise_and_(-0x2000) for factor in arguments[:2])
            arguments = (*(bits.view(torch.float32) for bits in rounded), *arguments[2:])
        return function(*arguments, **named or {})


def load_policy(folder: Path, to_first_rows: bool = False, **settings: Any) -> Predict:
    import vlachunk

    policy = vlachunk.load_policy(folder, device=DEVICE.type, **settings)
    if to_first_rows:
        return lambda frame: next(policy.stream(frame, TASK)).actions
    return lambda frame: policy.predict(frame, TASK).actions


def accelerate(folder: Path) -> Predict:
    import vlachunk

    return LeRobot(folder, vlachunk.accelerate)


FLOAT32 = "LeRobot, float32"
BFLOAT16 = "LeRobot, bfloat16"
TF32 = "LeRobot, emulated TF32"
OURS = ("load_policy", "accelerate")
OURS_IN_FLOAT32 = "load_policy, float32"
RIVAL = "OpenVINO" if DEVICE.type == "cpu" else "torch.compile"
RUNTIMES: dict[str, Callable[[Path], Predict]] = {
    FLOAT32: partial(LeRobot, change=torch.nn.Module.float),
    BFLOAT16: LeRobot,
    "OpenVINO": openvino,
    "OpenVINO, float32": partial(openvino, precision="f32"),
    "OpenVINO, int8 (lossy)": partial(openvino, precision="int8"),
    "load_policy, int8 (lossy)": partial(load_policy, dtype="int8"),
    "torch.compile": partial(LeRobot, change=compile_networks),
    "load_policy": load_policy,
    OURS_IN_FLOAT32: partial(load_policy, dtype="float32"),
    "load_policy, no speculation": partial(load_policy, depth=0),
    "load_policy, first 8 actions": partial(load_policy, to_first_rows=True),
    "accelerate": accelerate,
}
MORE_RUNTIMES = {  # that `speed` times for each type
    "smolvla": (RIVAL, "load_policy, first 8 actions"),
    "act": (RIVAL, OURS_IN_FLOAT32),
    "diffusion": (RIVAL, OURS_IN_FLOAT32, "load_policy, no speculation"),
}


def has_bfloat16() -> bool:
    """Without instructions for it, bfloat16 is several times slower, and OpenVINO picks float32."""
    from vlachunk.models.devices import has_fast_bfloat16

    return has_fast_bfloat16(DEVICE)


def baselines(folder: Path) -> list[str]:
    return [FLOAT32, BFLOAT16] if type_of(folder) == "smolvla" and has_bfloat16() else [FLOAT32]


def seeded(predict: Predict, frame: Frame, seed: int) -> np.ndarray:
    torch.manual_seed(seed)
    return predict(frame)


def distances(chunks: list[np.ndarray], expected: list[np.ndarray]) -> np.ndarray:
    """Each chunk's root mean square error, as a share of its size."""
    pairs = ((chunk, whole[: len(chunk)]) for chunk, whole in zip(chunks, expected, strict=True))
    return np.array([np.linalg.norm(chunk - right) / np.linalg.norm(right) for chunk, right in pairs])


def compare_speed(folder: Path, count: int, with_rivals: bool, in_int8: bool = False) -> Iterator[str]:
    from vlachunk.bench.timer import time_calls

    others = [*OURS, *(MORE_RUNTIMES.get(type_of(folder), ()) if with_rivals else ())]
    if "OpenVINO" in others and has_bfloat16():
        others.append("OpenVINO, float32")
    if in_int8:
        others = ["OpenVINO", "load_policy", *(name for name in RUNTIMES if "int8" in name)]
    modes = {name: partial(seeded, RUNTIMES[name](folder)) for name in (*baselines(folder), *others)}
    calls = [(frame, seed) for seed, frame in enumerate(observations(count))]
    timings = time_calls(modes, calls, seed=0, warm_ups=1 if DEVICE.type == "cpu" else 3)
    times_ms = {name: np.array(timing.ms) for name, timing in timings.items()}
    references = {"LeRobot": min((times_ms[name] for name in baselines(folder)), key=np.median)}
    references |= {name: times_ms[name] for name in (RIVAL, "load_policy") if name in others}
    yield f"| | ms | {' | '.join(f'Against {name}' for name in references)} | Distance from float32 |"
    for name, ms in times_ms.items():
        ratios = (np.median(other / ms) for other in references.values())
        distance = distances(timings[name].results, timings[FLOAT32].results).max()
        cells = name, f"{np.median(ms):.1f}", *(f"{ratio:.2f}x" for ratio in ratios), f"{distance:.1e}"
        yield f"| {' | '.join(cells)} |"


@torch.inference_mode()
def lerobots_chunks(lerobot: LeRobot, frames: list[Frame]) -> list[np.ndarray]:
    """Return each frame's chunk from its own seed. Diffusion is so slow that its steps share one batch."""
    if lerobot.policy.config.type != "diffusion":
        return [seeded(lerobot, frame, seed) for seed, frame in enumerate(frames)]
    model = lerobot.policy.diffusion
    generators = [torch.Generator(DEVICE).manual_seed(seed) for seed in range(len(frames))]
    conditions = []
    for frame in frames:
        batches = [lerobot.batch(moment) for moment in (*frame["history"], frame)]
        images = torch.stack([torch.stack([batch[key] for key in CAMERAS], 1) for batch in batches], 1)
        state = torch.stack([batch[STATE] for batch in batches], 1)
        conditions.append(model._prepare_global_conditioning({STATE: state, "observation.images": images}))
    shape = 1, lerobot.policy.config.horizon, JOINTS
    noise = torch.cat([torch.randn(shape, generator=generator, device=DEVICE) for generator in generators])
    denoised = model.conditional_sample(len(frames), torch.cat(conditions), generators, noise)
    first = lerobot.policy.config.n_obs_steps - 1
    return list(lerobot.to_robot(denoised[:, first : first + lerobot.policy.config.n_action_steps]))


def compare_precision(folder: Path, count: int) -> Iterator[str]:
    torch.backends.cuda.matmul.fp32_precision = "ieee"  # or float32 would be no reference
    frames = observations(count)
    is_float32 = type_of(folder) != "smolvla"
    chunks = {FLOAT32: lerobots_chunks(RUNTIMES[FLOAT32](folder), frames)}
    if is_float32:
        reference = LeRobot(folder)
        with EmulatedTf32():
            chunks[TF32] = lerobots_chunks(reference, frames)
    for name in ("load_policy", OURS_IN_FLOAT32) if is_float32 else (BFLOAT16, *OURS):
        predict = RUNTIMES[name](folder)
        chunks[name] = [seeded(predict, frame, seed) for seed, frame in enumerate(frames)]
    expected = chunks.pop(FLOAT32)
    yield "| Distance from float32 | Least | Median | Most |"
    for name, made in chunks.items():
        cells = (f"{quantile:.1e}" for quantile in np.quantile(distances(made, expected), [0, 0.5, 1]))
        yield f"| {name} | {' | '.join(cells)} |"


@torch.inference_mode()
def compare_image_tokens(folder: Path, count: int) -> Iterator[str]:
    """Without VNNI, set VLACHUNK_FORCE_INT8=1, which gives the same sums slowly."""
    from importlib.resources import files

    from PIL import Image

    import vlachunk
    from vlachunk.bench.int8_cost import with_camera_noise

    towers = {
        dtype: vlachunk.load_policy(folder, device="cpu", dtype=dtype).session.model.engine.network.vision
        for dtype in ("float32", None, "int8")
    }
    exact = towers.pop("float32")
    rng = np.random.default_rng(0)

    def resized(image: np.ndarray) -> Tensor:
        return exact.letterbox(torch.from_numpy(image).permute(2, 0, 1)[None])

    paths = [str(files("skimage") / "data" / name) for name in (*PHOTOGRAPHS, *MORE_PHOTOGRAPHS)[:count]]
    images = [np.array(Image.open(path).convert("RGB").resize((640, 480))) for path in paths]
    expected = [exact([resized(image)]).numpy() for image in images]
    tokens = {tower.backend.name: [tower([resized(image)]) for image in images] for tower in towers.values()}
    tokens["One grey level of noise, at the camera"] = [
        exact([resized(with_camera_noise(image, rng))]) for image in images
    ]
    yield "| Error in the image tokens | Least | Median | Mean | Most |"
    for name, made in tokens.items():
        errors = distances([values.numpy() for values in made], expected)
        cells = (f"{measure(errors):.2%}" for measure in (np.min, np.median, np.mean, np.max))
        yield f"| {name} | {' | '.join(cells)} |"


def compare_with_floor(folder: Path, count: int) -> Iterator[str]:
    """Time a chunk in turns with as many multiplications in the kernels' best shape."""
    from unittest.mock import patch

    from vlachunk.bench.timer import time_calls
    from vlachunk.models.kernels.backend import LayerWeights
    from vlachunk.models.kernels.choice import choose_backend
    from vlachunk.models.kernels.integers import IntegerBackend, IntegerLinear

    predict = load_policy(folder)
    frames = observations(count)
    with (
        patch.object(
            IntegerLinear, "multiply", autospec=True, side_effect=IntegerLinear.multiply
        ) as multiply,
        patch.object(IntegerBackend, "attend", autospec=True, side_effect=IntegerBackend.attend) as attend,
    ):
        predict(frames[0])
    products = sum(
        call[0][0].columns * call[0][0].depth * call[0][1].shape[1] for call in multiply.call_args_list
    )
    products += sum(2 * call[0][1].numel() * call[0][2].shape[2] for call in attend.call_args_list)

    backend = choose_backend(DEVICE, torch.float32, None)
    rows, width = 1536, 1024
    linear = backend.linear(LayerWeights([torch.randn(width, width)], None, rows))
    operand = linear.operand(torch.randn(rows, width)).clone()
    repeats = round(products / (rows * width**2))

    def matmuls(_: Frame) -> None:
        for _ in range(repeats):
            backend.project(linear, operand)

    timings = time_calls(
        {"chunk": predict, "matmuls": matmuls}, [(frame,) for frame in frames], 0, warm_ups=1
    )
    chunk_ms, matmuls_ms = (np.array(timing.ms) for timing in timings.values())
    yield f"A chunk is {2 * products / 1e9:.0f} GFLOP, and takes {np.median(chunk_ms):.0f} ms."
    floor_ms = np.median(matmuls_ms)
    yield f"At the peak of {2e-6 * products / floor_ms:.0f} GOP/s, that is {floor_ms:.0f} ms."
    yield f"The ratio is {np.median(chunk_ms / matmuls_ms):.2f}."


def compare_speculation(folder: Path, count: int, trained: str = "pusht") -> Iterator[str]:
    """An untrained U-Net says nothing of acceptance, so it repeats the passes of a trained, small one."""
    import gymnasium as gym

    import vlachunk
    from vlachunk.bench.timer import time_calls

    model = vlachunk.load_policy(folder, device=DEVICE.type).session.model
    stages = model.target.stages
    frames = observations(count)
    zeros = torch.zeros(1, model.config.horizon, JOINTS)
    cost_s = model.target.sampler.measured_cost(stages.encode(model.batch(frames[0], TASK)), zeros.numpy())
    with gym.make("gym_pusht:gym_pusht/PushT-v0", obs_type="environment_state_agent_pos") as env:
        starts = [env.reset(seed=1000 + seed)[0] for seed in range(count)]
    windows = {}
    for depth in (0, 8, "dynamic"):
        small = vlachunk.load_policy(trained, device=DEVICE.type, depth=depth)
        rows = small.session.model.config.horizon
        small.assume_cost(lambda scored, rows=rows: cost_s(scored // rows))
        chunks = [seeded(small.predict, start, seed) for seed, start in enumerate(starts)]
        windows[depth] = [[work.size // rows for work in chunk.listed_work[1:]] for chunk in chunks]

    def repeat_passes(depth: int | str, index: int) -> None:
        context = stages.encode(model.batch(frames[index], TASK))
        for window in windows[depth][index]:
            stages.denoise(context, torch.randn(window, *zeros.shape[1:]), torch.zeros(window)).cpu()

    modes = {depth: partial(repeat_passes, depth) for depth in windows}
    timings = time_calls(modes, [(index,) for index in range(count)], seed=0, warm_ups=1)
    yield "| depth | Passes | ms | Against depth 0 |"
    for depth, timing in timings.items():
        passes = np.mean(list(map(len, windows[depth])))
        speed_up = np.median(np.divide(timings[0].ms, timing.ms))
        yield f"| {depth} | {passes:.1f} | {np.median(timing.ms):.0f} | {speed_up:.2f}x |"


def compare_starts(folder: Path, count: int) -> Iterator[str]:
    from vlachunk.bench.timer import interleave

    def peaks_gb(name: str) -> Iterator[float]:
        for _ in range(count + 1):  # the first fills the caches
            command = [sys.executable, __file__, "one-chunk", f"--policy={folder}", f"--runtime={name}"]
            status = subprocess.run(command, check=True, capture_output=True, text=True).stdout
            yield int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) * 1024 / 1e9

    names = [*baselines(folder), *OURS]
    yield "| | First start, s | Peak, GB | Later starts, s | Peak, GB |"
    for name, runs in interleave({name: peaks_gb(name) for name in names}, random.Random(0)).items():
        first = f"{runs.ms[0] / 1000:.1f} | {runs.results[0]:.2f}"
        yield f"| {name} | {first} | {np.median(runs.ms[1:]) / 1000:.1f} | {max(runs.results[1:]):.2f} |"


FIRST_EXPORTED_CHUNK = """
import sys, vlachunk
policy = vlachunk.load_policy(sys.argv[1], device="cpu")
policy.predict(policy.spec.dummy_observation(), "Go.")
"""


def compare_export(folder: Path, count: int) -> Iterator[str]:
    """The export is made beside the checkpoint, and is given LeRobot's noise."""
    from unittest.mock import patch

    from vlachunk.bench.timer import time_calls

    exported = folder.with_name(f"{folder.name}-exported")
    if not exported.exists():
        export = ["export", f"--policy={folder}", f"--out={exported}"]
        subprocess.run([sys.executable, "-m", "vlachunk", *export], check=True)

    def torchs_noise(shape: tuple[int, ...]) -> np.ndarray:
        return np.stack([torch.randn(shape[1:]).numpy() for _ in range(shape[0])])

    modes = {FLOAT32: RUNTIMES[FLOAT32](folder), "Exported": load_policy(exported)}
    calls = [(frame, seed) for seed, frame in enumerate(observations(count))]
    with patch("numpy.random.standard_normal", torchs_noise):
        seeded_modes = {name: partial(seeded, predict) for name, predict in modes.items()}
        timings = time_calls(seeded_modes, calls, seed=0, warm_ups=1)
    del modes, seeded_modes
    commands = {
        FLOAT32: [__file__, "one-chunk", f"--policy={folder}", f"--runtime={FLOAT32}"],
        "Exported": ["-c", FIRST_EXPORTED_CHUNK, exported],
    }
    starters = {
        name: partial(subprocess.run, [sys.executable, *command], check=True, capture_output=True)
        for name, command in commands.items()
    }
    starts = time_calls(starters, [()] * 2, seed=0, warm_ups=1)
    yield "| | ms | Against LeRobot | Distance | A new process to its first chunk, s |"
    for name, timing in timings.items():
        speed_up = np.median(timings[FLOAT32].ms) / np.median(timing.ms)
        distance = distances(timing.results, timings[FLOAT32].results).max()
        start_s = np.median(starts[name].ms) / 1000
        yield f"| {name} | {np.median(timing.ms):.0f} | {speed_up:.2f}x | {distance:.1e} | {start_s:.1f} |"


COMPARISONS = {  # each with its usual number of turns
    "speed": (partial(compare_speed, with_rivals=True), 11),
    "ours": (partial(compare_speed, with_rivals=False), 11),
    "int8": (partial(compare_speed, with_rivals=True, in_int8=True), 11),
    "tokens": (compare_image_tokens, 20),
    "floor": (compare_with_floor, 11),
    "precision": (compare_precision, 20),
    "speculation": (compare_speculation, 7),
    "start": (compare_starts, 5),
    "export": (compare_export, 11),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=[*COMPARISONS, "one-chunk"])
    parser.add_argument(
        "--type", default="smolvla", help="of the checkpoint to make, such as act or diffusion"
    )
    parser.add_argument("--settings", type=json.loads, default={}, help="JSON, for that checkpoint's config")
    parser.add_argument("--policy", type=Path, help="made if missing (default: outputs/TYPE-full)")
    parser.add_argument("--turns", type=int, help="observations, or starts")
    parser.add_argument("--runtime", choices=RUNTIMES, default="load_policy", help="for one-chunk")
    options = parser.parse_args()
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    options.policy = options.policy or Path(f"outputs/{options.type}-full")
    if not options.policy.exists():
        save_checkpoint(options.policy, kind=options.type, **options.settings)
    if options.what == "one-chunk":
        RUNTIMES[options.runtime](options.policy)(*observations(1))
        print(Path("/proc/self/status").read_text())
        return

    from vlachunk.bench.timer import describe_machine
    from vlachunk.models.kernels.choice import choose_backend

    compare, turns = COMPARISONS[options.what]
    lines = list(compare(options.policy, options.turns or turns))
    kernels = choose_backend(DEVICE, torch.bfloat16, None).name
    print(f"\n{describe_machine(DEVICE)}, kernels: {kernels}", *lines, sep="\n")


if __name__ == "__main__":
    main()
