import io
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps, PngImagePlugin

from caravan.cluster.media import BadMediaError, MediaFile
from caravan.media import images
from caravan.media.formats import sniff
from caravan.media.limits import MAX_FILE_BYTES, MAX_JPEG_SCANS
from tests.support.pictures import colour_picture, noise_picture, saved, tone

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
RED, WHITE = (255, 0, 0), (255, 255, 255)


def decode(data):
    return images.decode_image(MediaFile.of("image", data))


def opened(data):
    return Image.open(io.BytesIO(data))


def assert_all(pixels, colour):
    assert pixels.dtype == np.uint8
    np.testing.assert_allclose(pixels, np.broadcast_to(colour, (*pixels.shape[:2], 3)), atol=3)


def png_that_claims(width, height):
    data = colour_picture(size=(1, 1))
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def test_a_file_is_known_by_its_first_bytes():
    assert {sniff(colour_picture(format=format)) for format in FORMATS} == {"image"}
    assert {sniff(data) for data in (tone(), b"ID3\x04", b"\xff\xfb\x90", b"fLaC")} == {"audio"}
    others = (b"", b"<svg", b"\xff\xf1 is AAC", b"RIFF\0\0\0\0AVI ", colour_picture(format="BMP"))
    assert {sniff(data) for data in others} == {None}


@pytest.mark.parametrize("format", FORMATS)
def test_a_plain_image_is_unchanged(format):
    data = noise_picture(size=(641, 333), format=format)
    np.testing.assert_array_equal(decode(data), opened(data).convert("RGB"))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(10))
def test_an_image_is_turned_upright(format, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    data = saved(opened(noise_picture()), format, exif=exif)
    pixels = decode(data)
    assert pixels.shape[:2] == ((64, 48) if 5 <= orientation <= 8 else (48, 64))
    np.testing.assert_array_equal(pixels, ImageOps.exif_transpose(opened(data)))


def test_an_editors_long_metadata_is_no_damage():
    metadata = PngImagePlugin.PngInfo()
    metadata.add_text("Raw profile type xmp", "0" * 3_000_000, zip=True)
    assert_all(decode(saved(Image.new("RGB", (8, 8), RED), pnginfo=metadata)), RED)


def test_damaged_exif_is_ignored():
    assert_all(decode(saved(Image.new("RGB", (8, 8), RED), exif=b"Exif\0\0nonsense")), RED)


@pytest.mark.parametrize(
    ("mode", "value", "format", "options", "shown"),
    [
        ("RGBA", (0, 0, 0, 0), "PNG", {}, WHITE),
        ("RGBA", (255, 0, 0, 128), "PNG", {}, (255, 127, 127)),
        ("RGBA", (0, 0, 0, 0), "WEBP", {}, WHITE),
        ("RGB", RED, "PNG", {"transparency": RED}, WHITE),
        ("LA", (0, 128), "PNG", {}, (127,) * 3),
        ("P", RED, "PNG", {}, RED),
        ("P", RED, "PNG", {"transparency": b"\x80"}, (255, 127, 127)),
        ("P", RED, "GIF", {"transparency": 0}, WHITE),
        ("1", 1, "PNG", {}, WHITE),
        ("L", 90, "JPEG", {}, (90,) * 3),
        ("I;16", 90 * 257, "PNG", {}, (90,) * 3),
        ("I;16", 9000, "PNG", {"transparency": 9000}, WHITE),
        ("CMYK", (0, 255, 255, 0), "JPEG", {}, RED),
        ("RGB", RED, "JPEG", {"progressive": True}, RED),
    ],
)
def test_every_mode_looks_as_in_a_viewer(mode, value, format, options, shown):
    assert_all(decode(saved(Image.new(mode, (16, 16), value), format, **options)), shown)


@pytest.mark.parametrize("format", ["GIF", "WEBP", "PNG", "MPO"])
def test_only_the_first_frame_counts(format):
    first, second = (Image.new("RGB", (16, 16), colour) for colour in ("red", "blue"))
    assert_all(decode(saved(first, format, save_all=True, append_images=[second])), RED)


@pytest.mark.parametrize("format", ["PNG", "JPEG"])
def test_a_very_large_image_is_reduced(format, monkeypatch):
    monkeypatch.setattr(images, "MAX_KEPT_PIXELS", 10_000)
    pixels = decode(colour_picture(size=(400, 300), format=format))
    assert pixels.shape == (75, 100, 3)
    assert_all(pixels, RED)


def test_a_thin_image_is_padded():
    pixels = decode(colour_picture(size=(1, 2000)))
    assert pixels.shape == (2000, 20, 3)
    assert_all(pixels[:, :1], RED)
    assert_all(pixels[:, 1:], WHITE)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("size", [(12_000, 12_000), (60_000, 60_000), (1, 100_000)])
def test_too_many_pixels_are_refused_from_the_header(size):
    with pytest.raises(BadMediaError, match="too large"):
        decode(png_that_claims(*size))


@pytest.mark.filterwarnings("error")
def test_the_header_of_a_108_megapixel_photo_passes():
    with pytest.raises(BadMediaError, match="damaged"):  # for it has no pixels
        decode(png_that_claims(12_032, 9_024))


def test_other_limits_and_formats_are_refused_by_name():
    scans = saved(Image.new("L", (8, 8)), "JPEG", progressive=True)
    last_scan = scans[scans.rindex(b"\xff\xda") : -2]
    cases = {
        "32 MiB": colour_picture().ljust(MAX_FILE_BYTES + 1),
        "not JPEG, PNG, WebP or GIF": colour_picture(format="TIFF"),
        "not JPEG": tone(),
        "scans": scans[:-2] + last_scan * MAX_JPEG_SCANS + scans[-2:],
    }
    for reason, data in cases.items():
        with pytest.raises(BadMediaError, match=reason):
            decode(data)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("format", FORMATS)
def test_a_damaged_image_is_decoded_or_refused(format):
    data, rng = noise_picture(format=format), np.random.default_rng(0)
    for length in (0, 13, 40, len(data) // 2):
        with pytest.raises(BadMediaError):
            decode(data[:length])
    refused = 0
    for _ in range(100):
        damaged = np.frombuffer(data, np.uint8).copy()
        damaged[rng.integers(len(data), size=3)] = rng.integers(256, size=3)
        try:
            assert decode(damaged.tobytes()).shape[2] == 3
        except BadMediaError:
            refused += 1
    assert refused
