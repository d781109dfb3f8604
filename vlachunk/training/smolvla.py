"""Train a small SmolVLA from random weights, and write it as LeRobot does. Nothing is downloaded.

There are two stages, as regressing the chunk teaches it to see far sooner than the flow's own loss does.
"""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from lerobot.configs import FeatureType, PolicyFeature
from lerobot.policies import make_policy_config, make_pre_post_processors
from lerobot.policies.common.vla_utils import make_att_2d_masks
from lerobot.policies.smolvla.modeling_smolvla import SmolVLAPolicy, VLAFlowMatching
from tokenizers import ByteLevelBPETokenizer
from torch import Tensor, nn
from torch.nn.functional import conv2d, mse_loss, smooth_l1_loss
from transformers import PreTrainedTokenizerFast, SmolVLMConfig, SmolVLMProcessor
from transformers.models.smolvlm import SmolVLMImageProcessor, SmolVLMVideoProcessor

from vlachunk.errors import InputError, require_choice
from vlachunk.files import Fields, atomic_folder, write_json
from vlachunk.policies.lerobot.folder import DATASET_FILE, VLM_FOLDER
from vlachunk.training.dataset import Dataset, DatasetSource, spans, spread
from vlachunk.training.fit import fit
from vlachunk.training.recipe import SmolVlaRecipe, SmolVlaSize, Tower
from vlachunk.training.stages import MIN_STD
from vlachunk.training.store import Columns, Store, build_store, process_group
from vlachunk.types import ACTION, IMAGE_PREFIX, STATE

_FRAMES_A_SHARD = 256
_VIEWS_FOR_THE_MEAN = 1024
_SIDE_LOSS_WEIGHT = 0.5
_CONTRAST = 4.0  # what differs from the mean view is faint
_ROW_SHARES = (0.25, 0.5, 1.0)  # the expert is causal, so a chunk's first rows can be learnt alone
_MAX_WORDS = 1024
_PADDING = "<pad>"
_MARKERS = {name: f"<{name}>" for name in ("fake_image_token", "global_image_token", "image_token")}
_SHORTEST_PERIOD = 0.1  # of the time's sinusoids. A small expert learns sooner without the fastest


def train_smolvla(recipe: SmolVlaRecipe, source: DatasetSource, out: Path, device: torch.device) -> None:
    size = recipe.policy
    settings = recipe.train
    with process_group(out, device) as group, TemporaryDirectory() as vlm:
        dataset = Dataset(source, size.chunk_steps)
        write_vlm(Path(vlm), size, dataset)
        torch.manual_seed(settings.seed)
        policy = blank_policy(Path(vlm), size, dataset)
        sample = dataset.sample
        flow = policy.model.to(group.device)
        actions = sample.chunks.reshape(-1, len(dataset.joints))
        scales = {STATE: _statistics(sample.states), ACTION: _statistics(actions)}

        def read(span: range) -> Columns:
            numbers = dataset.numbers(span)
            return {
                "view": np.stack([frame[size.camera] for frame in dataset.images(span)]),
                "state": _scaled(numbers.states, scales[STATE]),
                "chunk": _scaled(numbers.chunks, scales[ACTION]),
                "side_labels": _scaled(numbers.side_labels, _statistics(sample.side_labels)),
                "task": numbers.tasks,
            }

        shards = spans(dataset.count, _FRAMES_A_SHARD)
        run_key = f"{dataset.fingerprint} {size.model_dump_json()}"
        examples = build_store(group, "frames", run_key, shards, read)
        mean_view = signed(examples.take(spread(range(len(examples)), _VIEWS_FOR_THE_MEAN))["view"]).mean(0)
        tokenizer = flow.vlm_with_expert.processor.tokenizer
        text = tokenizer([f"{task}\n" for task in dataset.tasks], padding=True, return_tensors="pt")
        prompts = Prompts(flow, text.input_ids.to(group.device), text.attention_mask.bool().to(group.device))

        first = VisionStage(flow, prompts, examples, mean_view.to(group.device))
        run_key += f" {settings.seed}"
        fit(group, "encoder", first, first.loss, settings.encoder, settings.seed, run_key)
        run_key += settings.encoder.model_dump_json()
        features = build_store(group, "features", run_key, shards, first.features)
        second = FlowStage(flow, prompts, features)
        fit(group, "decoder", second, second.loss, settings.decoder, settings.seed, run_key)

        if group.is_main_process:
            first.absorb_mean_view()
            with atomic_folder(out) as staging:
                write_vlm(staging / VLM_FOLDER, size, dataset)
                _save(policy.cpu(), scales, dataset, staging, out / VLM_FOLDER)
            print(f"Wrote the policy to {out}. `vlachunk distill` adds a draft.")


def _save(
    policy: SmolVLAPolicy, scales: dict[str, dict[str, Tensor]], dataset: Dataset, folder: Path, vlm: Path
) -> None:
    for processor in make_pre_post_processors(policy.config, dataset_stats=scales):
        processor.save_pretrained(folder)
    policy.config.vlm_model_name = vlm.as_posix()
    policy.save_pretrained(folder)
    names = {STATE: dataset.state_names, ACTION: dataset.joints}
    features = {key: {"names": list(joints)} for key, joints in names.items()}
    write_json(folder / DATASET_FILE, {"format_version": 1, "fps": dataset.rate_hz, "features": features})


