"""Recorded episodes, side by side, as a GIF."""

import textwrap
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont
from tqdm import tqdm

from vlachunk.control.messages import ChunkUpdate
from vlachunk.control.trace import Tick
from vlachunk.evaluation.episodes import Episode, Trial
from vlachunk.files import atomic_file
from vlachunk.sim.robot import Picture
from vlachunk.types import Chunk, decoding_label

_FRAME_MS = 70
_LAST_FRAME_MS = 900
_VIEW_WIDTH = 372
_VIEW_HEIGHT = 288
_GAP = 12
_TOP = 76
_CAPTION = 28
_STRIP = 54
_BOTTOM = 88
_TICK_WIDTH = 1.5
_TOKEN_WIDTH = 5
_MIN_WIDTH = 900
_BACKGROUND, _TEXT, _DIM = "#14171c", "#f2f4f7", "#9aa3b0"
_DRAFTED, _RECYCLED, _REJECTED, _UNAIDED = "#3ecf7a", "#3aa7d9", "#ff5a4f", "#6b7482"
_LEGEND = {
    _DRAFTED: "accepted from the draft",
    _RECYCLED: "accepted after recycling",
    _REJECTED: "rejected and corrected",
    _UNAIDED: "decoded with no draft",
}
_DRIVERS = {
    _DRAFTED: "the draft drives",
    _RECYCLED: "the policy drives",
    _REJECTED: "an audit refused",
    _UNAIDED: "holding",
}
_LARGE, _MEDIUM, _SMALL = (ImageFont.load_default(size) for size in (21, 16, 13))


@dataclass(frozen=True)
class RecordedEpisode:
    result: Episode
    ticks: list[Tick]
    pictures: list[Picture]  # at each tick, then at the end


def record_episode(trial: Trial, seed: int, max_ticks: float) -> RecordedEpisode:
    ticks: list[Tick] = []
    pictures = []

    def keep(tick: Tick) -> None:
        ticks.append(tick)
        pictures.append(trial.simulation.picture())

    result = trial.run(seed, until=lambda: len(ticks) >= max_ticks, on_tick=keep)
    return RecordedEpisode(result, ticks, [*pictures, trial.simulation.picture()])


def write_video(recordings: Mapping[str, Sequence[RecordedEpisode]], path: Path) -> None:
    """Write a GIF with a panel for each decoding, at the speed of the run. All must have the same seeds."""
    frames: list[Image.Image] = []
    durations_ms: list[int] = []
    for episode in tqdm(list(zip(*recordings.values(), strict=True)), "drawing", unit="episode", leave=False):
        drawn = list(_episode_frames(dict(zip(recordings, episode, strict=True))))
        frames += _share_palette(drawn)
        durations_ms += [_FRAME_MS] * (len(drawn) - 1) + [_LAST_FRAME_MS]
    with atomic_file(path) as staging:
        first, *rest = frames
        first.save(
            staging, "GIF", save_all=True, append_images=rest, duration=durations_ms, loop=0, optimize=False
        )


def token_colors(chunk: Chunk) -> list[str]:
    colors = []
    for index, verified in enumerate(chunk.rounds):
        kept = _RECYCLED if index else _DRAFTED
        colors += [kept] * verified.accepted + [
            _REJECTED if verified.accepted < verified.drafted else _UNAIDED
        ]
    return colors


def _episode_frames(episode: Mapping[str, RecordedEpisode]) -> Iterator[Image.Image]:
    width = max(_MIN_WIDTH, len(episode) * (_VIEW_WIDTH + _GAP) + _GAP)
    reports = [recording.result.report for recording in episode.values()]
    has_drivers = any(report.drafted_ticks or report.audits for report in reports)
    legend = _DRIVERS if has_drivers else _LEGEND if any(report.drafted for report in reports) else {}
    frame = Image.new("RGB", (width, _TOP + _VIEW_HEIGHT + _BOTTOM), _BACKGROUND)
    draw = ImageDraw.Draw(frame)
    task = textwrap.shorten(next(iter(episode.values())).result.task, 90)
    draw.text((width / 2, 24), f'"{task}"', _TEXT, _LARGE, "mm")
    left = float(_GAP)
    for color, meaning in legend.items():
        draw.rectangle((left, frame.height - 21, left + 9, frame.height - 12), color)
        draw.text((left + 15, frame.height - 16), meaning, _DIM, _SMALL, "lm")
        left += draw.textlength(meaning, _SMALL) + 38
    timing = "Simulated, with simulated latency" if reports[0].simulated else "Simulated, in real time"
    draw.text((width - _GAP, frame.height - 16), timing, _DIM, _SMALL, "rm")

    running = dict(enumerate(episode.items()))
    time_s = 0.0
    while running:
        for column, (decoding, recording) in list(running.items()):
            finished = not recording.ticks or time_s > recording.ticks[-1].time_s
            panel = _panel(decoding, recording, time_s, finished, has_drivers)
            frame.paste(panel, (_GAP + column * (_VIEW_WIDTH + _GAP), _TOP - _CAPTION))
            if finished:
                del running[column]
        yield frame.copy()
        time_s += _FRAME_MS / 1000


