"""The console's keys and usage, in English and in Portuguese."""

from datetime import date, timedelta

import pytest
from browsers import PHONE, assert_readable, field, follow, opened, press, row, sign_in, tile, visit
from folder import Key, complete, ok, refusal
from playwright.sync_api import expect

LONG_NAME = "produção-" + "w" * 50


def settings_of(office, name):
    return next(it for it in office.lines("keys", "list", "--json") if it["name"] == name)


def test_a_key_is_made_changed_rotated_and_revoked(view, server, office):
    page = view("Keys")
    press(page, "New key")
    field(page, "Name, of a program or a team").fill(LONG_NAME)
    field(page, "Budget, BRL").fill("7,00")
    field(page, "Last day, UTC").fill("2099-12-31")
    press(page, "Create")
    key, own = Key(LONG_NAME, page.locator(".keepsake pre").inner_text()), row(page, LONG_NAME)
    page.keyboard.press("Escape")
    page.once("dialog", lambda question: question.dismiss())
    press(page, "Done")
    press(page, "Copy")
    expect(page.locator(".keepsake")).to_contain_text("Copied.")
    press(page, "Done")
    ok(complete(server, key))
    expect(own).to_contain_text("budget spent")
    expect(own).to_contain_text("2099-12-31")
    assert_readable(page)

    press(own, "Rotate")
    field(page, "The old secret works").select_option("0")
    press(page, "Make a new secret")
    rotated = Key(LONG_NAME, page.locator(".keepsake pre").inner_text())
    assert [refusal(complete(server, it))[1] for it in (key, rotated)] == [
        "key_rotated",
        "insufficient_quota",
    ]
    press(own, "Revoke")
    expect(page.get_by_role("alert")).to_have_count(0)
    press(page, "Revoke for good")
    expect(own).to_contain_text("revoked")


def test_an_edit_sends_only_what_changed_and_reads_amounts_as_people_write_them(view, office):
    key = office.key("--admin", "--budget", 5, "--expires", "2099-01-31T12:34Z")
    page = view("Keys")
    for typed, saved in (
        ("12,50", "12.50"),
        ("1.234,5", "1234.5"),
        ("1,234.56", "1234.56"),
        ("0,125", "0.125"),
    ):
        press(row(page, key.name), "Edit")
        office.run("keys", "update", key.name, "--unset", "admin")
        field(page, "Budget, BRL").fill("1.250")
        press(page, "Save")
        expect(page.get_by_role("alert")).to_contain_text("1.250 could be two amounts")
        field(page, "Budget, BRL").fill(typed)
        press(page, "Save")
        expect(page.get_by_role("dialog")).to_have_count(0)
        now = settings_of(office, key.name)
        assert (now["budget"], now["admin"], now["expires"]) == (saved, False, "2099-01-31T12:34:00Z")


def test_revoking_your_own_key_is_warned_of(door, office):
    sign_in(door, (admin := office.key("--admin")).secret)
    visit(door, "Keys")
    press(row(door, admin.name), "Revoke")
    expect(door.get_by_role("alert")).to_contain_text("You are signed in with this key")
    press(door, "Revoke for good")
    expect(door.locator(".door")).to_contain_text("This key was revoked.")


@pytest.fixture(scope="module")
def year(site):
    """2025, with 40 keys a day. The first paid in dollars in January, and spent its monthly budget then."""
    site.folder.run("keys", "create", "team-0", "--budget", 50, "--monthly")
    days = [date(2025, 1, 1) + timedelta(number) for number in range(365)]
    values = [
        f"('{day}', 'team-{team}', 'm', '{'USD' if (team, day.month) == (0, 1) else 'BRL'}', "
        f"1, 1000, 0, {day.day}, '1234.5', 0, 0)"
        for day in days
        for team in range(40)
    ]
    columns = "day, key_name, model, currency, requests, input_tokens, cached_tokens, output_tokens, cost, "
    columns += "first_time, last_time"
    for first in range(0, len(values), 1000):
        site.sql(f"INSERT INTO usage ({columns}) VALUES {','.join(values[first : first + 1000])}")
    site.sql(
        "UPDATE keys SET spent = '50', month = '2025-01', month_spent = '50', currency = 'USD' "
        "WHERE name = 'team-0'"
    )


def test_a_year_is_paged_and_a_months_end_is_drawn_as_it_was_asked_for(view, year):
    page = view("Usage")
    field(page, "To").fill("2025-12-31")
    press(page, "Show")
    expect(tile(page, "Requests")).to_have_text("14,600")
    expect(page.locator("tbody tr")).to_have_count(40 + 50)
    follow(page, "Next")
    expect(page.get_by_text("Page 2 of 292")).to_be_visible()
    assert_readable(page)

    for label, text in (
        ("From", "2025-01-30"),
        ("To", "2025-02-01"),
        ("Key", "team-0"),
        ("GPU, an hour", "2,38"),
    ):
        field(page, label).fill(text)
    press(page, "Show")
    expect(page.locator("rect title")).to_have_text(
        [
            f"2025-{day}, team-0: {tokens}"
            for day, tokens in (("01-30", "1.03K"), ("01-31", "1.03K"), ("02-01", "1K"))
        ]
    )
    expect(tile(page, "Cost")).to_have_text("1,234.50 BRL and 2,469.00 USD")
    expect(page.locator(".notice")).to_contain_text("To compare, also fill in")
    expect(tile(page, "Cheaper")).to_have_count(0)
    field(page, "API, a million in").fill("0")
    field(page, "API, a million out").fill("3.99")
    press(page, "Show")
    page.reload()
    expect(tile(page, "Break-even")).to_have_text("166 tokens/s")
    expect(tile(page, "Your GPU")).to_have_text("171.36 BRL")
    expect(row(view("Keys"), "team-0")).to_contain_text("0.00 USD of 50.00 USD a month")


def test_a_brazilian_phone_gets_every_page_in_portuguese(site, year):
    key = site.folder.key("--budget", "1234.5")
    with opened(site.browser, site.server, viewport=PHONE, locale="pt-BR") as page:
        sign_in(page, "pavio-errada")
        expect(page.get_by_role("alert")).to_have_text("O servidor não conhece esta chave.")
        sign_in(page, site.server.api_key)
        for name in [
            "Ao vivo",
            "Consumo",
            "Auditoria",
            "Modelos",
            "Adaptadores",
            "Rotas",
            "Lotes",
            "Comparar",
            "Playground",
            "Chaves",
        ]:
            visit(page, name)
            expect(page.locator("h1")).to_have_text(name)
            expect(page.get_by_text("Carregando…")).to_have_count(0)
            expect(page.get_by_role("alert")).to_have_count(0)
            assert_readable(page)
        expect(row(page, key.name)).to_contain_text("0,00 BRL de 1.234,50 BRL")
        press(row(page, key.name), "Editar")
        expect(field(page, "Orçamento, BRL")).to_have_value("1234,5")
        field(page, "Orçamento, BRL").fill("12,50")
        press(page, "Salvar")
        expect(row(page, key.name)).to_contain_text("de 12,50 BRL")
        press(page, "English")
        expect(row(page, key.name)).to_contain_text("of 12.50 BRL")
