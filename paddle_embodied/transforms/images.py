"""Resizing, padding and augmenting frames. Pixels are RGB in 0..255, as uint8 or float32, shaped [T, H, W, 3]."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from paddle_embodied.core.sample import Sample, Transform

PIXEL_STEPS = 256  # resized pixels are rounded to 1/256, which the frame cache holds exactly in 16 bits
_OPENCV = {"bilinear": cv2.INTER_LINEAR, "bicubic": cv2.INTER_CUBIC, "area": cv2.INTER_AREA}
_PILLOW = {"bilinear_antialias": 2, "bicubic_antialias": 3, "lanczos": 1}
_PILLOW_8BIT = {"bilinear_8bit": 2, "bicubic_8bit": 3}
_ROUNDED = {"bilinear_rounded": "bilinear_antialias", "bicubic_rounded": "bicubic_antialias"}
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def _resize_frame(frame: np.ndarray, height: int, width: int, method: str) -> np.ndarray:
    if method in _OPENCV:
        return cv2.resize(frame.astype(np.float32), (width, height), interpolation=_OPENCV[method])
    if method in _ROUNDED:
        return np.rint(_resize_frame(frame, height, width, _ROUNDED[method]))
    from PIL import Image  # OpenCV's filters do not widen when they shrink

    if method in _PILLOW_8BIT:
        # Across and then down. Pillow rounds between the two passes, and from release 13 chooses their order itself.
        image = Image.fromarray(frame if frame.dtype == np.uint8 else np.rint(frame).astype(np.uint8))
        for size in ((width, image.height), (width, height)):
            image = image.resize(size, _PILLOW_8BIT[method])
        return np.asarray(image, np.float32)
    planes = (Image.fromarray(frame[..., channel].astype(np.float32)) for channel in range(3))
    return np.stack([np.asarray(plane.resize((width, height), _PILLOW[method])) for plane in planes], axis=-1)


def resize(frames: np.ndarray, height: int, width: int, method: str = "bilinear") -> np.ndarray:
    """`method`: bilinear, bicubic, area, bilinear_antialias, bicubic_antialias or lanczos.

    bilinear_8bit and bicubic_8bit are the antialiased ones as Pillow rounds them for an ordinary 8-bit image.
    bilinear_rounded and bicubic_rounded are the same filters, rounded to whole grey levels only once, at the end.
    """
    if frames.shape[1:3] == (height, width):
        return frames
    resized = np.stack([_resize_frame(frame, height, width, method) for frame in frames])
    np.clip(resized, 0, 255, out=resized)
    resized *= PIXEL_STEPS
    np.rint(resized, out=resized)
    resized /= PIXEL_STEPS
    return resized


def fit_inside(size: tuple[int, int], height: int, width: int) -> tuple[int, int]:
    """The largest size with the proportions of `size` that fits, rounded down."""
    ratio = max(size[0] / height, size[1] / width)
    return max(1, int(size[0] / ratio)), max(1, int(size[1] / ratio))


def pad_centred(frames: np.ndarray, height: int, width: int) -> np.ndarray:
    """Black borders; an odd pixel goes to the bottom or right."""
    rows, columns = height - frames.shape[1], width - frames.shape[2]
    if not rows and not columns:
        return frames
    return np.pad(frames, ((0, 0), (rows // 2, rows - rows // 2), (columns // 2, columns - columns // 2), (0, 0)))


def to_signed(frames: np.ndarray) -> np.ndarray:
    """0..255 to -1..1."""
    signed = np.multiply(frames, np.float32(2 / 255), dtype=np.float32)
    signed -= 1
    return signed


def compact(images: Sequence[np.ndarray]) -> list[np.ndarray]:
    """For `ops.signed_pixels`: all in the narrowest type that holds them exactly.

    That is uint8, or int16 steps from the middle grey for resized frames, or else float32 in -1..1.
    """
    if all(image.dtype == np.uint8 for image in images):
        return list(images)
    steps = []
    for image in images:
        exact = np.multiply(image, PIXEL_STEPS, dtype=np.float32)
        exact -= 128 * PIXEL_STEPS
        steps.append(exact.astype(np.int16))
        if not np.array_equal(steps[-1], exact):
            return list(map(to_signed, images))
    return steps


def from_compact(pixels: np.ndarray) -> np.ndarray:
    """What `ops.signed_pixels` gives, on the host."""
    if pixels.dtype == np.int16:
        return to_signed(pixels / np.float32(PIXEL_STEPS) + 128)
    return to_signed(pixels) if pixels.dtype == np.uint8 else pixels


def patchify(images: np.ndarray, patch: int) -> np.ndarray:
    """[N, H, W, C] to one row a patch, ordered (channel, row, column) like a convolution's kernel."""
    count, height, width, channels = images.shape
    grid = images.reshape(count, height // patch, patch, width // patch, patch, channels)
    return grid.transpose(0, 1, 3, 5, 2, 4).reshape(-1, channels * patch * patch)


@dataclass(frozen=True)
class Resize(Transform):
    """Brings each listed camera to its (height, width, method)."""

    sizes: Mapping[str, tuple[int, int, str]]

    def apply(self, sample: Sample, rng: np.random.Generator | None) -> Sample:
        sized = {name: resize(sample.images[name], *size) for name, size in self.sizes.items() if name in sample.images}
        return sample.replace(images={**sample.images, **sized})


@dataclass(frozen=True)
class Crop(Transform):
    """Keeps `share` of each side and resizes back: at one random place for all frames and views, else the centre."""

    share: float
    method: str = "bilinear"

    def apply(self, sample: Sample, rng: np.random.Generator | None) -> Sample:
        down, across = (0.5, 0.5) if rng is None else rng.random(2)

        def crop(frames: np.ndarray) -> np.ndarray:
            height, width = frames.shape[1:3]
            rows, columns = max(1, int(height * self.share)), max(1, int(width * self.share))
            top, left = round(down * (height - rows)), round(across * (width - columns))
            return resize(frames[:, top : top + rows, left : left + columns], height, width, self.method)

        return sample.replace(images={name: crop(frames) for name, frames in sample.images.items()})


@dataclass(frozen=True)
class ColorJitter(Transform):
    """One random change of colour for all frames and views."""

    brightness: float = 0.3
    contrast: float = 0.4
    saturation: float = 0.5
    hue: float = 0.08

    def apply(self, sample: Sample, rng: np.random.Generator | None) -> Sample:
        if rng is None:
            return sample
        amounts = rng.uniform(-1, 1, 4) * (self.brightness, self.contrast, self.saturation, self.hue)
        return sample.replace(images={name: _jitter(item, *amounts.tolist()) for name, item in sample.images.items()})


def _jitter(frames: np.ndarray, brightness: float, contrast: float, saturation: float, hue: float) -> np.ndarray:
    pixels = np.clip(frames.astype(np.float32) * (1 + brightness), 0, 255)
    pixels = np.clip(pixels + contrast * (pixels - (pixels @ _LUMA).mean()), 0, 255)
    pixels = np.clip(pixels + saturation * (pixels - (pixels @ _LUMA)[..., None]), 0, 255)
    hsv = cv2.cvtColor(pixels.reshape(-1, pixels.shape[2], 3), cv2.COLOR_RGB2HSV)
    hsv[..., 0] = (hsv[..., 0] + 360 * hue) % 360
    return np.clip(cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB), 0, 255).reshape(frames.shape)
