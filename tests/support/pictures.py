"""Generated pictures and sounds, as the bytes of a file."""

import io
import wave

import numpy as np
from PIL import Image, ImageDraw, ImageFont


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def colour_picture(colour="red", size=(256, 256), format="PNG"):
    return saved(Image.new("RGB", size, colour), format)


def word_picture(word="HELLO", size=(512, 256), format="PNG", *, colour="black", ground="white"):
    image = Image.new("RGB", size, ground)
    font = ImageFont.load_default(min(size[1] / 2, 1.2 * size[0] / len(word)))
    ImageDraw.Draw(image).text((size[0] / 2, size[1] / 2), word, colour, font, anchor="mm")
    return saved(image, format)


def noise_picture(seed=0, size=(64, 48), format="PNG"):
    """No two of its parts are alike, so cells in the wrong order or place show."""
    blocks = np.random.default_rng(seed).integers(0, 256, (16, 16, 3), np.uint8)
    return saved(Image.fromarray(blocks).resize(size, Image.Resampling.NEAREST), format)


def tone(hertz=440, seconds=1.0, rate=16000, channels=1):
    """A WAV file."""
    samples = 16000 * np.sin(2 * np.pi * hertz / rate * np.arange(round(seconds * rate)))
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((channels, 2, rate, 0, "NONE", ""))
        writer.writeframes(samples.astype("<i2").repeat(channels).tobytes())
    return file.getvalue()
