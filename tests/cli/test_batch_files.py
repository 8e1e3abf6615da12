import json
from dataclasses import replace

import pytest

from caravan.server.limits import BODY_BYTES
from tests.server.files import image, user


@pytest.fixture(scope="module")
def models(served):
    return [replace(served, modalities=frozenset({"image"}))]


def test_a_line_may_pass_the_limit_on_text_with_an_image(caravan, url, gateway, tmp_path):
    picture, file = bytes(BODY_BYTES * 3 // 4), tmp_path / "in.jsonl"
    body = {"messages": [user(image(picture))]}
    file.write_text(json.dumps({"custom_id": "a", "url": "/v1/chat/completions", "body": body}))
    assert caravan("batch", file, tmp_path / "out.jsonl", "--url", url).status == 0
    assert [one.file.data == picture for one in gateway.runs[-1].attachments] == [True]
