"""The report in Chromium. `make test-report` runs these."""

import random
import shlex
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.captures import (
    HOSTILE,
    LONG_CALLS,
    report,
    rewind,
    serve_long_call,
    write,
    write_fixed,
    write_hostile,
)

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


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Answers in which one tool's fault was fixed and another's was not, some of which ended in an error."""
    folder, rng = tmp_path_factory.mktemp("mixed"), random.Random(1)
    kinds = ["trailing_comma", "cut_call", "call_remains"]
    for number in range(40):
        faults = [
            {"kind": rng.choice(kinds), "tool": rng.choice(["save", "weather", ""])} for _ in range(rng.randrange(4))
        ]
        rewinds = [rewind(tool=rng.choice(["save", ""]), outcome=rng.choice(["helped", "failed"]))]
        error = {"sent": {"error": {"code": "backend_error"}}} if number % 5 == 0 else {}
        reading = {"tokens": 900, "cached": 100, "prefix_break": "tools_changed", "prefix_break_at": 0}
        ids = {"response_id": f"chatcmpl-{number:03}", "call_ids": [f"call_{number:03}"]}
        write_fixed(folder, f"it's {number}", version=3, slips=faults, rewinds=rewinds, reading=reading, **error, **ids)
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
    assert ({url.partition("#")[0] for url in requests} - {"about:blank"}, messages) == ({file.as_uri()}, [])


def test_filters_narrow_the_cases(browser, file):
    with opened(browser, file) as page:
        shown = page.locator(".case:visible")
        expect(shown).to_have_count(50)
        page.get_by_role("button", name="Show more").click()
        expect(shown).to_have_count(63)
        page.get_by_role("searchbox").fill("REQ_5")
        expect(page.get_by_role("status")).to_contain_text("11 faults in 11 of 63")
        for name, value in {"status": "error", "model": "large", "tool": "search"}.items():
            page.get_by_role("button", name="Clear").click()
            expect(shown).to_have_count(50)
            page.select_option(f"[name={name}]", value)
            expect(shown).to_have_count(1)
        page.select_option("[name=cause]", "invalid_arguments")  # that case has it too, but for another tool
        expect(shown).to_have_count(0)
        expect(page.get_by_text("No case matches")).to_be_visible()


def test_the_keyboard_leads_from_the_table_to_a_case(browser, file):
    with opened(browser, file) as page:
        tab_to(page, '[data-cause="trailing_comma"] button')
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


def listed(page, **wanted):
    """The number of faults of this kind in the cases that are listed, each of which must have one."""
    selector = ".fault" + "".join(f'[data-{key}="{value}"]' for key, value in wanted.items())
    assert page.locator(".case:visible", has_not=page.locator(selector)).count() == 0
    faults = page.locator(f".case:visible {selector}")
    return faults.evaluate_all("(faults) => faults.reduce((sum, fault) => sum + Number(fault.dataset.count), 0)")


def test_the_filters_agree_with_every_figure_in_the_table(browser, mixed):
    with opened(browser, mixed) as page:
        rows = page.locator("#causes tbody tr").all()
        assert len(rows) == 11
        for row in rows:
            wanted = {key: row.get_attribute(f"data-{key}") for key in ("tool", "cause")}
            for key, value in wanted.items():
                page.select_option(f"[name={key}]", value)
            figures = map(int, row.locator(".n").all_inner_texts()[:3])
            for status, figure in zip(("", "fixed", "unfixed"), figures, strict=True):
                page.select_option("[name=status]", status)
                assert listed(page, **wanted, **({"status": status} if status else {})) == figure
                assert page.get_by_role("status").inner_text().startswith(f"{figure} fault")
        for button in page.locator("#causes .n button").all():
            button.click()
            assert page.get_by_role("status").inner_text().startswith(f"{button.inner_text()} fault")


def test_back_restores_the_filters_together_with_their_list(browser, mixed):
    def state():
        fields = page.locator("form [name]").evaluate_all("(fields) => fields.map((field) => field.value)")
        return fields, page.locator(".case:visible .command").all_text_contents()

    with opened(browser, mixed) as page:
        everything = state()
        page.select_option("[name=tool]", "save")
        page.select_option("[name=status]", "unfixed")
        chosen = state()
        assert 0 < len(chosen[1]) < len(everything[1])
        page.goto("about:blank")
        page.go_back()
        assert state() == chosen
        page.locator('#causes [data-tool="weather"] button').first.click()
        assert state() != chosen
        page.go_back()
        expect(page.locator("[name=tool]")).to_have_value("save")
        assert state() == chosen
        page.reload()
        assert state() == chosen


@pytest.mark.parametrize("id", ["chatcmpl-017", "call_017"])
def test_the_keyboard_finds_a_case_by_its_id_and_copies_its_command(browser, mixed, id):
    with opened(browser, mixed, permissions=["clipboard-read", "clipboard-write"]) as page:
        tab_to(page, "input")
        page.keyboard.type(id)
        tab_to(page, ".case summary")
        if not page.locator(".case[open]:visible").count():
            page.keyboard.press("Enter")
        tab_to(page, ".copy")
        page.keyboard.press("Enter")
        expect(page.locator(":focus")).to_have_text("Copied")
        copied = page.evaluate("navigator.clipboard.readText()")
        assert shlex.split(copied) == ["toolcall-proxy", "parse", str(mixed.parent / "it's 17.json")]


def test_without_a_clipboard_the_command_is_selected(browser, mixed):
    with opened(browser, mixed) as page:
        page.evaluate("delete Navigator.prototype.clipboard")
        page.locator(".copy").first.press("Enter")
        assert page.evaluate("getSelection().toString()") == page.locator(".command").first.text_content()


def tab_to(page, selector):
    for _ in range(60):
        page.keyboard.press("Tab")
        if page.locator(f"{selector}:focus").count():
            return
    pytest.fail(f"the keyboard does not reach {selector}")


@pytest.mark.parametrize("cause", LONG_CALLS)
@pytest.mark.parametrize("width", [360, 1280])
def test_a_fault_in_the_middle_of_2000_lines_is_in_view(browser, backend, tmp_path, cause, width):
    file = report(serve_long_call(backend, tmp_path, cause))
    with opened(browser, file, viewport={"width": width, "height": 800}) as page:
        place = page.locator(f'.fault[data-cause="{cause}"] mark .place')
        assert LONG_CALLS[cause].wrong in place.text_content()
        inner = place.evaluate("(place) => place.getClientRects()[0].toJSON()")  # This is its first line.
        outer = place.locator("xpath=ancestor::pre").bounding_box()
        assert outer["y"] <= inner["y"] <= inner["y"] + inner["height"] <= outer["y"] + outer["height"]
        assert page.locator(".sent dl").bounding_box()["height"] <= 300


def test_a_phone_shows_the_causes_in_words_and_has_large_targets(browser, mixed):
    with opened(browser, mixed, viewport={"width": 360, "height": 640}) as page:
        assert "The JSON has a trailing comma" in page.locator("#causes").inner_text()
        boxes = [one.bounding_box() for one in page.locator(":is(button, select, input, summary):visible").all()]
        assert min(min(box["height"], box["width"]) for box in boxes) >= 44
        assert page.evaluate("document.documentElement.scrollWidth") <= 360


# Paints an element's backgrounds and then its colour on a canvas, and returns WCAG's ratio between the two.
CONTRASTS = """(elements) => elements.map((element) => {
  const canvas = document.createElement("canvas").getContext("2d", { willReadFrequently: true });
  const paint = (colour) => {
    canvas.fillStyle = colour;
    canvas.fillRect(0, 0, 1, 1);
    const linear = (value) => (value <= 10 ? value / 3294.6 : ((value / 255 + 0.055) / 1.055) ** 2.4);
    const [red, green, blue] = [...canvas.getImageData(0, 0, 1, 1).data].map(linear);
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue + 0.05;
  };
  const layers = (node) => (node ? [...layers(node.parentElement), getComputedStyle(node).backgroundColor] : []);
  const [behind, text] = [layers(element).map(paint).at(-1), paint(getComputedStyle(element).color)];
  return Math.max(behind / text, text / behind);
})"""


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_coloured_text_has_enough_contrast(browser, mixed, scheme):
    with opened(browser, mixed, color_scheme=scheme) as page:
        assert min(page.locator(".tag, mark, ins, .quiet, td button code, .n button").evaluate_all(CONTRASTS)) >= 4.5
