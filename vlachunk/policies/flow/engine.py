"""A request to a flow policy, laid out for its network and run in three stages: encode, prefill and steps."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from vlachunk.models.kernels.backend import Backend
from vlachunk.policies.flow.network import (
    HIDDEN,
    Expert,
    LanguageModel,
    NoisyRows,
    PastKvCaches,
    PrefixCache,
    PrefixTokens,
    VisionTower,
)
from vlachunk.policies.stages import StageRunner

_WORDS_STEP = 64  # fixed shapes have room for a multiple of so many words


@dataclass(frozen=True)
class FlowNetwork:
    vision: VisionTower
    backbone: LanguageModel
    expert: Expert
    word_scale: float
    max_words: int  # the tokenizer's limit
    markers: tuple[Sequence[int], Sequence[int]] = ((), ())  # the words before and after each camera slot

    @property
    def backends(self) -> list[Backend]:
        return [self.vision.backend, self.backbone.backend, self.expert.backend]

    def prefill(self, image_tokens: Tensor, prompt: PrefixTokens) -> PrefixCache:
        return self.expert.context(self.backbone(image_tokens, prompt), prompt)


class Camera(NamedTuple):
    frames: Tensor | None  # [batch, 3, H, W], as uint8 or from 0 to 1. None for an empty slot
    present: Tensor  # bool [batch], on the host


class FlowRequest(NamedTuple):
    cameras: Sequence[Camera]
    words: Tensor  # int64 [batch, words], on the host like the next
    is_word: Tensor  # false for padding
    state: Tensor  # [batch, state size]
    rows: NoisyRows


class FlowEngine(StageRunner):
    """Runs a flow network. With `fixed_shapes`, which needs CUDA, each stage is a graph."""

    def __init__(
        self, network: FlowNetwork, device: torch.device, fixed_shapes: bool, allows_tf32: bool = True
    ) -> None:
        super().__init__(device, fixed_shapes, allows_tf32)
        self.network = network
        self.fixed_shapes = fixed_shapes
        self.encode = self.stage(network.vision.__call__)
        self.prefill = self.stage(network.prefill)
        self.integrate = self.stage(network.expert.integrate)
        self.velocities = self.stage(network.expert.velocities)
        self._prepared: set[object] = set()
        self._audit_levels: set[int] = set()

    def prepare_audits(self, levels: int) -> None:
        """Have passes over so many chunks captured too, for each length of prompt, with the next request."""
        self._audit_levels.add(levels)
        self._prepared.clear()

    def context(self, request: FlowRequest) -> PrefixCache:
        """Run all that comes before the steps. The result lasts until the next request."""
        with self.running():
            images, prompt, _ = self.inputs(request)
            return self.prefill(self.encode(images), prompt)

    def denoise(self, context: PrefixCache, x: Tensor, t: Tensor) -> Tensor:
        """Run one pass, as `Stages.denoise` does."""
        with self.running():
            times = self.network.expert.timing.sinusoids(t.cpu())
            return self.velocities(context, self.upload(x), self.upload(times)).clone()

    @property
    def streams(self) -> bool:
        """Whether the first rows can come early. In a CUDA graph, a few rows take as long as all of them."""
        return self.network.expert.is_causal and not self.graphs

    def sample(
        self,
        request: FlowRequest,
        first_rows: int = 0,
        needs_steps: Callable[[PrefixCache], bool] | None = None,
    ) -> Iterator[Tensor]:
        """Yield actions [batch, rows, action size]: the `first_rows` if it `streams`, and then all rows.

        `needs_steps` is given the context, which lasts until the next request. If it says no, nothing comes.
        """
        count = request.rows.noise.shape[1]
        split = first_rows if self.streams and 0 < first_rows < count else count
        with self.running():
            images, prompt, rows = self.inputs(request)
            if self.graphs:
                self._prepare_every_length(request, images, rows)
            context = self.prefill(self.encode(images), prompt)
            if needs_steps and not needs_steps(context):
                return
            actions, earlier = self.integrate(context, rows.part(0, split), [], 0, split == count)
            actions = actions.clone()  # a graph writes its next result in the same place
        yield actions
        if split < count:
            yield self._rest(context, rows, actions, earlier)

    def inputs(self, request: FlowRequest) -> tuple[list[Tensor], PrefixTokens, NoisyRows]:
        """Upload a request. Frames are resized outside the graphs, so a new camera needs no new capture."""
        letterbox = self.network.vision.letterbox
        rows = request.rows
        images = [letterbox(self.upload(camera.frames)) for camera in request.cameras if _is_seen(camera)]
        held = None if rows.held is None else self.upload(rows.held)
        rows = NoisyRows(self.upload(rows.noise), self.upload(rows.prefix), self.upload(rows.pull), held)
        return images, self._prompt(request, images), rows

    def _rest(self, context: PrefixCache, rows: NoisyRows, first: Tensor, earlier: PastKvCaches) -> Tensor:
        with self.running():
            start = first.shape[1]
            end = rows.noise.shape[1]
            rest, _ = self.integrate(context, rows.part(start, end), earlier, start)
            return torch.cat([first, rest], dim=1)

    def _prompt(self, request: FlowRequest, images: list[Tensor], room: int = 0) -> PrefixTokens:
        """Lay out the real words and cameras. Each token keeps the position that LeRobot gives it."""
        network = self.network
        batch = len(request.words)
        sizes = map(network.vision.tokens, images)
        opening, closing = network.markers
        # An exported graph has one length of prompt, so it keeps the padding.
        is_used = slice(None) if torch.compiler.is_exporting() else request.is_word.any(0)
        is_word = request.is_word[:, is_used]
        always = torch.ones(batch, 1, dtype=torch.bool)
        pieces = []  # in LeRobot's order: whether it is an image, and which of its tokens are real
        for camera in request.cameras:
            image = camera.present[:, None].expand(-1, next(sizes) if _is_seen(camera) else 0)
            before, after = (always.expand(-1, len(tokens)) for tokens in (opening, closing))
            pieces += [(False, before), (True, image), (False, after)]
        markers = torch.tensor([*opening, *closing] * len(request.cameras), dtype=torch.long)
        words = torch.cat([markers.expand(batch, -1), request.words[:, is_used]], dim=1)
        if self.fixed_shapes:
            room = max(room, -(-words.shape[1] // _WORDS_STEP) * _WORDS_STEP)
        padding = max(0, room - words.shape[1])
        pieces += [(False, pad(is_word, (0, padding))), (False, always[:, : bool(network.backbone.state_in)])]
        is_real = torch.cat([real for _, real in pieces], dim=1)
        positions = torch.where(is_real, is_real.cumsum(1) - 1, HIDDEN)
        scales = torch.full((words.shape[1] + padding,), network.word_scale)
        scales[: len(markers)] = 1
        by_piece = zip(pieces, positions.split([real.shape[1] for _, real in pieces], dim=1), strict=True)
        images_first = sorted(by_piece, key=lambda pair: not pair[0][0])
        in_our_order = torch.cat([piece_positions for _, piece_positions in images_first], dim=1)
        parts = (pad(words, (0, padding)), scales, in_our_order, request.state.float())
        return PrefixTokens(*map(self.upload, parts))

    def _prepare_every_length(self, request: FlowRequest, images: list[Tensor], rows: NoisyRows) -> None:
        """Capture every length of prompt now. pi0.5's prompt may grow mid-run, when that would stall."""
        shapes = *(image.shape for image in images), len(request.cameras), rows.pull.shape, rows.held is None
        if shapes not in self._prepared:
            self._prepared.add(shapes)
            limit = self.network.max_words + len(request.cameras) * sum(map(len, self.network.markers))
            wordless = request._replace(is_word=torch.zeros_like(request.is_word))
            for room in range(_WORDS_STEP, limit + _WORDS_STEP, _WORDS_STEP):
                context = self.prefill(self.encode(images), self._prompt(wordless, images, room))
                self.integrate(context, rows, [], 0, True)
                for levels in self._audit_levels if len(request.words) == 1 else ():
                    self.denoise(context, rows.noise.expand(levels, -1, -1), torch.ones(levels))


def _is_seen(camera: Camera) -> bool:
    return camera.frames is not None and (torch.compiler.is_exporting() or bool(camera.present.any()))
