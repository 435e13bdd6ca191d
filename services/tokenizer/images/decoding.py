"""Decodes an image's file to what a viewer would show, in RGB."""

import contextlib
import io

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from octavo.protocol import limits
from octavo.protocol.errors import RequestError

# Pillow knows many more, and some of those run other programs.
_FORMATS = ["JPEG", "PNG", "WEBP", "GIF", "AVIF", "BMP", "TIFF"]
with contextlib.suppress(ImportError):
    from pillow_heif import register_heif_opener

    register_heif_opener()
    _FORMATS.append("HEIF")

_HEIC_BRANDS = (b"ftyphei", b"ftyphev", b"ftypmif1")
# The limit here takes the place of Pillow's, which is below the largest phone cameras.
Image.MAX_IMAGE_PIXELS = None


def decode(content: bytes) -> Image.Image:
    """The first frame, upright, and on white where it is transparent."""
    try:
        image = Image.open(io.BytesIO(content), formats=_FORMATS)
        _limit_pixels(image)
        image.load()
    except UnidentifiedImageError:
        if content[4:].startswith(_HEIC_BRANDS) and "HEIF" not in _FORMATS:
            raise RequestError("is a HEIC image, for which the server needs the extra [heif]") from None
        raise RequestError(f"is not an image in any of these formats: {', '.join(_FORMATS)}") from None
    except (RequestError, MemoryError):
        raise
    except Exception as error:  # each of Pillow's decoders has its own
        raise RequestError(f"is a damaged or incomplete image: {str(error)[:200]}") from None
    with contextlib.suppress(Exception):  # viewers show a photo whose EXIF tags are damaged
        ImageOps.exif_transpose(image, in_place=True)
    return _to_rgb(image)


def _limit_pixels(image: Image.Image) -> None:
    """Only the header has been read. A JPEG that is too large can be decoded at half its width and height."""
    (width, height), is_jpeg = image.size, image.format in ("JPEG", "MPO")
    if width * height > (limit := limits.IMAGE_PIXELS * (4 if is_jpeg else 1)):
        raise RequestError(f"has {width} by {height} pixels, and the limit for {image.format} is {limit} in all")
    if width * height > limits.IMAGE_PIXELS:
        image.draft(None, (width // 2, height // 2))


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _to_8_bits(image)
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    shown, page = image.convert("RGBA"), Image.new("RGB", image.size, "white")
    page.paste(shown, mask=shown)
    return page


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Scales deep greys, where Pillow would clip them to white. Modes of 32 bits have no fixed range."""
    levels = np.nan_to_num(np.asarray(image, np.float32), posinf=0, neginf=0)
    black, white = (0, 65535) if image.mode.startswith("I;16") else (min(levels.min(), 0), levels.max())
    greys = np.rint((levels - black) * (255 / (white - black or 1))).astype(np.uint8)
    if (clear := image.info.get("transparency")) is not None:
        greys[levels == clear] = 255
    return Image.fromarray(greys)
