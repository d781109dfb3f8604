"""As many of LeRobot's policy types as can be built offline, tiny and random, with backbones to match."""

import string
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
import transformers as hf
from fakes import TICK_S
from lerobot.configs import FeatureType, PolicyFeature
from lerobot.policies import get_policy_class, make_policy_config, make_pre_post_processors
from tiny_flow import _letters, _pi, _smolvla, tiny_pi
from tiny_token_policies import tiny_paligemma

from vlachunk import Executor, Safety
from vlachunk.control.clocks import VirtualClock

JOINTS, SIDE, ROWS, OBJECTS = 3, 64, 8, 4
IMAGE, STATE, ENVIRONMENT = "observation.images.top", "observation.state", "observation.environment_state"
TASK = "pick it up"
FREE = Safety(refuse_untrained_state=False, max_step=np.inf, return_to_start=False)
_CHUNKS = {"chunk_size": ROWS, "n_action_steps": 6}
_NARROW = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
_QWEN_MARKS = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
_CHAT = (
    "{% for message in messages %}{% for part in message['content'] %}{% if part['type'] == 'image' %}"
    "<|vision_start|><|image_pad|><|vision_end|>{% else %}{{ part['text'] }}{% endif %}"
    "{% endfor %}{% endfor %}"
)


@contextmanager
def tiny_backbones():
    with ExitStack() as stack:
        stack.enter_context(tiny_pi())
        stack.enter_context(tiny_paligemma())
        yield


def _clip(work):
    letters = [letter + end for letter in string.ascii_lowercase for end in ("", "</w>")]
    vocabulary = {token: at for at, token in enumerate([*letters, "<|startoftext|>", "<|endoftext|>"])}
    hf.CLIPTokenizer(vocab=vocabulary, merges=[]).save_pretrained(work)
    words = {"vocab_size": 54, "bos_token_id": 52, "eos_token_id": 53, "pad_token_id": 53}
    config = hf.CLIPConfig(text_config=_NARROW | words, vision_config=_NARROW | {"image_size": SIDE})
    hf.CLIPModel(config).save_pretrained(work)
    return str(work)


def _qwen(work, family, rope, vision, videos, **pixels):
    tokenizer = _letters(additional_special_tokens=_QWEN_MARKS)
    names = "image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id"
    marks = dict(zip(names, tokenizer.convert_tokens_to_ids(_QWEN_MARKS), strict=True))
    text = _NARROW | {"vocab_size": 256, "num_key_value_heads": 2, "hidden_size": 32, "head_dim": 16}
    text |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": rope}}
    text |= {"bos_token_id": 0, "eos_token_id": 0}
    vision |= {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = getattr(hf, f"{family}Config")(text_config=text, vision_config=vision, **marks)
    getattr(hf, f"{family}ForConditionalGeneration")(config).save_pretrained(work)
    parts = {"image_processor": hf.Qwen2VLImageProcessor(**pixels), "video_processor": videos}
    getattr(hf, f"{family}Processor")(tokenizer=tokenizer, chat_template=_CHAT, **parts).save_pretrained(work)
    return str(work)


def _intern(work):
    tokenizer = _letters(additional_special_tokens=["<IMG_CONTEXT>", "<img>", "</img>"])
    tokenizer.save_pretrained(work)
    config = hf.InternVLConfig(
        text_config=_NARROW | {"model_type": "qwen2", "vocab_size": 128, "num_key_value_heads": 2},
        vision_config=_NARROW | {"image_size": 56},
        image_seq_length=4,
        image_token_id=tokenizer.convert_tokens_to_ids("<IMG_CONTEXT>"),
    )
    hf.InternVLModel(config).save_pretrained(work)
    return str(work)


def _florence(work):
    _letters().save_pretrained(work)
    vision = {"embed_dim": [8] * 4, "num_heads": [1] * 4, "num_groups": [1] * 4, "depths": [1] * 4}
    text = {"d_model": 16, "vocab_size": 128}
    for side in ("encoder", "decoder"):
        text |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 16}
    config = {"vision_config": vision | {"projection_dim": 16}, "text_config": text}
    return {"florence_config": config, "tokenizer_name": str(work)}


