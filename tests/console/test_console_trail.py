"""The console's audit trail, erasure and runs."""

import json

from browsers import MARKUP, assert_readable, download, field, follow, press, row, search, tile
from folder import MODEL, chat, complete, ok
from playwright.sync_api import expect


def test_logged_markup_stays_text_and_a_search_survives_going_back(view, server):
    seed = 2**63 - 1
    ok(chat(server, text=MARKUP, user=MARKUP, seed=seed))
    assert chat(server, user=MARKUP, messages=[None, {"role": {}, "tool_calls": [7]}]).status_code == 400
    page = view("Audit trail")
    search(page, "subject", MARKUP)
    rows = page.locator("tbody tr")
    expect(rows).to_have_count(2)
    assert_readable(page)
    rows.first.get_by_role("link").click()
    expect(page.get_by_role("dialog")).to_contain_text("This reading is on record.")
    press(page, "Close")
    rows.last.get_by_role("link").click()
    expect(page.locator("dialog .message.user p")).to_have_text(MARKUP)
    expect(page.locator("dialog pre").last).to_contain_text(f'"seed": {seed}')
    assert page.locator("img").count() == 1, "only the logo"
    press(page, "Close")
    view("Models")
    expect(row(page, MODEL)).to_contain_text("2,000,000.00 BRL")
    page.evaluate("history.back()")
    expect(field(page, "Search for")).to_have_value(MARKUP)
    expect(rows).to_have_count(2)


def test_a_record_opens_right_after_another_was_closed(view, server):
    for text in ("The older one.", "The newer one."):
        ok(chat(server, text=text, user="quick"))
    page = view("Audit trail")
    search(page, "subject", "quick")
    expect(page.locator("tbody tr")).to_have_count(2)
    page.locator("tbody a").first.click()
    expect(page.locator("dialog .message.user p")).to_have_text("The newer one.")
    page.get_by_role("dialog").evaluate(
        "it => it.addEventListener('close', () => document.querySelectorAll('tbody a')[1].click())"
    )
    press(page, "Close")
    expect(page.locator("dialog[open] .message.user p")).to_have_text("The older one.")


def test_the_server_pages_past_what_admins_only_read(view, server, office):
    key = office.key()
    for _ in range(55):
        ok(complete(server, key))
    for _ in range(110):
        ok(server.http.get("/admin/keys"))
    page = view("Audit trail")
    expect(row(page, key.name)).to_have_count(50)
    follow(page, "Older")
    expect(row(page, key.name)).to_have_count(5)
    page.get_by_label("Admins' reads").check()
    press(page, "Search")
    expect(row(page, "GET /admin/keys").first).to_be_visible()
    search(page, "key", "nobody")
    expect(page.get_by_role("alert")).to_contain_text("No key has this name.")


def test_an_erasure_is_counted_first_and_its_receipt_outlives_the_dialog(view, server, office, tmp_path):
    for subject in ("ana@x.br", "Ana@x.br"):
        ok(chat(server, text="Dona Conceição", user=subject))
    page = view("Audit trail")
    search(page, "subject", "ana@x.br")
    expect(page.locator(".notice.warn")).to_contain_text('"Ana@x.br"')
    search(page, "containing", "conceicao")
    expect(page.locator("tbody tr")).to_have_count(2)
    press(page, "Export")
    assert download(page, page).count("<dd>Dona Conceição</dd>") == 2

    for outcome, title in (
        ("would erase 2 records", "Erased: 2 records"),
        ("Nothing matches", "Nothing matched"),
    ):
        press(page, "Erase")
        press(page, "Count first")
        expect(page.get_by_role("dialog")).to_contain_text(outcome)
        field(page, "Case reference, which names nobody").fill("LGPD-17")
        press(page, "Erase for good")
        expect(page.locator(".keepsake").first).to_contain_text(title)
        expect(page.get_by_text("No record matches.")).to_be_visible()
    expect(page.locator(".keepsake .notice.good")).to_have_count(1)
    view("Keys")
    (receipt := tmp_path / "receipt").write_text(download(page, page.locator(".keepsake").last))
    assert json.loads(receipt.read_text())["case"] == "LGPD-17"
    office.run("audit", "verify", "--checkpoint", receipt)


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
        file.write_bytes(f"\ufeff{json.dumps(saved, indent=2)}\r\n\r\n".encode())
        page.get_by_label("Checkpoints").set_input_files(file)
        press(page, "Verify now")
        expect(page.locator(".notice")).to_contain_text(verdict)


def test_a_run_that_failed_shows_its_calls_errors_and_outcome(view, server, office):
    def run(key, question, *flags):
        access = (
            "--base-url",
            server.base_url,
            "--api-key",
            key.secret,
            "--model",
            MODEL,
            "--max-cost",
            100_000,
        )
        record = office.without_ledger().json("agent", "run", question, *access, *flags, "--json", status=4)
        page.evaluate("id => location.hash = `#audit/${id}`", record["run_id"])
        return record["run_id"]

    page = view("Audit trail")
    run(office.key(), "what is 1 / 0?", "--max-turns", 2, "--tools", "calculate")
    expect(page.get_by_role("alert")).to_have_text("The run failed: it ran out of turns.")
    expect(page.locator(".message.call p").first).to_have_text('calculate({"expression": "1 / 0"})')
    expect(page.locator(".message.error p")).to_contain_text("zero")
    expect(page.locator(".badge.good")).to_have_count(0)
    expect(tile(page, "Cost")).to_contain_text("BRL")
    starts = [lane.locator("i").first.bounding_box()["x"] for lane in page.locator(".lane").all()]
    assert len(starts) == 2 and starts[0] < starts[1]
    assert_readable(page)

    unlogged = run(
        office.key("--log-content", "none"), "Hi", "--no-tools", "--max-reply-tokens", 3, "--no-journal"
    )
    expect(page.get_by_role("alert")).to_contain_text("The run's last reply was cut off.")
    expect(page.get_by_text(f"pavio agent show {unlogged}")).to_be_visible()


def test_a_comparison_is_run_and_plotted_with_its_disagreements_as_text(view, server, office):
    ok(chat(server, office.key(), "What is the weather in Lisbon?", max_tokens=None))
    lines = [{"role": "user", "content": MARKUP}, {"role": "assistant", "content": MARKUP}]
    (file := office.path.parent / "markup.jsonl").write_text(json.dumps({"messages": lines}))
    office.run("compare", file, "--to", server.model)
    page = view("Compare")
    expect(page.locator(".notice")).to_contain_text("agrees with the file on 0% of 1 requests")
    expect(page.locator(".pair pre")).to_have_text([MARKUP, MARKUP, "The order has shipped."])
    field(page, "Most requests").fill("1")
    press(page, "Compare")
    expect(page.locator(".notice")).to_contain_text("on 100% of 1 requests (21% to 100%)")
    expect(page.locator(".measure").first.locator("circle")).to_have_attribute("cx", "100%")
    assert_readable(page)
