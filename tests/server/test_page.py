"""The page at `/` in a real browser, whose microphone plays a recording."""

import os
import shutil
from contextlib import contextmanager

import jiwer
import numpy as np
import pytest
import soundfile

from optimum_gaudi.data.text.scoring import normalize_text

from ..helpers import REAL_MODEL, TOKENS, write_checkpoint
from ..test_real_speech import clips
from .servers import noise, serving

pytestmark = pytest.mark.slow
_QUIET = ("gpu", "quic", "background-networking", "component-update", "sync")


@contextmanager
def opened(server, *flags):
    """The page, which may ask nothing of any other host and may raise no error."""
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")) and not os.environ.get("CI"):
        pytest.skip("needs chromium")
    from playwright.sync_api import sync_playwright

    flags += (*(f"--disable-{each}" for each in _QUIET), "--no-first-run", "--no-proxy-server")
    flags += ("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",)
    with sync_playwright() as driver, driver.chromium.launch(executable_path=chromium, args=flags) as browser:
        page, asked, errors = browser.new_page(), [], []
        page.on("request", lambda request: asked.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(server.url)
        yield page
        assert not errors and all(url.removeprefix("blob:").startswith(server.url) for url in asked)


def downloaded(page, name):
    with page.expect_download() as download:
        page.get_by_role("button", name=name).click()
    return download.value.path().read_text()


def test_speaking_shows_captions_and_gives_subtitles(speech, tmp_path):
    path, said = next(
        pair for pair in zip(*clips(speech / "librispeech"), strict=True) if 15 < len(pair[1].split()) < 22
    )
    soundfile.write(played := tmp_path / "a.wav", np.pad(soundfile.read(path)[0], (16_000, 16_000)), 16_000)
    microphone = "--use-fake-ui-for-media-stream", "--use-fake-device-for-media-stream"
    with (
        serving(REAL_MODEL, tmp_path, "--api_key", "dummy", REAL_VOICES=1) as server,
        opened(server, *microphone, f"--use-file-for-fake-audio-capture={played}%noloop") as page,
    ):
        for key in ("wrong", "dummy"):
            page.get_by_label("needs its key").fill(key)
            page.get_by_role("button", name="Use it").click()
            page.get_by_text("That key is wrong." if key == "wrong" else REAL_MODEL).wait_for()
        page.get_by_role("button", name="Speak").click()
        page.locator("#text .draft:not(:empty)").wait_for()
        page.wait_for_timeout(1000 * soundfile.info(played).duration)
        page.get_by_role("button", name="Stop").click()
        page.get_by_text("Done.", exact=True).wait_for()
        text = downloaded(page, "Text")
        assert text.split() == page.inner_text("#text").split() and jiwer.wer(said.lower(), normalize_text(text)) < 0.25
        assert downloaded(page, "SRT").startswith("1\n00:00:0") and " --> " in downloaded(page, "VTT")
        if picture := os.environ.get("PAGE_PICTURE"):
            page.screenshot(path=picture)


def test_a_dropped_file_is_shown_as_text_even_if_it_is_markup(tmp_path):
    markup = [f"<img/src=x/onerror=document.title={n}>" for n in range(26)]
    model = write_checkpoint(tmp_path / "model", [*TOKENS[:6], *markup])
    with serving(model, tmp_path) as server, opened(server) as page:
        page.get_by_text("model", exact=True).wait_for()
        drop = """bytes => {
            const dataTransfer = new DataTransfer();
            dataTransfer.items.add(new File([new Uint8Array(bytes)], "<b>talk.wav"));
            document.dispatchEvent(new DragEvent("drop", { dataTransfer }));
        }"""
        page.evaluate(drop, list(audio := noise(0.5)))
        page.get_by_text("Done.", exact=True).wait_for()
        assert "<img/src" in page.inner_text("#text") == server.transcribe(audio).text
        assert page.locator("img, b").count() == 0
        assert downloaded(page, "SRT") == server.post(audio, response_format="srt").text
        page.set_input_files("#file", {"name": "a.wav", "mimeType": "audio/wav", "buffer": b"no audio"})
        page.get_by_text("Cannot decode the upload").wait_for()
