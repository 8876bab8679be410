"""Rendering of clips as filmstrips and animations, and of keypoints as skeletons and plots."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

# Layout, in pixels.
TILE_SIZE = 96
TILE_GAP = 3
TILE_STRIDE = TILE_SIZE + TILE_GAP
CAPTION_HEIGHT = 16
CAPTION_WIDTH = 96

BACKGROUND_COLOR = (255, 255, 255)
TEXT_COLOR = (30, 30, 30)
CONTEXT_BORDER_COLOR = (46, 160, 67)
FUTURE_BORDER_COLOR = (219, 68, 55)
SKELETON_BACKGROUND_COLOR = (18, 20, 28)
JOINT_COLOR = (255, 255, 255)
BONE_COLORS = ((255, 180, 90), (110, 190, 255))  # By the parity of the bone's second joint.
# The color and line width of each kind of trajectory.
TRAJECTORY_STYLES = {
    "samples": ("tab:blue", 0.6),
    "examples": ("0.3", 1.0),
    "truth": ("tab:orange", 2.5),
}

SUPERSAMPLING_FACTOR = 3  # Skeletons are drawn larger and downsampled, for antialiasing.
FRAME_DURATION_MS = 140


class CaptionedClip(NamedTuple):
    """A caption and uint8 frames [T, H, W, C]."""

    caption: str
    frames: np.ndarray


def draw_skeletons(tracks: np.ndarray, bones: list[list[int]], size: int = TILE_SIZE) -> np.ndarray:
    """Draw `tracks` [N, T, J, 2] in one shared viewport, as uint8 [N, T, size, size, 3].

    `bones` lists the pairs of joint indices to connect.
    """
    low, high = np.nanpercentile(tracks.reshape(-1, 2), [0.2, 99.8], axis=0)
    canvas_size = SUPERSAMPLING_FACTOR * size
    scale = 0.88 * canvas_size / max((high - low).max(), 1e-6)
    canvas_tracks = (tracks - (low + high) / 2) * scale + canvas_size / 2
    frames = np.empty((*tracks.shape[:2], size, size, 3), np.uint8)
    for index in np.ndindex(tracks.shape[:2]):
        image = Image.new("RGB", (canvas_size, canvas_size), SKELETON_BACKGROUND_COLOR)
        canvas = ImageDraw.Draw(image)
        pose = canvas_tracks[index]
        for bone in bones:
            if not np.isnan(pose[bone]).any():
                color = BONE_COLORS[bone[1] % 2]
                canvas.line(pose[bone].ravel().tolist(), fill=color, width=canvas_size // 60)
        for joint in pose[~np.isnan(pose[:, 0])].tolist():
            canvas.circle(joint, canvas_size / 70, fill=JOINT_COLOR)
        frames[index] = np.asarray(image.reduce(SUPERSAMPLING_FACTOR))
    return frames


def _render_tile(frame: np.ndarray, is_context: bool) -> Image.Image:
    rgb_frame = np.broadcast_to(frame, (*frame.shape[:2], 3))
    tile = Image.fromarray(np.ascontiguousarray(rgb_frame)).resize((TILE_SIZE, TILE_SIZE))
    border_color = CONTEXT_BORDER_COLOR if is_context else FUTURE_BORDER_COLOR
    ImageDraw.Draw(tile).rectangle((0, 0, TILE_SIZE - 1, TILE_SIZE - 1), outline=border_color)
    return tile


def _draw_text(image: Image.Image, position: tuple[int, int], text: str) -> None:
    ImageDraw.Draw(image).text(position, text, fill=TEXT_COLOR, font=ImageFont.load_default(12))


def save_filmstrip(path: Path, clips: list[CaptionedClip], context_length: int) -> None:
    """Save an image with one row for each of `clips`.

    A row shows the last two of the `context_length` context frames, and up to nine evenly spaced
    future frames.
    """
    frame_count = len(clips[0].frames)
    future_indices = np.unique(np.linspace(context_length, frame_count - 1, 9).round().astype(int))
    frame_indices = [*range(max(0, context_length - 2), context_length), *future_indices.tolist()]
    width = CAPTION_WIDTH + TILE_STRIDE * len(frame_indices)
    height = CAPTION_HEIGHT + TILE_STRIDE * len(clips)
    image = Image.new("RGB", (width, height), BACKGROUND_COLOR)
    for column, frame_index in enumerate(frame_indices):
        left = CAPTION_WIDTH + column * TILE_STRIDE
        _draw_text(image, (left, 1), f"T={frame_index - context_length + 1}")
        for row, clip in enumerate(clips):
            tile = _render_tile(clip.frames[frame_index], frame_index < context_length)
            image.paste(tile, (left, CAPTION_HEIGHT + row * TILE_STRIDE))
    for row, clip in enumerate(clips):
        top = CAPTION_HEIGHT + row * TILE_STRIDE + TILE_SIZE // 2 - 7
        _draw_text(image, (4, top), clip.caption)
    image.save(path)


def render_animation(grid: list[list[CaptionedClip]], context_length: int) -> list[np.ndarray]:
    """Return RGB frames that play all clips of `grid` together, under its first row's captions.

    The first `context_length` frames have the context border color.
    """
    first_row = grid[0]
    width = TILE_STRIDE * len(first_row) + TILE_GAP
    height = CAPTION_HEIGHT + TILE_STRIDE * len(grid)
    background = Image.new("RGB", (width, height), BACKGROUND_COLOR)
    for column, clip in enumerate(first_row):
        _draw_text(background, (TILE_GAP + column * TILE_STRIDE, 1), clip.caption)
    images = [background.copy() for _ in first_row[0].frames]
    for frame_index, image in enumerate(images):
        for row, clips in enumerate(grid):
            for column, clip in enumerate(clips):
                tile = _render_tile(clip.frames[frame_index], frame_index < context_length)
                position = (TILE_GAP + column * TILE_STRIDE, CAPTION_HEIGHT + row * TILE_STRIDE)
                image.paste(tile, position)
    return [np.asarray(image) for image in images]


def save_animation(path: Path, grid: list[list[CaptionedClip]], context_length: int) -> None:
    """Save `render_animation(grid, context_length)` to `path` as a GIF."""
    images = [
        Image.fromarray(frame).quantize(255, dither=Image.Dither.NONE)
        for frame in render_animation(grid, context_length)
    ]
    images[0].save(
        path, save_all=True, append_images=images[1:], duration=FRAME_DURATION_MS, loop=0
    )


def save_trajectories(path: Path, panels: list[dict[str, np.ndarray]]) -> None:
    """Plot one coordinate over time, with a subplot for each of `panels`.

    A panel maps keys of `TRAJECTORY_STYLES` to the trajectories [N, T] of one window.
    """
    from matplotlib.figure import Figure

    figure = Figure((3 * len(panels), 2.8), layout="constrained")
    for axes, panel in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        for name, trajectories in panel.items():
            color, line_width = TRAJECTORY_STYLES[name]
            lines = axes.plot(trajectories.T, color=color, linewidth=line_width)
            lines[0].set_label(name)
        axes.set_xlabel("frame")
    figure.axes[0].set_ylabel("the coordinate that moves most")
    figure.axes[0].legend(frameon=False, fontsize=8)
    figure.savefig(path, dpi=90)