def _statistics(values: np.ndarray) -> dict[str, Tensor]:
    std = values.std(0).clip(MIN_STD)
    found = {"mean": values.mean(0), "std": std, "min": values.min(0), "max": values.max(0)}
    return {name: torch.from_numpy(statistic) for name, statistic in found.items()}


def _scaled(values: np.ndarray, statistics: dict[str, Tensor]) -> np.ndarray:
    return (values - statistics["mean"].numpy()) / statistics["std"].numpy()


class Prompts:
    """Each task's tokens, [tasks, words], and the forward passes that read them."""

    def __init__(self, flow: VLAFlowMatching, words: Tensor, is_word: Tensor) -> None:
        self._flow = flow
        self._words = words
        self._is_word = is_word

    def run(self, image_tokens: Tensor, rows: dict[str, Tensor], suffix: Tensor | None) -> list[Tensor]:
        """Return the outputs of the language model and of the expert, as SmolVLA's own `forward` does."""
        model, (batch, tokens, width) = self._flow.vlm_with_expert, image_tokens.shape
        words = model.embed_language_tokens(self._words[rows["task"]])
        state = self._flow.state_proj(rows["state"])[:, None]
        prefix = torch.cat([image_tokens * width**0.5, words * width**0.5, state], dim=1)
        causal = 1 + (0 if suffix is None else suffix.shape[1])
        always = self._is_word.new_ones(batch, tokens + causal)
        is_real = torch.cat([always[:, :tokens], self._is_word[rows["task"]], always[:, tokens:]], dim=1)
        starts_block = torch.arange(is_real.shape[1], device=prefix.device) >= is_real.shape[1] - causal
        mask = make_att_2d_masks(is_real, starts_block.expand(batch, -1))
        return model.forward(mask, is_real.cumsum(1) - 1, None, [prefix, suffix], use_cache=suffix is None)[0]


