"""From what a client names to pixels: URLs, local files, formats and limits."""

import asyncio
import base64
import io
import struct
import textwrap
import zlib
from functools import partial
from urllib.parse import quote

import numpy as np
import pytest
from PIL import Image

from octavo.protocol import limits
from octavo.protocol.client.images import urls
from octavo.protocol.client.images.local import with_local_images
from octavo.protocol.client.images.parts import attach_images
from octavo.protocol.config.settings import parse_settings
from octavo.protocol.errors import RequestError, StartupError
from octavo.protocol.messages.requests import Chat, ModelInfo
from octavo.services.tokenizer.images.decoding import decode
from support.photos import data_url, image_part, image_site, photo, saved, text_part

INFO = ModelInfo("seer", 100, 100, 10, True, takes_images=True)
PHOTO = photo()
FILE = saved(PHOTO)


def served(*parts, domains=(), role="user", info=INFO):
    """The files that a server reads for these parts."""
    chat, read = Chat([{"role": role, "content": list(parts)}]), partial(urls.read_url, allowed_domains=domains)
    return [image.data for image in asyncio.run(attach_images(chat, info, read)).images]


def local(source):
    chat = Chat([{"role": "user", "content": [{"type": "image", "image": source}]}])
    return decode(asyncio.run(with_local_images(chat, INFO)).images[0].data)


def distance(image, other):
    assert (image.mode, image.size) == ("RGB", other.size)
    return np.abs(np.asarray(image, int) - np.asarray(other.convert("RGB"), int)).mean()


@pytest.fixture(scope="module")
def site():
    with image_site(FILE) as site:
        yield site


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "AVIF", "BMP", "TIFF", "HEIF"])
def test_each_format_gives_the_picture(kind):
    assert distance(decode(saved(PHOTO, kind)), PHOTO) < 8


@pytest.mark.parametrize(("mode", "kind"), [("L", "JPEG"), ("CMYK", "JPEG"), ("P", "PNG"), ("1", "PNG")])
def test_each_colour_space_gives_the_picture(mode, kind):
    assert distance(decode(saved(PHOTO.convert(mode), kind)), PHOTO.convert(mode)) < 4


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "HEIF", "AVIF"])
@pytest.mark.parametrize(("orientation", "turn"), [(6, "ROTATE_90"), (8, "ROTATE_270"), (2, "FLIP_LEFT_RIGHT")])
def test_a_photo_is_turned_upright(kind, orientation, turn):
    exif = Image.Exif()
    exif[0x0112] = orientation
    content = saved(PHOTO.transpose(Image.Transpose[turn]), kind, exif=exif.tobytes())
    assert distance(decode(content), PHOTO) < 8
    assert distance(local(Image.open(io.BytesIO(content))), PHOTO) < 8


def test_damaged_exif_tags_do_no_harm():
    assert distance(decode(saved(PHOTO, "JPEG", exif=b"Exif\0\0MM\0*\xff\xff\xff\xff junk")), PHOTO) < 8


def test_sixteen_bits_of_grey_are_scaled_and_not_clipped():
    grey = PHOTO.convert("L")
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    assert [distance(decode(saved(deep, kind)), grey) for kind in ("PNG", "TIFF")] == [0, 0]


@pytest.mark.parametrize(("mode", "kind"), [("RGBA", "PNG"), ("LA", "PNG"), ("RGBA", "GIF"), ("RGBA", "WEBP")])
def test_black_ink_on_a_transparent_ground_is_shown_on_white(mode, kind):
    drawing = Image.new("RGBA", (2, 1))
    drawing.putpixel((0, 0), (0, 0, 0, 255))
    assert decode(saved(drawing.convert(mode), kind, lossless=True)).tobytes() == bytes(3) + b"\xff" * 3


@pytest.mark.parametrize("kind", ["GIF", "WEBP", "MPO"])
def test_the_first_of_several_frames_is_taken(kind):
    assert distance(decode(saved(PHOTO, kind, save_all=True, append_images=[photo(seed=1)])), PHOTO) < 8


