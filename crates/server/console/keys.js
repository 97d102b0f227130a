// Making, changing and revoking keys.

import { api } from "./api.js";
import { badge, button, card, dialog, field, form, h, input, money, select, show, table } from "./dom.js";

const route = (key) => `admin/keys/${encodeURIComponent(key.name)}`;

function controls(key = {}) {
  const logging = select("log_content", { "": "As the server", none: "None", redacted: "Redacted", full: "Full" });
  logging.value = key.log_content ?? "";
  const check = (label, name) => h("label.check", {}, h("input", { type: "checkbox", name, checked: key[name] }), label);
  return [
    input("Budget", "budget", { type: "number", min: 0, step: "any", value: key.budget }),
    input("Requests a minute", "rate_limit", { type: "number", min: 1, value: key.rate_limit }),
    input("Last day, UTC", "expires", { type: "date", value: lastDay(key) }),
    input("Models, with commas", "models", { placeholder: "all", value: key.models?.join(", ") }),
    field("Logged content", logging),
    check("The budget is monthly", "monthly"),
    check("Local only", "local_only"),
    check("Admin", "admin"),
  ];
}

const lastDay = (key) => (key.expires ? new Date(Date.parse(key.expires) - 1).toISOString().slice(0, 10) : undefined);

function settings(fields, key = {}) {
  const endOfDay = fields.expires && new Date(Date.parse(fields.expires) + 86_400_000).toISOString();
  return {
    budget: fields.budget ?? null,
    monthly: "monthly" in fields,
    rate_limit: fields.rate_limit ? Number(fields.rate_limit) : null,
    // An unchanged day keeps its hour.
    expires: (fields.expires === lastDay(key) ? key.expires : endOfDay) ?? null,
    models: fields.models?.split(",").map((name) => name.trim()).filter(Boolean) ?? [],
    log_content: fields.log_content ?? null,
    local_only: "local_only" in fields,
    admin: "admin" in fields,
  };
}

function state(key) {
  if (key.revoked) return badge("revoked", "bad");
  if (Date.parse(key.expires) <= Date.now()) return badge("expired", "warn");
  return badge(key.admin ? "admin" : "active", "good");
}

function spending(key) {
  const spent = money(key.spent, key.currency);
  if (key.budget == null) return spent;
  return [h("progress", { value: key.spent, max: key.budget }), `${spent} of ${key.budget}${key.monthly ? " a month" : ""}`];
}

export async function keys(place) {
  const list = h("section.card");
  const reload = async () => {
    const rows = (await api("admin/keys")).data.map((key) => [
      key.name, state(key), spending(key), key.rate_limit, (key.models.join(", ") || "all") + (key.local_only ? " (local only)" : ""), lastDay(key), key.created.slice(0, 10),
      !key.revoked && h("div.actions", {}, button("Edit", () => edit(key), "link"), button("Revoke", () => revoke(key), "link")),
    ]);
    show(list, table(["Name", "State", "Spent", ">A minute", "Models", "Last day", "Made", ""], rows));
  };
  const change = (title, send, ...children) => {
    const body = dialog(title, form(async (fields) => {
      await send(fields);
      body.closest("dialog").close();
      await reload();
    }, children));
  };
  const edit = (key) => change(`Edit ${key.name}`,
    (fields) => api(route(key), { method: "PATCH", body: settings(fields, key) }), controls(key), h("button", {}, "Save"));
  const revoke = (key) => change(`Revoke ${key.name}`, () => api(route(key), { method: "DELETE" }),
    h("p", {}, "Its requests are refused from now on, and its name is never used again."), h("button.danger", {}, "Revoke for good"));
  const create = () => {
    const submit = async (fields) => {
      const { key } = await api("admin/keys", { body: { name: fields.name, ...settings(fields) } });
      show(body, h("p.notice.good", {}, "Keep this key now: only its hash is stored."), h("pre.secret", {}, key));
      await reload();
    };
    const body = dialog("New key",
      form(submit, input("Name, of a program or a team", "name", { required: true }), controls(), h("button", {}, "Create")));
  };
  show(place, h("div.status", {}, button("New key", create, "primary")), list);
  await reload();
}
