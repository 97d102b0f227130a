"""Every test runs in Chromium on a desktop with SQLite, and in Firefox on a phone with PostgreSQL."""

import functools
import subprocess
from types import SimpleNamespace

import pytest
from browsers import DESKTOP, PHONE, launch, opened, sign_in, visit
from folder import PRICED, SCRIPTED, Folder
from playwright.sync_api import sync_playwright


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def site(request, pavio, serve, new_database, tmp_path_factory):
    """A browser, and a server with keys, prices and full logging, whose own clients have an admin key."""
    is_firefox, home = request.param == "firefox", tmp_path_factory.mktemp("console")
    place = ("--ledger", new_database()) if is_firefox else ()
    folder = Folder(pavio, home / "data", *place)
    flags = ("--max-context", 2048, "--kv-memory", "128MiB", "--log-content", "full")
    admin = folder.key("--admin")

    def sql(script):
        return subprocess.run(["psql", place[1], "-qc", script], check=True) if place else folder.sql(script)

    with (
        serve(*SCRIPTED, *flags, *PRICED, *place, data_dir=folder.path, api_key=admin.secret) as server,
        sync_playwright() as playwright,
        launch(playwright, request.param) as browser,
    ):
        screen = PHONE if is_firefox else DESKTOP
        yield SimpleNamespace(server=server, folder=folder, browser=browser, screen=screen, sql=sql)


@pytest.fixture
def server(site):
    return site.server


@pytest.fixture
def office(site):
    return site.folder


@pytest.fixture
def door(site):
    with opened(site.browser, site.server, viewport=site.screen, locale="en-US") as page:
        yield page


@pytest.fixture
def view(door, server):
    sign_in(door, server.api_key)
    return functools.partial(visit, door)
