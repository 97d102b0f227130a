"""The console in a real Chromium."""

import json
import re
import shutil

import pytest
from folder import chat, complete, ok, refusal
from playwright.sync_api import expect, sync_playwright

MARKUP = """<img src=x onerror="window.ran=1"><script>window.ran=1</script>"""
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("google-chrome") or pytest.fail("install Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=program, args=["--disable-quic", "--no-proxy-server"]
        )


@pytest.fixture
def door(browser, operated):
    """The page before signing in. It may raise no error, and ask for nothing from elsewhere."""
    with browser.new_context() as context:
        page, faults = context.new_page(), []
        page.on("pageerror", faults.append)
        page.on(
            "console",
            lambda it: it.type == "error" and "status of 4" not in it.text and faults.append(it.text),
        )
        page.on("request", lambda it: it.url.startswith(operated.root) or faults.append(it.url))
        page.goto(f"{operated.root}/console")
        yield page
        assert faults == [] and page.evaluate("window.ran") is None


def press(place, name):
    place.get_by_role("button", name=name, exact=True).click()


def sign_in(page, secret):
    page.get_by_label("Admin key").fill(secret)
    press(page, "Sign in")


@pytest.fixture
def view(door, operated):
    sign_in(door, operated.api_key)

    def go(name):
        door.get_by_role("link", name=name).click()
        return door

    return go


def tile(page, label):
    return page.locator(".tile", has=page.get_by_text(label, exact=True)).locator("strong")


def search(page, by, text):
    page.get_by_label("Search by").select_option(by)
    page.get_by_label("Is exactly").fill(text)
    press(page, "Search")


def test_only_an_admin_key_opens_it_and_a_revoked_one_closes_it(door, office):
    sign_in(door, office.key().secret)
    expect(door.get_by_role("alert")).to_contain_text("admin routes need an admin key")
    sign_in(door, (admin := office.key("--admin")).secret)
    expect(door.get_by_role("status")).to_have_text("Live")
    office.run("keys", "revoke", admin.name)
    door.get_by_role("link", name="Keys").click()
    expect(door.get_by_label("Admin key")).to_be_visible()


def test_the_plots_follow_the_traffic_in_light_and_in_dark(view, operated):
    page = view("Live")
    expect(page.get_by_role("img")).to_have_count(4)
    ok(complete(operated, max_tokens=20))
    expect(page.get_by_text(f"{operated.health()['num_generated_tokens']:,} since the start")).to_be_visible()
    expect(tile(page, "First token")).to_have_text(re.compile(r"\d m?s"))
    expect(page.get_by_role("img", name="Latency").locator("path.line")).to_have_count(2)

    def brightness():
        return int(re.search(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0])

    assert brightness() > 200
    page.emulate_media(color_scheme="dark")
    assert brightness() < 50
    press(page, "Theme")
    assert brightness() > 200


def test_usage_adds_up_and_breaks_even(view, operated, office):
    key = office.key()
    for _ in range(3):
        ok(complete(operated, key))
    page = view("Usage")
    row = page.get_by_role("row", name=key.name).first
    expect(row.get_by_role("cell")).to_have_text([key.name, "3", "9", "0", "6", "21.00 BRL"])
    page.get_by_label("GPU, an hour").fill("2.38")
    page.get_by_label("API, a million out").fill("3.99")
    press(page, "Show")
    expect(tile(page, "Break-even")).to_have_text("166 tokens/s")


def test_logged_markup_stays_text_and_its_subject_can_be_erased(view, operated):
    ok(chat(operated, text=MARKUP, user=MARKUP))
    assert chat(operated, user=MARKUP, messages=[None, {"role": {}, "tool_calls": [7]}]).status_code == 400
    page = view("Audit trail")
    search(page, "subject", MARKUP)
    rows = page.locator("tbody tr")
    expect(rows).to_have_count(2)
    expect(rows.last).to_contain_text(MARKUP)
    for row, text in ((rows.first, "This reading is on record."), (rows.last, MARKUP)):
        row.get_by_role("button").click()
        expect(page.get_by_role("dialog").get_by_text(text, exact=True)).to_be_visible()
        assert page.locator("img").count() == 1, "only the logo"
        press(page, "Close")

    press(page, "Erase a person")
    page.get_by_label("Subject, exactly").fill(MARKUP)
    press(page, "Erase for good")
    expect(page.get_by_role("dialog")).to_contain_text("Erased from 2 records")
    expect(page.get_by_text("No record matches.")).to_be_attached()