_NO_DOWNLOAD = {"pretrained_backbone_weights": None}
SETTINGS = {  # each from a folder for its backbone
    "act": lambda _: (
        _CHUNKS
        | _NO_DOWNLOAD
        | {"dim_model": 32, "n_heads": 2, "dim_feedforward": 32, "n_encoder_layers": 1, "use_vae": False}
    ),
    "diffusion": lambda _: (
        _NO_DOWNLOAD
        | {
            "horizon": ROWS,
            "n_action_steps": 4,
            "n_obs_steps": 3,
            "down_dims": (16, 32),
            "num_inference_steps": 4,
        }
    ),
    "vqbet": lambda _: (
        _NO_DOWNLOAD
        | {"action_chunk_size": 4, "crop_shape": (56, 56), "gpt_n_layer": 1, "gpt_n_head": 2}
        | dict.fromkeys(("gpt_input_dim", "gpt_output_dim", "gpt_hidden_dim", "vqvae_embedding_dim"), 16)
    ),
    "tdmpc": lambda _: {"mlp_dim": 16, "n_gaussian_samples": 16, "n_pi_samples": 4, "n_elites": 4},
    "gaussian_actor": lambda _: {"latent_dim": 16},
    "multi_task_dit": lambda work: (
        {"horizon": ROWS, "n_action_steps": 4, "num_inference_steps": 2}
        | {"hidden_dim": 16, "num_layers": 1, "num_heads": 2, "image_crop_shape": (SIDE, SIDE)}
        | dict.fromkeys(("vision_encoder_name", "text_encoder_name"), _clip(work / "clip"))
    ),
    "smolvla": lambda work: _CHUNKS | _smolvla(work) | {"dtype": torch.float32},
    "pi0": lambda work: _CHUNKS | _pi(work),
    "pi05": lambda work: _CHUNKS | _pi(work),
    "fineart_vla": lambda work: _CHUNKS | _pi(work) | {"enable_fast_action_loss": False},
    "xvla": lambda work: (
        _CHUNKS
        | _florence(work)
        | {"hidden_size": 16, "depth": 1, "num_heads": 2, "action_mode": "auto", "num_denoising_steps": 2}
    ),
    "eo1": lambda work: (
        _CHUNKS
        | {"num_denoise_steps": 4, "dtype": torch.float32}
        | {
            "vlm_base": _qwen(
                work, "Qwen2_5_VL", [2, 3, 3], {"fullatt_block_indexes": [0]}, hf.Qwen2VLVideoProcessor()
            )
        }
    ),
    "vla_jepa": lambda work: (
        _CHUNKS
        | {
            "enable_world_model": False,
            "dtype": torch.float32,
            "action_hidden_size": 16,
            "action_num_layers": 2,
        }
        | {"action_num_heads": 2, "action_attention_head_dim": 8}
        | {
            "qwen_model_name": _qwen(
                work,
                "Qwen3VL",
                [4, 2, 2],
                {"deepstack_visual_indexes": [0]},
                hf.Qwen3VLVideoProcessor(),
                patch_size=16,
            )
        }
    ),
    "evo1": lambda work: (
        _CHUNKS
        | {
            "vlm_model_name": _intern(work),
            "image_resolution": (56, 56),
            "dtype": torch.float32,
            "use_amp": False,
        }
        | dict.fromkeys(("embed_dim", "hidden_dim", "state_hidden_dim"), 16)
        | {"num_heads": 2, "num_layers": 1, "num_inference_timesteps": 4, "use_flash_attn": False}
    ),
}


_INPUTS = {"vqbet": (IMAGE, STATE), "tdmpc": (STATE, ENVIRONMENT)}


def save_type(folder, kind, inputs=None, **settings):
    """Its dataset had a simulator's state too, which only some types read. Actions are near -1 to 1."""
    features = {
        IMAGE: PolicyFeature(FeatureType.VISUAL, (3, SIDE, SIDE)),
        STATE: PolicyFeature(FeatureType.STATE, (JOINTS,)),
        ENVIRONMENT: PolicyFeature(FeatureType.ENV, (OBJECTS,)),
        "observation.effort": PolicyFeature(FeatureType.STATE, (JOINTS,)),
    }
    action = {"action": PolicyFeature(FeatureType.ACTION, (JOINTS,))}
    torch.manual_seed(0)
    settings = SETTINGS[kind](folder.with_name(f"{folder.name}-backbone")) | settings
    inputs = inputs or _INPUTS.get(kind, (IMAGE, STATE, ENVIRONMENT))
    listed = {key: features[key] for key in inputs}
    config = make_policy_config(kind, device="cpu", input_features=listed, output_features=action, **settings)
    policy = get_policy_class(kind)(config)
    if kind == "vqbet":  # as after its first stage of training
        policy.vqbet.action_head.vqvae_model.discretized.fill_(True)
        policy.vqbet.action_head.vqvae_model.vq_layer.freeze_codebook.fill_(True)
    for weight in policy.parameters():  # some start with an output layer of zeros
        weight.data.add_(0.02 * torch.randn_like(weight))
    ends = {"mean": 0.1, "std": 0.5, "min": -1.5, "max": 1.25, "q01": -1.25, "q99": 1.0}
    statistics = {
        key: {
            name: torch.full((3, 1, 1) if key == IMAGE else feature.shape, value)
            for name, value in ends.items()
        }
        for key, feature in (features | action).items()
    }
    for part in (policy, *make_pre_post_processors(config, dataset_stats=statistics)):
        part.save_pretrained(folder)
    return folder


def observe(tick):
    rng = np.random.default_rng(tick)
    return {
        "pixels": {"top": rng.integers(256, size=(SIDE, SIDE, 3), dtype=np.uint8)},
        "agent_pos": rng.uniform(-1, 1, JOINTS).astype(np.float32),
        "environment_state": rng.uniform(-1, 1, OBJECTS).astype(np.float32),
    }


class Replay:
    """A robot that reports these observations, one a tick, whatever it is sent."""

    is_connected = is_simulated = True

    def __init__(self, observations, clock):
        self.observations, self.clock = observations, clock
        keys = [f"joint_{index}.pos" for index in range(len(observations[0]["agent_pos"]))]
        self.action_features = dict.fromkeys(keys, float)
        self.observation_features = {
            key: np.shape(value) or float for key, value in self.get_observation().items()
        }

    def get_observation(self):
        seen = dict(self.observations[round(self.clock.now() / TICK_S)])
        joints = dict(zip(self.action_features, seen.pop("agent_pos").tolist(), strict=True))
        return joints | seen.pop("pixels") | seen

    def send_action(self, action):
        return action


def ours(policy, observations, task=TASK, mode="sync", latency_s=0.0):
    clock, ticks = VirtualClock(lambda chunk: latency_s), []

    def is_over():
        if not ticks:
            torch.manual_seed(1)
        return len(ticks) == len(observations)

    with Executor(policy, Replay(observations, clock), clock=clock, mode=mode, safety=FREE) as executor:
        executor.run(task, until=is_over, on_tick=ticks.append)
    return ticks
