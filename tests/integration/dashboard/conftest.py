import pytest

from tests import browser


@pytest.fixture(scope="session")
def chromium():
    if not browser.available():
        pytest.skip("needs Chromium and its driver")
    with browser.open_page("about:blank") as opened:
        yield opened


@pytest.fixture
def blank(chromium):
    """The browser, with no page. One that stayed open would go on polling its old port."""
    page = browser.Page(chromium)
    page.emulate(1280)
    yield page
    chromium.get("about:blank")


@pytest.fixture
def page(cluster, blank):
    """The page of a driver in a process of its own."""
    address = browser.free_address()
    blank.flags = "--http", address
    cluster.start_daemon(*blank.flags, "--state", cluster.folder / "state")
    blank.open(address)
    return blank