def test_verifying_takes_checkpoints_as_users_save_them(view, office, tmp_path):
    checkpoint, file = office.json("audit", "checkpoint"), tmp_path / "checkpoints.jsonl"
    page = view("Audit trail")
    press(page, "Verify")
    press(page, "Verify now")
    expect(page.locator(".notice")).to_contain_text("Only a checkpoint shows")
    for saved, verdict in (
        (checkpoint, "It agrees with the checkpoints"),
        (checkpoint | {"seq": 0}, "is broken"),
    ):
        file.write_bytes(f"\ufeff{json.dumps(saved)}\r\n\r\n".encode())
        page.get_by_label("Checkpoints").set_input_files(file)
        press(page, "Verify now")
        expect(page.locator(".notice")).to_contain_text(verdict)


def test_an_agents_run_is_a_timeline(view, operated, office):
    key = office.key()
    key.headers["x-pavio-run"] = "run_timeline"
    for _ in range(3):
        ok(complete(operated, key))
    page = view("Audit trail")
    search(page, "run", "run_timeline")
    expect(page.locator("tbody tr")).to_have_count(3)
    page.get_by_role("link", name="timeline").first.click()
    expect(tile(page, "Cost")).to_have_text("21.00 BRL")
    starts = [lane.locator("i").first.bounding_box()["x"] for lane in page.locator(".lane").all()]
    assert len(starts) == 3 and starts[0] < starts[1] < starts[2]


def test_a_key_is_made_changed_and_revoked(view, operated):
    page = view("Keys")
    press(page, "New key")
    page.get_by_label("Name, of").fill("produção")
    page.get_by_label("Budget", exact=True).fill("5")
    page.get_by_label("Last day").fill("2099-12-31")
    press(page, "Create")
    headers = {"authorization": f"Bearer {page.locator('.secret').inner_text()}"}

    def ask():
        body = {"model": operated.model, "prompt": [500] * 3, "max_tokens": 2}
        return refusal(operated.http.post("/v1/completions", json=body, headers=headers))

    assert ask() == (429, "insufficient_quota")
    press(page, "Close")
    row = page.get_by_role("row", name="produção")
    press(row, "Edit")
    page.get_by_label("Budget", exact=True).fill("50")
    press(page, "Save")
    expect(row).to_contain_text("of 50")
    expect(row).to_contain_text("2099-12-31")
    assert ask() == (200, None)
    press(row, "Revoke")
    press(page, "Revoke for good")
    expect(row).to_contain_text("revoked")
    assert ask() == (401, "key_revoked")


def test_the_playground_makes_a_tool_round_trip(view, office):
    page = view("Playground")
    tools = page.get_by_role("textbox", name="Tools")
    example = tools.input_value()
    page.get_by_label("Message").fill("Where is order 1042?")
    tools.fill("[")
    press(page, "Send")
    expect(page.get_by_role("alert")).to_contain_text("the tools are not JSON")
    tools.fill(example)
    page.get_by_label("Call a tool").select_option("required")
    page.get_by_label("Most tokens").fill("80")
    press(page, "Send")
    results = page.get_by_label("Result of get_order")
    results.first.fill(MARKUP)
    expect(page.locator(".assistant pre").first).to_contain_text('get_order({"number": ')
    page.get_by_label("Call a tool").select_option("none")
    press(page, "Return")
    expect(page.locator(".assistant small")).to_have_count(2)
    expect(page.locator(".message.tool p").first).to_have_text(MARKUP)
    sent = office.record(office.records()[-1]["id"])["content"]["request"]["messages"]
    assert [it["role"] for it in sent[:3]] == ["user", "assistant", "tool"] and sent[2]["content"] == MARKUP


def test_a_comparison_is_run_and_plotted_with_its_disagreements_as_text(view, operated, office):
    page = view("Compare")
    key = office.key()
    ok(chat(operated, key, "What is the weather in Lisbon?", max_tokens=None))
    lines = [{"role": "user", "content": MARKUP}, {"role": "assistant", "content": MARKUP}]
    (file := office.path.parent / "markup.jsonl").write_text(json.dumps({"messages": lines}))
    office.run("compare", file, "--to", operated.model)
    page.reload()
    expect(page.locator(".notice")).to_contain_text("agrees with the file on 0% of 1 requests")
    expect(page.locator(".pair pre")).to_have_text([MARKUP, MARKUP, "The order has shipped."])

    page.get_by_label("Most requests").fill("1")
    press(page, "Compare")
    expect(page.locator(".notice")).to_contain_text("on 100% of 1 requests (21% to 100%)")
    expect(page.locator(".measure").first.locator("circle")).to_have_attribute("cx", "100%")
