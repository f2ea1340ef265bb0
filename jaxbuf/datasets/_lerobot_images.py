"""Decodes the images that a LeRobot dataset embeds in its Parquet files, and resizes images."""

import io
import pathlib
from typing import Any

import numpy as np

from jaxbuf.datasets._damage import damaged
from jaxbuf.datasets._lerobot_meta import Episode

Size = tuple[int, int]
"""A height and a width."""

_FORMATS = ("PNG", "JPEG", "TIFF", "WEBP", "BMP")


def decode_image(episode: Episode, key: str, step: int, cell: Any) -> np.ndarray:
    """Returns the image in one cell of a Parquet column, as `uint8[H, W, 3]`."""
    from PIL import Image

    which = f"the image {key!r} of step {step} in episode {episode.number}"
    encoded = cell.get("bytes") if isinstance(cell, dict) else None
    if not encoded:
        raise damaged(episode.file, f"{which} is not embedded in it")
    try:
        with Image.open(io.BytesIO(encoded), formats=_FORMATS) as image:
            image.verify()  # Decoding alone does not compare a PNG's checksums.
        with Image.open(io.BytesIO(encoded), formats=_FORMATS) as image:
            if not image.mode.startswith(("I", "F")):
                return np.asarray(image.convert("RGB"))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise damaged(episode.file, f"{which} cannot be decoded ({error})") from error
    raise too_deep(episode.file, key)


def too_deep(file: pathlib.Path, key: str) -> ValueError:
    """Returns the error for a depth map, whose values `uint8` cannot hold."""
    return ValueError(
        f"In {file}, {key!r} has more than 8 bits a channel, as a depth map has, and uint8 "
        "would lose its values. Leave it out of `keys`."
    )


def resized(image: np.ndarray, size: Size) -> np.ndarray:
    """Returns `image` at `size`, with bilinear interpolation and antialiasing."""
    from PIL import Image

    height, width = size
    return np.asarray(Image.fromarray(image).resize((width, height), Image.Resampling.BILINEAR))
