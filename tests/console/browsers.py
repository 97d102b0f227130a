"""The console in a real browser, as its user works it."""

import contextlib
import shutil

import pytest
from playwright.sync_api import expect

MARKUP = """<img src=x onerror="window.ran=1"><script>window.ran=1</script>"""
PHONE, DESKTOP = {"width": 390, "height": 800}, {"width": 1366, "height": 800}
expect.set_options(timeout=30_000)


def launch(playwright, name):
    if name == "firefox":
        program = shutil.which("firefox-esr") or shutil.which("firefox") or pytest.fail("install Firefox")
        # This channel drives a stock Firefox through WebDriver BiDi.
        return playwright.firefox.launch(channel="moz-firefox", executable_path=program)
    program = shutil.which("chromium") or shutil.which("google-chrome") or pytest.fail("install Chromium")
    return playwright.chromium.launch(executable_path=program, args=["--disable-quic", "--no-proxy-server"])


@contextlib.contextmanager
def opened(browser, server, **options):
    """The page before signing in. It may raise no error, and ask for nothing from elsewhere."""
    with browser.new_context(timezone_id="America/Sao_Paulo", **options) as context:
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on(
            "console",
            lambda it: it.type == "error" and "Failed to load" not in it.text and faults.append(it.text),
        )
        page.on(
            "request",
            lambda it: it.url.removeprefix("blob:").startswith(server.root) or faults.append(it.url),
        )
        page.goto(f"{server.root}/console")
        yield page
        assert faults == [] and page.evaluate("window.ran") is None


def press(place, name):
    place.get_by_role("button", name=name, exact=True).click()


def download(page, place):
    """Presses Download, and gives the file's text. A driven Firefox saves no blob, so that is read."""
    if page.context.browser.browser_type.name != "firefox":
        with page.expect_download() as saved:
            press(place, "Download")
        return saved.value.path().read_text()
    page.evaluate("""() => { window.saved = new Promise((resolve) => {
        const create = URL.createObjectURL;
        URL.createObjectURL = (blob) => (resolve(blob.text()), create(blob));
    }) }""")
    press(place, "Download")
    return page.evaluate("window.saved")


def follow(place, name):
    place.get_by_role("link", name=name, exact=True).click()


def visit(page, name):
    """Follows the menu, and waits until the last page is gone: its rows could match the next step."""
    follow(page.locator("nav"), name)
    expect(page.locator("nav [aria-current=page]")).to_have_text(name)
    return page


def field(place, label):
    """A label's text includes the options of its control."""
    return place.locator("label", has=place.get_by_text(label, exact=True)).locator("input, select, textarea")


def sign_in(page, secret):
    page.locator("input[name=key]").fill(secret)
    page.keyboard.press("Enter")


def tile(page, label):
    return page.locator(".tile", has=page.get_by_text(label, exact=True)).locator("strong")


def row(page, text):
    return page.locator("tbody tr", has_text=text)


def search(page, by, text):
    field(page, "Search by").select_option(by)
    field(page, "Search for").fill(text)
    press(page, "Search")


def assert_readable(page):
    """Nothing lies beside the screen, and no text is drawn smaller than 11 px."""
    faults = page.locator("main *:not(option, datalist)").evaluate_all("""nodes => nodes.filter((node) => {
        const box = node.getBoundingClientRect();
        const isOutside = box.width > 0 && (box.right > innerWidth + 1 || box.left < -1);
        return isOutside || (node.tagName === "text" && box.height < 11);
    }).map((node) => node.outerHTML.slice(0, 100))""")
    assert faults == []
