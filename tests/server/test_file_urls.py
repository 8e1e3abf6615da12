"""Files behind URLs. Both hosts are servers of this module's own, on loopback."""

import gzip
import threading
from contextlib import contextmanager, suppress
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

import pytest

from caravan.config.schema import Config
from caravan.server import limits
from caravan.server.app import create_app
from caravan.server.files import fetching
from tests.server.files import CAT, block, image, input_image, user
from tests.support.api import listening

CHAT = "/v1/chat/completions"
MOST_BYTES = 1000


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, self.headers))
        name, _, rest = self.path[1:].partition("?")
        status, headers, data = {
            "cat": (200, {}, CAT),
            "zipped": (200, {"content-encoding": "gzip"}, gzip.compress(CAT)),
            "to": (302, {"location": unquote(rest), "set-cookie": "a=b"}, b""),
            "loop": (302, {"location": "/loop"}, b""),
            "absent": (404, {}, b"private words"),
            "full": (200, {}, bytes(MOST_BYTES)),
            "long": (200, {}, bytes(MOST_BYTES + 1)),
            "declared": (200, {"content-length": MOST_BYTES + 1}, b""),
            "cut": (200, {"content-length": 99}, b"private words"),
            "inflates": (200, {"content-encoding": "gzip"}, gzip.compress(bytes(99_999))),
            "unzipped": (200, {"content-encoding": "gzip"}, b"private words"),
            "drips": (200, {}, b"a"),
        }[name]
        self.send_response(status)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(data)
            while name == "drips" and not self.server.ended.wait(0.01):
                self.wfile.write(data)

    def log_message(self, *args):
        pass


@contextmanager
def hosting():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.ended = [], threading.Event()
        server.host = f"127.0.0.1:{server.server_port}"
        server.url = f"http://{server.host}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.ended.set()
        server.shutdown()


@pytest.fixture(scope="module")
def listed():
    with hosting() as server:
        yield server


@pytest.fixture
def unlisted():
    with hosting() as server:
        yield server


@pytest.fixture(scope="module")
def models(served):
    return [replace(served, modalities=frozenset({"image"}))]


@pytest.fixture(scope="module")
def url(models, scripted, listed):
    config = Config(models=[{"model": "small"}], media_hosts=[listed.host])
    with listening(create_app(models, scripted, config=config)) as url:
        yield url


@pytest.fixture
def ask(http, listed, monkeypatch):
    listed.requests.clear()
    monkeypatch.setattr(fetching, "MAX_FILE_BYTES", MOST_BYTES)
    return lambda *urls, path=CHAT: http.post(path, json={"messages": [user(*map(image, urls))]})


def cause(response):
    assert response.status_code == 400
    message = response.json()["error"]["message"]
    assert message.startswith("Could not process image at messages[0].content[")
    assert not any(word in message for word in ("private", "127.0.0.1"))
    return message


def test_a_listed_host_serves_each_api(http, gateway, listed):
    for path, body in (
        (CHAT, {"messages": [user(image(f"{listed.url}/cat"))]}),
        ("/v1/responses", {"input": [user(input_image(f"{listed.url}/zipped"))]}),
        ("/v1/messages", {"messages": [user(block(f"{listed.url}/to?/cat"))], "max_tokens": 9}),
    ):
        assert http.post(path, json=body).is_success
        assert [one.file.data for one in gateway.runs[-1].attachments] == [CAT]


def test_each_url_is_fetched_once_and_keeps_its_place(ask, gateway, listed):
    assert ask(*(f"{listed.url}/{name}" for name in ("cat", "full", "cat"))).is_success
    assert [one.file.data for one in gateway.runs[-1].attachments] == [CAT, bytes(MOST_BYTES), CAT]
    assert len(listed.requests) == 2


