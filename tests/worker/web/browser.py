"""Chromium, for the console's tests."""

import contextlib

from playwright.sync_api import expect, sync_playwright

from tests.support.tools import find_tool

NO_VALUE = "\N{EN DASH}"
NO_NETWORK_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
]
expect.set_options(timeout=60_000)


@contextlib.contextmanager
def open_browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=find_tool("chromium"), args=NO_NETWORK_FLAGS
        )


def find_card(page, title):
    return page.locator(".card", has=page.get_by_role("heading", name=title, exact=True))
