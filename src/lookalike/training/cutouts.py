"""Cutting a product out of a plain background."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter
from scipy import ndimage

_TOLERANCE = 10
"""Levels by which a pixel may differ from the backdrop and still be part of it."""
_PLAIN_BORDER = 0.6
"""How much of the border must be backdrop. A tightly framed product touches the rest."""
_LEAST_AREA = 0.01
_MOST_COLOUR = 100
"""Levels between a backdrop's channels. A stronger colour is more likely that of a product which fills the frame."""


def cut_out(photo: Image.Image, opacity: Image.Image | None = None) -> Image.Image | None:
    """The product in RGBA, cropped to its outline. None if the background is busy, or nothing stands out from it.

    `opacity` is the file's own alpha channel, of any size, which is used if it clears the background.
    """
    border = np.ones(photo.size[::-1], bool)
    border[1:-1, 1:-1] = False
    if opacity and (clear := np.asarray(opacity.resize(photo.size)) < 128)[border].mean() >= _PLAIN_BORDER:
        product = ndimage.binary_erosion(~clear)
    else:
        product = _on_backdrop(np.asarray(photo, np.float32), border)
    if product.mean() < _LEAST_AREA:
        return None
    cutout = photo.convert("RGBA")
    cutout.putalpha(Image.fromarray(product).convert("L").filter(ImageFilter.GaussianBlur(0.7)))
    return cutout.crop(cutout.getbbox())


def _on_backdrop(pixels: NDArray[np.float32], border: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Which pixels stand out from a plain backdrop. None do where there is no such backdrop."""
    backdrop = _backdrop(pixels, border)
    difference = np.abs(pixels - backdrop).max(axis=2)
    like_backdrop = difference < _TOLERANCE
    if like_backdrop[border].mean() < _PLAIN_BORDER or np.ptp(backdrop.mean(axis=(0, 1))) > _MOST_COLOUR:
        return np.zeros_like(border)
    # Only what reaches the border is backdrop, so a white label on a product stays. Opening first keeps the backdrop
    # from leaking into a pale product through a gap in its outline.
    roomy = ndimage.binary_dilation(ndimage.binary_erosion(like_backdrop, iterations=2, border_value=1), iterations=2)
    product = ndimage.binary_fill_holes(~roomy)
    # JPEG's ringing leaves a pale fringe, by which a model would know a scene.
    product = ndimage.binary_erosion(product, iterations=6) | (product & (difference > 4 * _TOLERANCE))
    return ndimage.binary_erosion(ndimage.binary_fill_holes(product))


def _backdrop(pixels: NDArray[np.float32], border: NDArray[np.bool_]) -> NDArray[np.float32]:
    """The colour behind each pixel: a plane through the border, since studio paper fades from one side to the other."""
    places = np.stack([*np.indices(border.shape), np.ones(border.shape)], axis=2, dtype=np.float32)
    at, colours = places[border], pixels[border]
    fitted = np.median(colours, axis=0)
    for _ in range(3):
        errors = np.abs(colours - fitted).max(axis=1)
        near = errors <= np.quantile(errors, _PLAIN_BORDER)
        plane = np.linalg.lstsq(at[near], colours[near])[0]
        fitted = at @ plane
    return places @ plane