def test_too_many_pixels_are_refused_by_the_header_alone():
    header = b"IHDR" + struct.pack(">II", 9000, 8000) + FILE[24:29]
    with pytest.raises(RequestError, match=f"9000 by 8000 pixels, and the limit for PNG is {limits.IMAGE_PIXELS}"):
        decode(FILE[:12] + header + struct.pack(">I", zlib.crc32(header)) + FILE[33:])


def test_a_very_large_jpeg_is_decoded_at_half_size(monkeypatch):
    assert 4 * limits.IMAGE_PIXELS >= 16_320 * 12_240  # a phone's 200 megapixels
    monkeypatch.setattr(limits, "IMAGE_PIXELS", 48 * 32)
    assert distance(decode(saved(PHOTO, "JPEG")), PHOTO.reduce(2)) < 8
    with pytest.raises(RequestError, match="the limit for JPEG"):
        decode(saved(photo(97, 64), "JPEG"))


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "is not an image in any of these formats: JPEG, PNG"),
        (b"<svg xmlns='http://www.w3.org/2000/svg'/>", "is not an image"),
        (saved(PHOTO, "EPS"), "is not an image"),
        (FILE[: len(FILE) // 2], "is a damaged or incomplete image"),
        (saved(PHOTO, "JPEG")[:-200], "is a damaged or incomplete image"),
    ],
    ids=["empty", "svg", "postscript", "cut png", "cut jpeg"],
)
def test_what_is_no_whole_image_is_refused(content, reason):
    with pytest.raises(RequestError, match=reason):
        decode(content)


@pytest.mark.parametrize("slice_chars", [7, 1 << 18])
def test_base64_is_read_as_tools_write_it(monkeypatch, slice_chars):
    monkeypatch.setattr(urls, "_SLICE_CHARS", slice_chars)
    for content in (FILE, FILE + b"1", FILE + b"12"):
        text = base64.b64encode(content).decode()
        forms = ["\r\n".join(textwrap.wrap(text, 76)) + "\n", text.rstrip("="), quote(text, safe="")]
        forms += [text, base64.urlsafe_b64encode(content).decode()]
        parts = [image_part(f"DATA:image/jpg;name=a;base64,{form}") for form in forms]
        assert served(*parts, {"type": "image_url", "image_url": data_url(content)}) == [content] * 6


@pytest.mark.parametrize(
    ("part", "reason"),
    [
        (image_part("data:image/png;base64,é"), "has data that is not valid base64"),
        (image_part("data:image/png;base64,b'AAAA'"), "has data that is not valid base64"),
        (image_part("data:image/png,AAAA"), "has a data URL that is not of the form"),
        (image_part(data_url(FILE), detail="some"), "its detail must be one of"),
        (image_part(5), "must have a data URL"),
        ({"type": "image_url"}, "must have image_url"),
        ({"type": "image", "index": 0}, "must have exactly one of image, url, path"),
    ],
)
def test_a_bad_part_is_named(part, reason):
    with pytest.raises(RequestError, match=rf"messages\[0\].content\[1\]: {reason}"):
        served(text_part("look"), part)


def test_a_text_model_and_a_system_message_take_no_image_and_fetch_none(site):
    part = image_part(f"http://127.0.0.1:{site[0]}/unasked")
    with pytest.raises(RequestError, match="reader takes no images"):
        served(part, domains=["127.0.0.1"], info=ModelInfo("reader", 100, 100, 10, True))
    with pytest.raises(RequestError, match="only a user's message or a tool's result"):
        served(part, domains=["127.0.0.1"], role="system")
    assert ("127.0.0.1", "/unasked") not in site[1]


