// The audit trail: searching it, one record, proving it, and erasure.

import { api } from "./api.js";
import {
  attempt, badge, button, card, count, dialog, duration, empty, field, form, h, input, moment, money, select, show, table,
} from "./dom.js";

const PAGE = 100;
const TONES = { completed: "good", refused: "warn", failed: "bad", interrupted: "bad" };

export const outcome = (record) => badge(record.error ?? record.outcome ?? "event", TONES[record.outcome]);

const json = (value) => h("pre", {}, JSON.stringify(value, null, 2));

function said(role, content, calls) {
  const text = content == null || typeof content === "string" ? content : JSON.stringify(content, null, 2);
  // A refused request is logged too, and may have any shape.
  const made = Array.isArray(calls) ? calls.map((call) => call?.function ?? call) : [];
  return h("div.message", {}, h("span.role", {}, String(role)), text && h("p", {}, text),
    made.map((call) => h("pre", {}, `${call?.name}(${call?.arguments})`)));
}

function conversation({ request, output }) {
  const asked = Array.isArray(request.messages) ? request.messages : [{ role: "input", content: request.input ?? request.prompt }];
  return [
    asked.map((message) => said(message?.role, message?.content, message?.tool_calls)),
    (output ?? []).map((choice) => said("reply", choice.text, choice.tool_calls)),
    h("details", {}, h("summary", {}, "The request as it was logged"), json(request)),
  ];
}

export function openRecord(id) {
  const body = dialog(id);
  attempt(body, async () => {
    const { content, ...record } = await api(`admin/audit/records/${encodeURIComponent(id)}`);
    const absence = record.erased ? "Its subject and content were erased." : "No content was logged.";
    show(body, content ? [conversation(content), h("p.hint", {}, "This reading is on record.")] : empty(absence), json(record));
  });
}

function verify() {
  const result = h("div");
  const submit = async ({ file }) => {
    show(result);
    const lines = (await file.text()).split("\n").filter((line) => line.trim());
    const saved = lines.map((line) => JSON.parse(line)).map((it) => ("checkpoint" in it ? it.checkpoint : it));
    const checkpoints = saved.filter((it) => it !== null);
    if (file.name && !checkpoints.length) throw new Error("the file holds no checkpoint");
    const { fault, records, erased } = await api("admin/audit/verify", { body: { checkpoints } });
    const anchor = checkpoints.length ? "It agrees with the checkpoints." : "Only a checkpoint shows records cut from its end.";
    show(result, fault
      ? h("p.notice.bad", {}, `The trail is broken: ${fault.message}`)
      : h("p.notice.good", {}, `The chain holds: ${count(records)} records, ${count(erased)} of them erased. ${anchor}`));
  };
  dialog("Verify the trail",
    form(submit, input("Checkpoints, if you keep any", "file", { type: "file" }), h("button", {}, "Verify now")), result);
}

function erase(reload) {
  const submit = async ({ subject }) => {
    const receipt = await api("admin/audit/erase", { body: { subject } });
    const counts = `${receipt.records} records and ${receipt.stored_responses} stored responses`;
    show(body, receipt.complete
      ? h("p.notice.good", {}, `Erased from ${counts}. Keep this receipt.`)
      : h("p.notice.bad", {}, `Not complete: ${receipt.problems.join("; ")}`), h("pre", {}, JSON.stringify(receipt)));
    reload();
  };
  const body = dialog("Erase a person",
    h("p", {}, "This removes their identifier, logged content and stored responses. It cannot be undone."),
    form(submit, input("Subject, exactly as requests gave it", "subject", { required: true }), h("button.danger", {}, "Erase for good")));
}

const isAdminRead = (record) => record.outcome === "completed" && /^GET (\/admin|\/v1\/models$)/.test(record.route);

const row = (record) => [
  button(moment(record.time), () => openRecord(record.id), "link"),
  record.route?.replace("POST /v1/", "") ?? record.kind,
  outcome(record),
  record.key,
  record.erased ? badge("erased") : record.subject,
  record.run && h("a", { href: `#audit/${record.run}`, title: record.run }, `…${record.run.slice(-8)}`),
  record.tokens?.input ? `${count(record.tokens.input)} → ${count(record.tokens.output)}` : null,
  record.currency && money(record.cost, record.currency),
  duration(record.timings?.total_ms),
];

export async function audit(place) {
  const body = h("section.card");
  const load = async (query, showsReads, earlier = []) => {
    const before = earlier.length ? { before: earlier.at(-1).seq } : {};
    const { data } = await api("admin/audit/records", { query: { ...query, ...before, limit: PAGE } });
    const records = [...earlier, ...data];
    const rows = records.filter((record) => showsReads || !isAdminRead(record)).map(row);
    const headings = ["Time, UTC", "What", "Outcome", "Key", "Subject", "Run", ">Tokens", ">Cost", ">Took"];
    show(body, rows.length ? table(headings, rows) : empty("No record matches."),
      data.length === PAGE && button("Older", () => attempt(body, () => load(query, showsReads, records))));
  };
  const search = form(({ by, text, reads, ...days }) => load({ ...days, ...(text && { [by]: text }) }, reads),
    field("Search by", select("by", { subject: "Subject", key: "Key", run: "Agent run", id: "Response id" })),
    input("Is exactly", "text", { type: "search" }),
    input("From", "since", { type: "date" }),
    input("To", "until", { type: "date" }),
    h("label.check", {}, h("input", { type: "checkbox", name: "reads" }), "Admins' reads"),
    h("button", {}, "Search"));
  show(place,
    h("div.status", {}, button("Verify", verify), button("Erase a person", () => erase(() => search.requestSubmit()))),
    card(null, search), body);
  await load({}, false);
}
