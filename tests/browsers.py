"""Chromium and Firefox, for the tests of pages. ATTNKERN_REQUIRE_BROWSER=1 makes the absence of either a failure."""

import os
import shutil

import pytest

REQUIRED = os.environ.get("ATTNKERN_REQUIRE_BROWSER") == "1"
if REQUIRED:
    from playwright import sync_api
else:
    sync_api = pytest.importorskip("playwright.sync_api")
expect = sync_api.expect
expect.set_options(timeout=60_000)  # for a busy machine

# Each browser's names on PATH, and how to launch it. That channel drives an unmodified Firefox, by WebDriver BiDi.
BROWSERS = {
    "chromium": (("chromium", "chromium-browser", "google-chrome"), {"args": ["--disable-gpu", "--disable-quic"]}),
    "firefox": (("firefox", "firefox-esr"), {"channel": "moz-firefox"}),
}


@pytest.fixture(scope="module", params=BROWSERS)
def browser(request):
    names, options = BROWSERS[request.param]
    if (program := next(filter(None, map(shutil.which, names)), None)) is None:
        (pytest.fail if REQUIRED else pytest.skip)(f"needs {request.param} on PATH")
    with sync_api.sync_playwright() as playwright:
        browser = getattr(playwright, request.param).launch(executable_path=program, **options)
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    """The test fails if a page asks for another file, or logs an error."""
    page, asked, faults = browser.new_page(offline=True), [], []
    page.on("request", lambda request: asked.append(request.url))
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    yield page
    page.close()
    others = [url for url in asked if not url.startswith(("data:", "blob:", "about:")) and ".html" not in url]
    assert (others, faults) == ([], [])


def boxes(locator):
    return locator.evaluate_all("all => all.map(one => one.getBoundingClientRect().toJSON())")


def opacities(canvas):
    """Of each cell of a heat map, row by row, from 0 to 1."""
    read = "map => Array.from(map.getContext('2d').getImageData(0, 0, map.width, map.height).data)"
    return [level / 255 for level in canvas.evaluate(read)[3::4]]