def test_the_count_and_the_bytes_of_a_chats_images_are_limited(monkeypatch):
    part = image_part(data_url(FILE))
    assert len(served(*[part] * limits.IMAGES)) == limits.IMAGES
    with pytest.raises(RequestError, match=f"past the limit of {limits.IMAGES} images"):
        served(*[part] * (limits.IMAGES + 1))
    assert limits.IMAGE_BYTES * 4 / 3 < limits.IMAGE_BODY_BYTES
    assert limits.IMAGE_BYTES < limits.FRAME_BYTES
    monkeypatch.setattr(limits, "IMAGE_BYTES", 2 * len(FILE))
    assert served(part, part) == [FILE, FILE]
    with pytest.raises(RequestError, match=rf"content\[2\]: .* past their limit of {2 * len(FILE)} bytes"):
        served(part, part, part)


def test_a_server_reads_no_local_file_and_the_sdk_does(tmp_path, site):
    (path := tmp_path / "a photo.png").write_bytes(FILE)
    for part in (image_part(str(path)), image_part(path.as_uri()), {"type": "image", "path": str(path)}):
        with pytest.raises(RequestError, match="must have a data URL"):
            served(part, domains=["127.0.0.1"])
    sources = [path, str(path), path.as_uri(), FILE, PHOTO, np.asarray(PHOTO), f"http://127.0.0.1:{site[0]}/"]
    assert [distance(local(one), PHOTO) for one in [*sources, PHOTO.convert("CMYK")]] == [0] * 8
    with pytest.raises(RequestError, match=r"content\[0\]: cannot read .*gone.png': No such file"):
        local(tmp_path / "gone.png")


def test_only_a_listed_host_is_asked_even_after_a_redirect(site):
    port, asked = site
    listed, other = f"http://127.0.0.1:{port}", f"http://localhost:{port}"
    assert served(image_part(f"{listed}/to/{listed}/to//a"), domains=["127.0.0.1"]) == [FILE]
    assert served(image_part(f"{listed}/to/{other}/a"), domains=["127.0.0.1", "LocalHost"]) == [FILE]
    asked.clear()
    for url, domains, reason in [
        (listed, [], "is at '127.0.0.1', which --allowed-media-domain does not list"),
        (other, ["127.0.0.1", "host", "*.localhost"], "is at 'localhost'"),
        (f"http://127.0.0.1@localhost:{port}/", ["127.0.0.1"], "is at 'localhost'"),
        (f"{listed}/to/{other}/a", ["127.0.0.1"], "redirects to 'localhost'"),
        (f"{listed}/to///localhost:{port}/a", ["127.0.0.1"], "redirects to 'localhost'"),
        (f"{listed}/to/file://{__file__}", ["127.0.0.1"], "redirects to an address that is not an http"),
    ]:
        with pytest.raises(RequestError, match=reason):
            served(image_part(url), domains=domains)
    assert [host for host, _ in asked] == ["127.0.0.1"] * 3


@pytest.mark.parametrize(
    ("path", "reason"),
    [
        ("missing", "status 404"),
        ("loop", "limit of 10 redirects"),
        ("huge", "limit of 100000 bytes"),
        ("endless", "limit of 100000 bytes"),
        ("silent", "limit of 0.1 s"),
    ],
)
def test_a_fetch_is_bounded(site, monkeypatch, path, reason):
    monkeypatch.setattr(limits, "IMAGE_BYTES", 100_000)
    monkeypatch.setattr(limits, "IMAGE_FETCH_S", 0.1 if path == "silent" else 60)
    with pytest.raises(RequestError, match=reason):
        served(image_part(f"http://127.0.0.1:{site[0]}/{path}"), domains=["127.0.0.1"])


@pytest.mark.parametrize("domain", ["*", "https://example.com", "example.com:443", "*.0.0.1"])
def test_a_domain_that_is_no_name_is_refused(domain):
    assert parse_settings({"model": "m", "allowed_media_domain": ["*.example.com", "127.0.0.1"]})
    with pytest.raises(StartupError, match="allowed_media_domain: must be"):
        parse_settings({"model": "m", "allowed_media_domain": [domain]})
