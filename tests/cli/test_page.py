"""The page of `compare`, in Chromium."""

import os
import shutil
from pathlib import Path

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from s2fast.cli import main
from tests.support.commands import QUICK_FLAGS, TINY_FLAGS, load_json

CHROMIUM = os.environ.get("S2FAST_CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
OFFLINE_ARGS = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH, or its path in S2FAST_CHROMIUM")


@pytest.fixture
def open_page():
    """Return a function that opens the page from its file. A script error or a network request fails the test."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE_ARGS)
        page, errors = browser.new_page(offline=True), []
        page.on("pageerror", errors.append)
        page.on("dialog", errors.append)
        page.on("request", lambda request: request.url.startswith(("file:", "data:")) or errors.append(request.url))
        expect.set_options(timeout=30_000)
        yield lambda: page.goto(Path("outputs/index.html").absolute().as_uri()) and page
    assert not errors


def test_the_grid_shows_every_setting_and_the_viewer_toggles_without_moving(sd3, open_page):
    prompt = '</bdi></script><img src=x onerror="alert(1)"> {{ 7 * 7 }} & كتاب'
    flags = ["--prompt", prompt, "--negative-prompt", prompt, "--s2-scale", "1", "9", "--seed", "0", "1"]
    assert main(["compare", sd3, *flags, *TINY_FLAGS]) == 0
    page = open_page()
    expect(page.locator("#grid thead th")).to_have_text(["CFG, λ 7", "S², λ 7, ω 1", "S², λ 7, ω 9"])
    expect(page.locator("#grid .prompt")).to_have_text([prompt] * 2)
    settings = load_json("outputs/comparison.json")["settings"]
    results = [setting["results"][row] for row in (0, 1) for setting in settings]
    expect(page.locator("#grid td small")).to_have_text([f"{result['seconds']:.3g} s" for result in results])
    page.wait_for_function("[...document.images].filter(image => image.naturalWidth == 32).length == 6")

    page.locator(".result").nth(5).click()
    active_result, viewer = page.locator("#viewer .active"), page.locator("#viewer")
    expect(active_result).to_have_attribute("src", "s2_s2-scale-9/0001-seed1.png")
    bounding_box, screenshot = active_result.bounding_box(), viewer.screenshot()
    viewer.click()
    expect(active_result).to_have_attribute("src", "cfg/0001-seed1.png")
    assert active_result.bounding_box() == bounding_box and viewer.screenshot() != screenshot
    page.keyboard.press("Space")
    expect(active_result).to_have_attribute("src", "s2_s2-scale-9/0001-seed1.png")
    page.get_by_label("First result").select_option(label="S², λ 7, ω 1")
    expect(active_result).to_have_attribute("src", "s2_s2-scale-1/0001-seed1.png")
    page.keyboard.press("Escape")
    expect(viewer).to_be_hidden()


def test_the_viewer_shows_a_large_image_at_full_size_and_keeps_its_scroll_position(open_page):
    assert main(["compare", "demo", "--prompt", "bag", *QUICK_FLAGS]) == 0
    for role in ("cfg", "s2"):
        Image.open(path := f"outputs/{role}/0001.png").resize((2048, 1536)).save(path)
    page = open_page()
    page.locator(".result").nth(1).click()
    page.wait_for_function("[...viewer.children].every(image => image.naturalWidth)")
    active_result, viewport = page.locator("#viewer .active"), page.locator("#viewport")
    initial_box = active_result.bounding_box()
    assert (initial_box["width"], initial_box["height"]) == (2048, 1536)
    assert initial_box["x"] >= 0 and initial_box["y"] >= 0  # no part is out of scrolling range
    viewport.evaluate("viewport => viewport.scrollTo(300, 500)")
    scrolled_box = initial_box | {"x": initial_box["x"] - 300, "y": initial_box["y"] - 500}
    page.keyboard.press("Space")
    expect(active_result).to_have_attribute("src", "cfg/0001.png")
    assert active_result.bounding_box() == scrolled_box
    page.get_by_label("Second result").select_option(index=1)
    page.wait_for_function("[...viewer.children].every(image => image.naturalWidth)")
    assert active_result.bounding_box() == scrolled_box
    page.get_by_label("Fit to window").check()
    assert active_result.bounding_box() == pytest.approx(viewport.bounding_box(), abs=1)


def test_videos_stay_synchronized(wan, open_page):
    flags = ["--prompt", "waves", "--frames", "9", "--fps", "9", "--s2-scale", "1", "9", "--scorer", "demo"]
    assert main(["compare", wan, *flags, *TINY_FLAGS]) == 0
    page = open_page()

    def wait_until(selector, condition):
        times = f"[...document.querySelectorAll('{selector} video')].map(video => video.currentTime)"
        page.wait_for_function(f"(t => Math.max(...t) - Math.min(...t) < 1 / 9 && {condition})({times})")

    wait_until("#grid", "t[0] > 0.6")
    wait_until("#grid", "t[0] < 0.4")  # they restart together
    page.locator("#grid video").nth(2).evaluate("video => { video.currentTime += 0.5; video.playbackRate = 0.5 }")
    wait_until("#grid", "t[0] > 0.7")
    page.locator("#grid input").fill("0.5")
    wait_until("#grid", "t.every(x => Math.abs(x - 0.5) < 0.002)")
    assert page.locator("#grid video").evaluate_all("videos => videos.every(video => video.paused)")

    page.locator(".result").nth(1).click()
    wait_until("#viewer", "t.length == 2 && t.every(x => Math.abs(x - 0.5) < 0.002)")
    page.locator("dialog").get_by_text("Play").click()
    wait_until("#viewer", "t[0] > 0.6")
    page.locator("dialog").get_by_text("Pause").click()
    wait_until("#viewer", "Math.abs(t[0] - t[1]) < 0.002")
    page.locator("#viewer").click()
    expect(page.locator("#viewer .active")).to_have_attribute("src", "cfg/0001.mp4")
