"""Chromium at a laptop's size, for the tests of the pages."""

import os
import shutil
import subprocess
import unicodedata

import pytest
from playwright.sync_api import sync_playwright

from storage.collection.corrections import read_corrections
from storage.fs.paths import StoragePath

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
IN_BROWSER = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")]


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def page(browser, tmp_path, monkeypatch):
    """A script's error, a dialog or a request to the network fails the test."""
    monkeypatch.chdir(tmp_path)
    problems = []
    with browser.new_context(viewport={"width": 1366, "height": 657}, offline=True) as context:
        opened = context.new_page()
        opened.on("pageerror", lambda error: problems.append(error))
        opened.on("dialog", lambda dialog: problems.append(dialog) or dialog.dismiss())
        opened.on("request", lambda request: request.url.startswith("http") and problems.append(request))
        yield opened
    assert problems == []


def press(page, *keys):
    """Press each key once the pictures are there, as a person would."""
    for key in keys:
        page.wait_for_function("[...document.querySelectorAll('main img')].every((image) => image.complete)")
        page.keyboard.press(key)


def click(page, selector):
    """Click after a look at the image."""
    page.wait_for_timeout(400)
    page.click(selector)


def save(page, file="saved.csv"):
    page.keyboard.press("Control+s")
    with page.expect_download() as download:
        page.keyboard.press("Enter")
    assert download.value.suggested_filename == "corrections.csv"
    download.value.save_as(file)
    return read_corrections(StoragePath(os.path.abspath(file)))[["image", "label"]].to_numpy().tolist()


def cells_missing_from_print(page, file, paper):
    """Print the page, and list the rows whose text the PDF lacks, and the pages of a table that lack its headings."""
    page.pdf(path=file, format=paper)
    text = subprocess.run(["pdftotext", "-raw", file, "-"], check=True, capture_output=True, text=True).stdout
    pages = ["".join(unicodedata.normalize("NFKC", sheet).split()) for sheet in text.split("\f")]
    tables = page.evaluate(
        "[...document.querySelectorAll('table')].map((table) => [...table.rows].map((row) => row.textContent))"
    )
    missing = []
    for table in tables:
        headings, *rows = ("".join(unicodedata.normalize("NFKC", row).split()) for row in table)
        missing += [row for row in rows if not any(row in sheet and headings in sheet for sheet in pages)]
    return missing
