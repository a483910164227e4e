"""The report in Chromium. `make test-report` runs these."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.captures import HOSTILE, report, rewind, write, write_fixed, write_hostile

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("captures")
    for number in range(60):
        write_fixed(folder, f"req_{number}", time=f"2026-03-01T10:{number:02}:00Z")
    write(folder, "clean")
    write_fixed(folder, "two", model="large", slips=[{"kind": "trailing_comma", "tool": "search"}])
    write_fixed(folder, "failed", rewinds=[rewind(outcome="failed", applied=False, written="x" * 500)])
    write_hostile(folder)
    return report(folder)


@contextmanager
def opened(browser, file, **options):
    """Fails if the page asks for anything but itself, or logs anything."""
    with browser.new_context(offline=True, **options) as context:
        page, requests, messages = context.new_page(), [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: messages.append(message.text))
        page.on("pageerror", messages.append)
        page.goto(file.as_uri())
        yield page
    assert (len(requests), messages) == (1, [])


def test_filters_narrow_the_cases(browser, file):
    with opened(browser, file) as page:
        shown = page.locator(".case:visible")
        expect(shown).to_have_count(50)
        page.get_by_role("button", name="Show more").click()
        expect(shown).to_have_count(63)
        page.get_by_role("searchbox").fill("REQ_5")
        expect(page.get_by_role("status")).to_contain_text("11 of 63")
        for name, value in {"status": "unfixed", "model": "large", "tool": "search"}.items():
            page.get_by_role("button", name="Clear").click()
            expect(shown).to_have_count(50)
            page.select_option(f"[name={name}]", value)
            expect(shown).to_have_count(1)
        page.select_option("[name=cause]", "invalid_arguments")  # that case has it too, but for another tool
        expect(shown).to_have_count(0)
        expect(page.get_by_text("No case matches")).to_be_visible()


def test_the_keyboard_leads_from_the_table_to_a_case(browser, file):
    with opened(browser, file) as page:
        for _ in range(10):
            page.keyboard.press("Tab")
            if page.locator("button:focus", has_text="trailing_comma").count():
                break
        page.keyboard.press("Enter")
        expect(page.locator(".case:visible")).to_have_count(1)
        expect(page.locator("ins:visible")).to_have_text('"Oslo"')
        page.keyboard.press("Enter")
        expect(page.locator("ins:visible")).to_have_count(0)


@pytest.mark.parametrize("bypass_csp", [False, True])
def test_hostile_text_runs_nothing_even_without_the_policy(browser, file, bypass_csp):
    with opened(browser, file, bypass_csp=bypass_csp) as page:
        page.select_option("[name=tool]", HOSTILE)
        expect(page.locator(".case:visible .sent")).to_contain_text(HOSTILE)
        assert page.evaluate("[window.ran, document.scripts.length, document.images.length]") == [None, 1, 0]


def test_the_policy_stops_a_script_that_got_into_the_page(browser, file, tmp_path):
    (changed := tmp_path / "changed.html").write_text(file.read_text().replace("<main>", "<main>" + HOSTILE))
    with browser.new_context(offline=True) as context:
        (page := context.new_page()).goto(changed.as_uri())
        assert page.evaluate("[window.ran, document.scripts.length]") == [None, 2]


def test_nothing_is_wider_than_a_phone(browser, file):
    with opened(browser, file, viewport={"width": 320, "height": 640}) as page:
        page.evaluate("document.querySelectorAll('details').forEach((one) => (one.open = true))")
        assert page.evaluate("document.documentElement.scrollWidth") <= 320


def test_without_scripts_every_case_shows(browser, file):
    with opened(browser, file, java_script_enabled=False) as page:
        assert page.locator(".case:visible").count() == 63
