"""Files for the scripted projector, and each API's parts that carry them."""

import base64

CAT, DOG, SOUND = b"a picture of a cat", b"a picture of a dog", b"RIFF....WAVE of a bell"


def b64(data):
    return base64.b64encode(data).decode()


def user(*parts):
    return {"role": "user", "content": list(parts)}


def text(words):
    return {"type": "text", "text": words}


def image(data):
    url = data if isinstance(data, str) else f"data:image/png;base64,{b64(data)}"
    return {"type": "image_url", "image_url": {"url": url, "detail": "high"}}


def input_image(data):
    return {"type": "input_image", "image_url": image(data)["image_url"]["url"], "detail": "auto"}


def block(data):
    source = {"type": "base64", "media_type": "image/png"}
    source = {"type": "url", "url": data} if isinstance(data, str) else source | {"data": b64(data)}
    return {"type": "image", "source": source}


def audio(data):
    return {"type": "input_audio", "input_audio": {"data": b64(data), "format": "wav"}}