class VisionStage(nn.Module):
    """The first stage, which trains the vision tower and the language model through a temporary head."""

    def __init__(self, flow: VLAFlowMatching, prompts: Prompts, examples: Store, mean_view: Tensor) -> None:
        super().__init__()
        self._embed_image = flow.vlm_with_expert.embed_image  # the expert must not be among the parameters
        self._prompts = prompts
        self._examples = examples
        self._mean_view = mean_view
        self.vlm = flow.vlm_with_expert.get_vlm_model().requires_grad_()
        self.state_proj = flow.state_proj
        self.head = nn.Linear(flow.state_proj.out_features, self._labels(examples.take([0])).shape[1])
        self.to(mean_view.device)

    def loss(self, batch_size: int) -> Tensor:
        drawn = self._examples.draw(batch_size)
        rows = {name: column.to(self._mean_view.device) for name, column in drawn.items()}
        outputs, _ = self._prompts.run(self._embed_views(rows["view"]), rows, None)
        errors = smooth_l1_loss(self.head(outputs[:, -1]), self._labels(rows), reduction="none", beta=0.05)
        chunk, side = errors.tensor_split([rows["chunk"][0].numel()], dim=1)
        return chunk.mean() + _SIDE_LOSS_WEIGHT * side.sum() / max(1, side.numel())

    @torch.no_grad()
    def features(self, span: range) -> Columns:
        rows = self._examples.take(span)
        seen = self._embed_views(rows["view"].to(self._mean_view.device)).cpu()
        return {"image_tokens": seen.numpy()} | {key: rows[key].numpy() for key in ("state", "chunk", "task")}

    @torch.no_grad()
    def absorb_mean_view(self) -> None:
        """Fold the mean view into the weights, so that the tower takes frames as LeRobot gives them."""
        embeddings = self.vlm.vision_model.embeddings
        patches = embeddings.patch_embedding
        side = len(self._mean_view[0])
        patches.weight *= _CONTRAST
        seen = conv2d(self._mean_view[None], patches.weight, stride=patches.stride).flatten(2).mT
        # The patches' places in the table, as the tower itself looks them up.
        looked_up: list[Tensor] = []
        with embeddings.position_embedding.register_forward_pre_hook(lambda _, ids: looked_up.append(ids[0])):
            self._embed_image(self._mean_view[None])
        assert looked_up[0].unique().numel() == (side // patches.stride[0]) ** 2
        embeddings.position_embedding.weight[looked_up[0][0]] -= seen[0]

    def _embed_views(self, views: Tensor) -> Tensor:
        return self._embed_image((signed(views) - self._mean_view) * _CONTRAST)

    @staticmethod
    def _labels(rows: dict[str, Tensor]) -> Tensor:
        return torch.cat([rows["chunk"].flatten(1), rows["side_labels"]], dim=1)


class FlowStage(nn.Module):
    """The second stage, which trains the expert and the language model on stored image tokens."""

    def __init__(self, flow: VLAFlowMatching, prompts: Prompts, features: Store) -> None:
        super().__init__()
        self.flow = flow
        self._prompts = prompts
        self._features = features
        vlm = flow.vlm_with_expert.get_vlm_model()
        last = vlm.text_model.layers[-1]
        # The expert reads only the last layer's keys and values.
        unread = last.self_attn.q_proj, last.self_attn.o_proj, last.post_attention_layernorm, last.mlp
        head = vlm.text_model.norm, flow.vlm_with_expert.vlm.lm_head
        for part in (vlm.vision_model, vlm.connector, *unread, *head):
            part.requires_grad_(False)

    def loss(self, batch_size: int) -> Tensor:
        device = self.flow.state_proj.weight.device
        rows = {name: column.to(device) for name, column in self._features.draw(batch_size).items()}
        share = _ROW_SHARES[int(torch.randint(len(_ROW_SHARES), ()))]
        actions = rows["chunk"][:, : max(1, int(share * rows["chunk"].shape[1]))]
        noise = torch.randn_like(actions)
        time = self.flow.sample_time(batch_size, device)
        suffix, *_ = self.flow.embed_suffix(torch.lerp(actions, noise, time[:, None, None]), time)
        _, outputs = self._prompts.run(rows["image_tokens"], rows, suffix)
        return mse_loss(self.flow.action_out_proj(outputs), noise - actions)


def signed(views: Tensor) -> Tensor:
    """Convert uint8 images [batch, H, W, 3] to floats [batch, 3, H, W] from -1 to 1."""
    return views.permute(0, 3, 1, 2) / 127.5 - 1


def write_vlm(folder: Path, size: SmolVlaSize, dataset: Dataset) -> None:
    """Write the config and the processor that LeRobot reads from `vlm_model_name`."""
    require_choice("camera", size.camera, dataset.cameras)
    height, width, _ = dataset.cameras[size.camera]
    if height != width or width % (size.patch_size * size.scale_factor):
        raise InputError(
            f"The camera {size.camera} is {width}x{height}. It must be square, and a multiple of patch_size "
            f"times scale_factor, which is {size.patch_size * size.scale_factor}."
        )
    tokenizer = _tokenizer(dataset.tasks)
    heads = size.text.heads
    words = {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id}
    attention = {"num_key_value_heads": heads, "head_dim": size.text.hidden_size // heads}
    SmolVLMConfig(
        vision_config=_tower(size.vision) | {"image_size": width, "patch_size": size.patch_size},
        text_config=_tower(size.text) | attention | words | {"model_type": "llama"},
        scale_factor=size.scale_factor,
        pad_token_id=tokenizer.pad_token_id,
        image_token_id=tokenizer.convert_tokens_to_ids(_MARKERS["image_token"]),
    ).save_pretrained(folder)
    SmolVLMProcessor(SmolVLMImageProcessor(), tokenizer, SmolVLMVideoProcessor()).save_pretrained(folder)


def blank_policy(vlm: Path, size: SmolVlaSize, dataset: Dataset) -> SmolVLAPolicy:
    (side, *_), states, joints = dataset.cameras[size.camera], len(dataset.state_names), len(dataset.joints)
    config = make_policy_config(
        "smolvla",
        device="cpu",
        input_features={
            IMAGE_PREFIX + size.camera: PolicyFeature(FeatureType.VISUAL, (3, side, side)),
            STATE: PolicyFeature(FeatureType.STATE, (states,)),
        },
        output_features={ACTION: PolicyFeature(FeatureType.ACTION, (joints,))},
        chunk_size=size.chunk_steps,
        n_action_steps=size.chunk_steps,
        max_state_dim=states,
        max_action_dim=joints,
        resize_imgs_with_padding=(side, side),
        vlm_model_name=str(vlm),
        num_vlm_layers=size.text.layers,
        min_period=_SHORTEST_PERIOD,
        freeze_vision_encoder=False,
        train_expert_only=False,
    )
    policy = SmolVLAPolicy(config)
    for name, weight in policy.named_parameters():
        if weight.ndim > 1:  # transformers' own scale suits a far wider model
            std = 0.5 if "position" in name else 0.7 * weight[0].numel() ** -0.5
            torch.nn.init.normal_(weight, std=std)
            if "modality_projection" in name:  # SmolVLA multiplies its output by the root of the width
                weight.data *= size.text.hidden_size**-0.5
    return policy


def _tower(tower: Tower) -> Fields:
    return {
        "num_hidden_layers": tower.layers,
        "hidden_size": tower.hidden_size,
        "intermediate_size": tower.intermediate_size,
        "num_attention_heads": tower.heads,
    }


def _tokenizer(instructions: Sequence[str]) -> PreTrainedTokenizerFast:
    """Return a tokenizer with one token for each word of the instructions, and bytes for other text."""
    pairs = ByteLevelBPETokenizer()
    quietly = {"show_progress": False, "special_tokens": [_PADDING]}
    pairs.train_from_iterator(instructions, _MAX_WORDS, min_frequency=1, **quietly)
    return PreTrainedTokenizerFast(tokenizer_object=pairs, pad_token=_PADDING, extra_special_tokens=_MARKERS)
