"""The console's live figures, playground, routes, adapters and batches."""

import re
import signal

from batches import client_of, line, start
from browsers import MARKUP, assert_readable, field, follow, opened, press, row, sign_in, tile, visit
from folder import MODEL, SMALL, Folder, complete, ok
from playwright.sync_api import expect


def test_only_an_admin_key_opens_it_and_live_ends_when_that_is_revoked(door, office):
    sign_in(door, office.key().secret)
    expect(door.get_by_role("alert")).to_have_text("This key is not an admin key.")
    sign_in(door, (admin := office.key("--admin")).secret)
    expect(door.get_by_role("status")).to_have_text("Live")
    office.run("keys", "revoke", admin.name)
    expect(door.locator(".door")).to_contain_text("This key was revoked.")


def test_live_follows_the_traffic_and_says_when_the_server_hangs(view, server):
    page = view("Live")
    expect(page.locator("svg[role=img]")).to_have_count(4)
    ok(complete(server, max_tokens=20))
    expect(page.get_by_text(f"{server.health()['num_generated_tokens']:,} since the start")).to_be_visible()
    expect(tile(page, "First token")).to_have_text(re.compile(r"\d m?s"))
    expect(page.locator("path.line").first).not_to_have_css("display", "none")
    assert_readable(page)
    server.process.send_signal(signal.SIGSTOP)
    try:
        expect(page.get_by_role("status")).to_have_text("The server does not answer")
    finally:
        server.process.send_signal(signal.SIGCONT)
    expect(page.get_by_role("status")).to_have_text("Live")

    def brightness():
        return int(re.search(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0])

    light = brightness()
    press(page, "Theme")
    assert brightness() < 50 < light


def test_a_lost_connection_is_said_in_words_and_can_be_tried_again(view):
    page = view("Models")
    expect(row(page, MODEL)).to_be_visible()
    page.evaluate(
        "window.kept = fetch; window.fetch = () => Promise.reject(new TypeError('Failed to fetch')); 0"
    )
    view("Routes")
    expect(page.get_by_role("alert")).to_contain_text("The server does not answer.")
    page.evaluate("window.fetch = window.kept; 0")
    press(page, "Try again")
    expect(page.get_by_text("There is no route")).to_be_visible()


def test_the_playground_answers_after_a_forced_call_and_keeps_line_breaks(view, office):
    page = view("Playground")
    example = field(page, "Tools").input_value()
    field(page, "Message").fill("Hello.\nWhere is order 1042?")
    field(page, "Tools").fill("[")
    press(page, "Send")
    expect(page.get_by_role("alert")).to_contain_text("The tools are not JSON")
    field(page, "Tools").fill(example)
    field(page, "Call a tool").select_option("required")
    press(page, "Send")
    field(page, "Result of get_order").fill(f"{MARKUP}\nshipped")
    press(page, "Return the results")
    expect(page.locator(".assistant p")).to_have_text("The order has shipped.")
    expect(page.locator(".assistant small")).to_be_visible()
    last = [it for it in office.records() if it.get("route") == "POST /v1/chat/completions"][-1]
    sent = office.record(last["id"])["content"]["request"]["messages"]
    assert [it["content"] for it in sent] == ["Hello.\nWhere is order 1042?", "", f"{MARKUP}\nshipped"]
    assert_readable(page)


def test_the_playground_keeps_its_thread_the_draft_and_the_focus(view):
    page = view("Playground")
    field(page, "Message").fill("Tell a slow story.")
    press(page, "Send")
    expect(page.locator(".assistant p")).to_contain_text("Once")
    press(page, "Stop")
    expect(page.locator(".assistant small")).to_have_text("Stopped")
    field(page, "Most tokens").fill("6")
    field(page, "Message").fill("Tell a slow story.")
    field(page, "Message").press("Enter")
    field(page, "Message").fill("a draft")
    field(page, "System prompt").focus()
    expect(page.locator(".assistant small").last).to_contain_text("cut off at the limit")
    expect(field(page, "System prompt")).to_be_focused()
    view("Keys")
    view("Playground")
    expect(page.locator(".message")).to_have_count(4)
    expect(field(page, "Message")).to_have_value("a draft")


def test_the_playground_sends_what_is_typed_before_its_first_frame(view):
    page = view("Models")
    page.evaluate("""() => new MutationObserver(async (_, observer) => {
        const message = document.querySelector("textarea[placeholder]");
        if (!message) return;
        observer.disconnect();
        message.value = "Hello.";
        await message.dispatchEvent(new Event("input"));
        message.form.requestSubmit();
    }).observe(document.body, { childList: true, subtree: true })""")
    view("Playground")
    expect(page.locator(".message.user p")).to_have_text("Hello.")


def test_a_route_is_made_and_undone_but_not_over_another_admins_change(view, office):
    page = view("Routes")
    press(page, "New route")
    field(page, "Name that clients ask for").fill("gpt/4o")
    field(page, "Model").fill("nothing")
    press(page, "Save")
    expect(page.get_by_role("alert")).to_contain_text("this server has no model nothing")
    field(page, "Model").fill(MODEL)
    press(page, "Save")
    press(row(page, "gpt/4o"), "Edit")
    office.run("routes", "set", "gpt/4o", "--to", MODEL, "--shadow", f"{MODEL}=10%")
    press(page, "Save")
    expect(page.get_by_role("alert")).to_contain_text("Someone has changed this route")
    press(page, "Close")
    expect(row(page, "gpt/4o")).to_contain_text("10%")
    assert_readable(page)
    press(row(page, "gpt/4o"), "Undo")
    press(page, "Undo the last change")
    expect(row(page, "gpt/4o")).not_to_contain_text("10%")
    follow(page, "History")
    expect(page.locator("dialog tbody tr")).to_have_count(3)


def test_a_batch_is_watched_and_cancelled(view, server, office):
    client = client_of(server, key := office.key())
    batch = start(client, [line(str(number), "Tell a slow story.", max_tokens=20) for number in range(500)])
    own = row(view("Batches"), key.name)
    expect(own).to_contain_text("of 500")
    press(own, "Cancel")
    press(own.page, "Cancel the batch")
    expect(own).to_contain_text("cancelled")
    assert client.batches.retrieve(batch.id).status == "cancelled"


def test_an_adapter_is_loaded_and_removed(site, serve, adapter, tmp_path, pavio):
    folder = Folder(pavio, tmp_path / "data")
    flags = (MODEL, *SMALL, "--lora-dir", adapter.parent)
    with (
        serve(*flags, data_dir=folder.path, api_key=folder.key("--admin").secret) as server,
        opened(site.browser, server, viewport=site.screen, locale="en-US") as page,
    ):
        sign_in(page, server.api_key)
        visit(page, "Adapters")
        press(page, "Load an adapter")
        field(page, "Name that requests use").fill("vela")
        field(page, "Folder inside --lora-dir").fill(adapter.name)
        press(page, "Load")
        press(row(page, "vela"), "Remove")
        assert "vela" in {model.id for model in server.client.models.list()}
        press(page, "Remove it")
        expect(page.get_by_text("No adapter is loaded.")).to_be_visible()
