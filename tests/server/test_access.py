"""Who may use a server. Every request goes to loopback, whatever its headers say."""

import json
import re
import shlex

import pytest

from optimum_gaudi.cli import main
from optimum_gaudi.server.settings import KEY_VARIABLE

from ..helpers import ROOT
from .servers import ROUTE, noise, serving

OTHER = "https://other.example"


def status(server, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return server.http.post(ROUTE, files={"file": noise(1)}, headers=headers).status_code


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": OTHER},
        {"origin": "null"},
        {"origin": "http://localhost:3000"},
        {"host": "other.example:8000"},
        {"host": "127.0.0.1.other.example", "origin": "http://127.0.0.1.other.example"},
        {"host": "speech", "origin": OTHER},
        {"host": "intranet", "origin": "http://intranet"},
        {"sec-fetch-site": "cross-site"},
    ],
    ids=str,
)
def test_a_page_of_another_site_gets_a_403(ctc, headers):
    assert status(ctc, **headers) == 403
    for response in (ctc.http.get(path, headers=headers) for path in ("/v1/models", "/metrics")):
        assert response.status_code == 403 and "--allowed_" in response.json()["error"]["message"]
        assert "access-control-allow-origin" not in response.headers


@pytest.mark.parametrize("host", ["speech", "localhost:8000", "127.0.0.1", "[::1]:8000", "LOCALHOST.", "10.0.0.7:80"])
def test_clients_and_proxies_that_are_no_browsers_are_served(ctc, host):
    assert status(ctc, host=host) == 200


def test_no_reply_has_a_local_path(ctc, checkpoint):
    replies = ctc.http.get("/v1/models"), ctc.http.get("/metrics"), ctc.post(b"junk" * 99), ctc.post(noise(3)[:50_000])
    assert not any(str(checkpoint.parent) in f"{each.text}{each.headers}" for each in replies)


def test_sites_and_names_can_be_allowed(checkpoint, tmp_path):
    flags = ["--allowed_origins", "HTTPS://App.example:443/", "--allowed_hosts", "*.corp.example"]
    with serving(checkpoint, tmp_path, *flags) as server:
        page = {"origin": "https://app.example", "host": "speech.corp.example"}
        asked = server.http.options(ROUTE, headers=page | {"access-control-request-method": "POST"})
        answered = server.http.post(ROUTE, files={"file": noise(1)}, headers=page)
        for response in (asked, answered):
            assert response.status_code == 200 and response.headers["access-control-allow-origin"] == page["origin"]
        assert status(server, origin=OTHER) == status(server, host="corp.example.other.example") == 403


def test_a_key_opens_the_server_under_any_name(checkpoint, tmp_path):
    with serving(checkpoint, tmp_path, "--api_key", "dummy") as server:
        assert status(server, host="speech.example", origin=OTHER, authorization="Bearer dummy") == 200
        assert (status(server, host="speech.example"), status(server, origin=OTHER)) == (401, 403)
        assert server.http.get("/health", headers={"host": "speech.example"}).status_code == 200


@pytest.fixture
def started(monkeypatch):
    """The settings of each server that would have been started. None takes a port."""
    seen = []

    class Service:
        def __init__(self, settings):
            seen.append(settings)

        def run(self, load):
            pass

    monkeypatch.setattr("optimum_gaudi.server.service.Service", Service)
    monkeypatch.delenv(KEY_VARIABLE, raising=False)
    return seen


def test_the_dockerfiles_arguments_need_a_key(started, monkeypatch, capsys):
    page = (ROOT / "docs/serving.md").read_text()
    words = json.loads(re.search(r"^ENTRYPOINT (.*)", page, re.M)[1])[1:]
    words += shlex.split(re.search(r"8000:8000 speech (.*)", page)[1])
    assert main(words) == 2 and not started
    assert f"Set {KEY_VARIABLE}, or add --allow_keyless" in capsys.readouterr().err
    monkeypatch.setenv(KEY_VARIABLE, "dummy")
    assert main(words) == 0 and (started[0].host, started[0].api_key) == ("0.0.0.0", "dummy")


@pytest.mark.parametrize(
    ("host", "is_local"), [("::", False), ("", False), ("speech.example", False), ("::1", True), ("localhost", True)]
)
def test_only_loopback_needs_neither_a_key_nor_the_flag(started, host, is_local):
    words = ["serve", "--model", "any", "--host", host]
    assert (main(words), main([*words, "--allow_keyless"])) == (0 if is_local else 2, 0)
    assert len(started) == 1 + is_local