def _panel(
    decoding: str, recording: RecordedEpisode, time_s: float, finished: bool, has_drivers: bool
) -> Image.Image:
    ticks = recording.ticks[: bisect_right(recording.ticks, time_s, key=lambda tick: tick.time_s)]
    panel = Image.new("RGB", (_VIEW_WIDTH, _CAPTION + _VIEW_HEIGHT + _STRIP), _BACKGROUND)
    picture = recording.pictures[-1 if finished else max(0, len(ticks) - 1)]
    panel.paste(picture(_VIEW_WIDTH, _VIEW_HEIGHT), (0, _CAPTION))
    draw = ImageDraw.Draw(panel)
    draw.text((0, 13), decoding_label(decoding), _TEXT, _MEDIUM, "lm")
    status = f"{time_s:.1f} s"
    color = _DIM
    if finished:
        result = recording.result
        status = f"{(result.outcome or 'out of time').replace('_', ' ')}, {status}"
        color = _DRAFTED if result.success else _REJECTED
    draw.text((_VIEW_WIDTH, 13), status, color, _MEDIUM, "rm")
    if has_drivers:
        _draw_drivers(draw, ticks, top=_CAPTION + _VIEW_HEIGHT + 8)
        return panel
    latest = list({update.id: update for tick in ticks for update in tick.deliveries}.values())
    if ended := [update for update in latest if update.chunk.complete or update is not latest[-1]]:
        _draw_tokens(draw, ended[-1], top=_CAPTION + _VIEW_HEIGHT + 8)
    return panel


def _draw_drivers(draw: ImageDraw.ImageDraw, ticks: Sequence[Tick], top: int) -> None:
    """Draw a stripe for each of the latest ticks."""
    for index, tick in enumerate(ticks[-int(_VIEW_WIDTH / _TICK_WIDTH) :]):
        color = _UNAIDED if tick.hold else _DRAFTED if tick.drafted else _RECYCLED
        is_refusal = any(update.chunk.verdict == "refused" for update in tick.deliveries)
        box = index * _TICK_WIDTH, top, (index + 1) * _TICK_WIDTH, top + 18
        draw.rectangle(box, _REJECTED if is_refusal else color)


def _draw_tokens(draw: ImageDraw.ImageDraw, delivery: ChunkUpdate, top: int) -> None:
    chunk = delivery.chunk
    colors = token_colors(chunk)
    pitch = min(_TOKEN_WIDTH, _VIEW_WIDTH / max(1, len(colors)))
    for index, color in enumerate(colors):
        draw.rectangle((index * pitch, top, (index + 0.6) * pitch, top + 18), color)
    passes = "1 pass" if chunk.passes == 1 else f"{chunk.passes} passes"
    size = f"{len(chunk.tokens)} tokens" if chunk.tokens else f"{len(chunk.actions)} actions"
    caption = f"{size} in {passes}, {delivery.inference_s * 1000:.0f} ms"
    draw.text((0, top + 33), caption if chunk.complete else f"{caption}, cut short", _TEXT, _SMALL, "lm")


def _share_palette(frames: list[Image.Image]) -> list[Image.Image]:
    """Give an episode's frames one palette, so that still parts do not flicker."""
    samples = [frames[0], frames[len(frames) // 2], frames[-1]]
    sheet = Image.new("RGB", (samples[0].width, samples[0].height * len(samples)))
    for index, sample in enumerate(samples):
        sheet.paste(sample, (0, index * sample.height))
    colors = sheet.quantize(256, Image.Quantize.MAXCOVERAGE)
    return [frame.quantize(palette=colors, dither=Image.Dither.NONE) for frame in frames]