def test_a_signed_url_is_sent_as_it_was_written(ask, listed):
    signed = "/cat?name=a%2Fb%3Bc%2A&signature=%7e%2B"
    for given in (signed, f"/to?{quote(signed)}"):
        assert ask(listed.url + given).is_success
        assert listed.requests[-1][0] == signed
    assert ask(f"{listed.url}/cat?a é#top").is_success
    assert listed.requests[-1][0] == "/cat?a%20%C3%A9"


def test_a_url_that_cannot_be_followed_is_a_400(ask, listed):
    for url in ("http:", "http:///cat", "http://[", "http://127.0.0.1:port/"):
        cause(ask(url))
    assert "TLS" in cause(ask(f"https://{listed.host}/cat"))


def test_no_other_host_hears_of_a_request(ask, listed, unlisted, models, gateway):
    assert "media_hosts" in cause(ask(f"{unlisted.url}/cat"))
    assert "media_hosts" in cause(ask(f"{listed.url}/to?{unlisted.url}/cat"))
    assert "password" in cause(ask(f"http://{listed.host}@{unlisted.host}/cat"))
    with listening(create_app(models, gateway)) as by_default:
        assert "media_hosts" in cause(ask(f"{unlisted.url}/cat", path=by_default + CHAT))
    assert not unlisted.requests


def test_a_redirect_cannot_read_a_file(ask, listed, tmp_path):
    (path := tmp_path / "cat.png").write_bytes(CAT)
    assert "not http: or https:" in cause(ask(f"{listed.url}/to?{path.as_uri()}"))


def test_no_credentials_cookies_or_proxies_are_used(ask, listed, unlisted, monkeypatch, tmp_path):
    (netrc := tmp_path / "netrc").write_text("machine 127.0.0.1 login a password b")
    for name, value in {"NETRC": netrc, "http_proxy": unlisted.url, "no_proxy": ""}.items():
        monkeypatch.setenv(name, str(value))
    assert ask(f"{listed.url}/to?/cat").is_success
    assert "password" in cause(ask(f"http://a:b@{listed.host}/cat"))
    assert [path for path, _ in listed.requests] == ["/to?/cat", "/cat"]
    assert not any(h["cookie"] or h["authorization"] for _, h in listed.requests)
    assert not unlisted.requests


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("absent", "status 404"),
        ("loop", "redirects more than 5 times"),
        ("long", "over the limit"),
        ("declared", "over the limit"),
        ("inflates", "over the limit"),
        ("cut", "could not be fetched"),
        ("unzipped", "could not be fetched"),
    ],
)
def test_a_bad_answer_is_a_400_that_quotes_none_of_it(ask, gateway, listed, name, words):
    assert words in cause(ask(f"{listed.url}/{name}"))
    assert len(listed.requests) == (6 if name == "loop" else 1)
    assert not gateway.laid_out


def test_a_requests_urls_share_their_bytes_and_their_time(ask, listed, monkeypatch):
    monkeypatch.setattr(limits, "FETCHED_BYTES", 2 * MOST_BYTES)
    assert "together" in cause(ask(*(f"{listed.url}/full?{n}" for n in range(3))))
    monkeypatch.setattr(limits, "FETCH_S", 0.1)
    assert "0.1 s" in cause(ask(f"{listed.url}/drips"))


@pytest.mark.parametrize(
    ("host", "port", "is_listed"),
    [
        ("a.example", 443, True),
        ("A.example.", 80, True),
        ("a.example", 8080, False),
        ("x.a.example", 443, False),
        ("x.y.b.example", 443, True),
        ("b.example", 443, False),
        ("xb.example", 443, False),
        ("x.b.example.c.example", 443, False),
        ("c.example", 8443, True),
        ("c.example", 443, False),
        ("2001:db8::1", 80, True),
    ],
)
def test_which_hosts_an_entry_stands_for(host, port, is_listed):
    hosts = ["a.example", "*.b.example", "c.example:8443", "[2001:db8::1]"]
    assert fetching.is_listed(host, port, hosts) == is_listed
