"""Headless Chromium, kept from the network but for the page under test."""

import contextlib
import os
import shutil
import socket

from selenium import webdriver

from tests.cluster import until

_FLAGS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--window-size=1280,860"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


def available():
    return bool(shutil.which("chromium") and shutil.which("chromedriver"))


@contextlib.contextmanager
def open_page(url):
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in (*_FLAGS, *["--no-sandbox"] * (os.geteuid() == 0)):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as page:
        page.get(url)
        yield page


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as spare:
        return f"127.0.0.1:{spare.getsockname()[1]}"


class Page:
    def __init__(self, chromium):
        self.chromium, self.run = chromium, chromium.execute_script

    def open(self, address):
        def is_served():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", int(address.rpartition(":")[2]))) == 0

        until(is_served)
        self.chromium.get(f"http://{address}")

    def text(self, name):
        return self.run(f"return document.getElementById('{name}').innerText")

    def _each(self, selector, expression):
        found = "[...document.querySelectorAll(arguments[0])]"
        return self.run(f"return {found}.map(e => e.{expression})", selector)

    def texts(self, selector):
        return self._each(selector, "textContent")

    def boxes(self, selector):
        return self._each(selector, "getBoundingClientRect().toJSON()")

    def link(self):
        return self._each("#notice a", "href")[0]

    def emulate(self, width, scheme="light", height=700):
        screen = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.chromium.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.chromium.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
        self.run("dispatchEvent(new Event('resize'))")

    def widths(self, state):
        """Show the page on a phone and on a laptop. PAGE_PICTURES names a folder for pictures."""
        folder = os.environ.get("PAGE_PICTURES")
        for width in 390, 1280:
            self.emulate(width, height=2000 if folder else 700)
            if folder:
                self.chromium.save_screenshot(f"{folder}/{state} {width}.png")
            assert self.run("return document.documentElement.scrollWidth") <= width
            yield width

    def look(self, state):
        list(self.widths(state))
