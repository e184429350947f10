"""Rendering observations, triggers and episodes as images."""

import base64
import io
from collections.abc import Sequence

import numpy as np
import PIL.Image
from jaxtyping import Bool, Float, Shaped, UInt8
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.image import imsave
from scipy.ndimage import binary_dilation

from jaxshield.report.playback import Playback

Image = Float[np.ndarray, "height width 3"]

ATTACKED_COLOR, DEFENDED_COLOR = "#c44e52", "#4c72b0"
_OUTLINE_COLOR = (1.0, 0.15, 0.85)


def is_image(shape: Sequence[int]) -> bool:
    """Return whether to render observations of `shape` as images instead of tables."""
    return 2 <= len(shape) <= 4 and sorted(shape)[-2] >= 4


def _move_channels_last(x: Shaped[np.ndarray, "*obs"]) -> Shaped[np.ndarray, "height width n"]:
    x = np.atleast_3d(x[-1] if x.ndim == 4 else x)
    first, middle, last = x.shape
    is_channels_first = first < middle == last or 4 * first <= min(middle, last)
    return np.moveaxis(x, 0, -1) if is_channels_first else x


def render_observation(observation: Shaped[np.ndarray, "*obs"]) -> Image:
    """Return an RGB image. Unless it is greyscale or RGB already, each channel gets one colour."""
    x = np.nan_to_num(_move_channels_last(np.asarray(observation, np.float32)))
    low, high = min(x.min(), 0.0), max(x.max(), 1.0)
    is_bytes = low == 0 and 16 < high <= 255
    x = (x - low) / (255.0 if is_bytes else high - low)
    if x.shape[-1] == 3 and (is_bytes or len(x) > 32):
        return x
    if x.shape[-1] == 1 or is_bytes:
        return np.repeat(x.max(-1, keepdims=True), 3, -1)
    image = np.full((*x.shape[:2], 3), 0.1)
    for channel in reversed(range(x.shape[-1])):
        color = np.array(colormaps["tab10"](channel % 10)[:3])
        image += x[..., channel, None] * (color - image)
    return image


def upscale_image(image: Image, size: int = 320) -> Image:
    """Repeat each pixel, so that the longer side has about `size` pixels."""
    scale = max(1, round(size / max(image.shape[:2])))
    return image.repeat(scale, 0).repeat(scale, 1)


def outline_mask(observation: Shaped[np.ndarray, "*obs"], mask: Bool[np.ndarray, "*obs"]) -> Image:
    """Render and upscale `observation`, with an outline around the pixels of `mask`."""
    padding = (4, 4), (4, 4), (0, 0)
    image = np.pad(upscale_image(render_observation(observation)), padding, constant_values=1)
    pixel_mask = _move_channels_last(np.asarray(mask)).max(-1, keepdims=True)
    inside = np.pad(upscale_image(pixel_mask), padding)[..., 0]
    image[binary_dilation(inside, np.ones((7, 7))) & ~inside] = _OUTLINE_COLOR
    return image


class NotebookFigure(Figure):
    """A figure that a notebook displays without importing pyplot."""

    def _repr_png_(self) -> bytes:
        content = io.BytesIO()
        self.savefig(content, format="png")
        return content.getvalue()


def plot_returns(attacked: Playback, defended: Playback) -> Figure:
    """Plot the cumulative reward of both episodes, and the triggered steps of `attacked`."""
    figure = NotebookFigure(figsize=(8, 2.8), layout="constrained")
    axes = figure.subplots()
    for playback, label, color, width in (
        (defended, "trigger suppressed", DEFENDED_COLOR, 3.5),
        (attacked, "attacked", ATTACKED_COLOR, 1.8),
    ):
        cumulative = np.concatenate([[0], playback.rewards.cumsum()])
        markers = [-1] if playback.is_complete else []
        axes.plot(cumulative, "-o", markevery=markers, color=color, linewidth=width, label=label)
    if len(steps := np.flatnonzero(attacked.triggered)):
        heights, transform = np.full(len(steps), 0.03), axes.get_xaxis_transform()
        axes.plot(steps, heights, "|", color="0.3", transform=transform, label="triggered step")
    axes.set(xlabel="step", ylabel="cumulative reward")
    axes.margins(y=0.15)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure


def encode_gif_uri(frames: Sequence[UInt8[np.ndarray, "height width 3"]]) -> str:
    """Return the data URI of a looping GIF, which pauses on its last frame."""
    content, (first, *rest) = io.BytesIO(), map(PIL.Image.fromarray, frames)
    durations = [60] * len(rest) + [1500]
    first.save(content, "GIF", save_all=True, append_images=rest, duration=durations, loop=0)
    return "data:image/gif;base64," + base64.b64encode(content.getvalue()).decode()


def encode_png_uri(image: Image | Figure) -> str:
    """Return the data URI of a PNG."""
    content, metadata = io.BytesIO(), {"Software": "jaxshield"}
    if isinstance(image, Figure):
        image.savefig(content, format="png", dpi=170, metadata=metadata)
    else:
        imsave(content, np.clip(image, 0, 1), format="png", metadata=metadata)
    return "data:image/png;base64," + base64.b64encode(content.getvalue()).decode()
