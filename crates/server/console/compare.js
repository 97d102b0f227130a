// How far a local model agrees with the one that answered: the server's last comparison, or a new one.

import { api, events } from "./api.js";
import { card, count, duration, empty, field, form, h, input, moment, money, percent, select, show } from "./dom.js";
import { bars, interval } from "./plot.js";

const TONES = { ready: "good", not_ready: "bad" };
const SKIPPED = {
  erased: "erased", redacted: "redacted", not_logged: "with no content logged", unfinished: "failed or cut off", unsupported: "unsupported",
};

/** `rows` are [label, interval or null, goal]. */
function plot(title, rows, format, top = Math.max(...rows.map(([, it]) => it?.high ?? 0))) {
  return card(title, rows.map(([label, it, goal]) => h("div.measure", {},
    h("span", {}, label),
    it ? interval(it, top || 1, goal) : h("span"),
    h("span", {}, h("strong", {}, it ? format(it.value) : "unknown"), it && h("small", {}, ` ${format(it.low)} to ${format(it.high)}, of ${count(it.count)}`)))));
}

function report(it) {
  const from = it.from ?? "The file";
  const sides = (figures) => [[from, figures.from], [it.to, figures.to]];
  const skipped = Object.entries(it.skipped).filter(([, number]) => number).map(([why, number]) => `${count(number)} ${SKIPPED[why]}`);
  const notes = [
    `Run at ${moment(it.time)} UTC. Bands are 95% intervals, and the dashed line is the goal.`,
    skipped.length > 0 && `Counted apart, and not compared: ${skipped.join(", ")}.`,
    it.failed > 0 && `${it.to} refused ${count(it.failed)}, which count as disagreements.`,
    it.has_more && "There are more requests than the limit took.",
    it.judge?.inconsistent > 0 && `The judge changed its mind with the order on ${count(it.judge.inconsistent)}.`,
  ];
  const side = (who, text) => h("div", {}, h("small", {}, who), h("pre", {}, text));
  const histogram = it.closeness_histogram;
  return [
    h(`p.notice.${TONES[it.verdict] ?? "warn"}`, {}, it.summary),
    h("p.hint", {}, notes.filter(Boolean).join(" ")),
    it.requests > 0 && [
      plot("Agreement", it.measures.map((measure) => [measure.label, measure, measure.name === "agreement" && it.goal]), percent, 1),
      plot("Median latency", sides(it.latency_ms), duration),
      plot(`Cost per ${it.cost.per}`, sides(it.cost), (amount) => money(amount.toFixed(amount < 1 ? 4 : 2), it.cost.currency)),
    ],
    histogram.some(Boolean) && card("Free texts by their closeness", bars({
      series: [{ name: "Requests", values: histogram }], names: histogram.map((_, at) => `${10 * at}%`), format: count, label: "Closeness",
    })),
    it.worst.length > 0 && card("The worst disagreements", it.worst.map((pair) =>
      h("div.pair", {}, side(pair.id, pair.question), side(from, pair.from), side(it.to, pair.to)))),
  ];
}

export async function compare(place, signal) {
  const [usage, models, latest] = await Promise.all(["admin/usage", "v1/models", "admin/comparisons/latest"].map((path) => api(path, { signal })));
  const options = (names) => Object.fromEntries(names.map((name) => [name, name]));
  const answered = usage.rows.filter((row) => row.requests > row.copied_requests).map((row) => row.model);
  const generating = models.data.filter((model) => !model.type);
  const body = h("div.view");
  const run = async (query) => {
    show(body, card(null, empty("Starting. Leaving this page stops the comparison.")));
    try {
      for await (const data of events("admin/comparisons", { method: "POST", query, signal })) {
        const event = JSON.parse(data);
        if (event.error) throw new Error(event.error.message);
        if (event.report) return show(body, report(event.report));
        show(body, card(null, empty(`${count(event.done)} requests compared. Leaving this page stops the comparison.`)));
      }
      throw new Error("the server stopped before the comparison ended");
    } catch (error) {
      show(body);
      throw error;
    }
  };
  show(place,
    card(null, form(run,
      field("What answered", select("from", options(answered))),
      field("The local model", select("to", options(generating.filter((model) => model.max_model_len).map((model) => model.id)))),
      field("Judge", select("judge", { "": "None", ...options(generating.map((model) => model.id)) })),
      input("Since", "since", { type: "date" }),
      input("Most requests", "limit", { type: "number", min: 1, value: 200 }),
      h("button", {}, "Compare"))),
    body);
  show(body, latest.report ? report(latest.report) : card(null, empty("No comparison has run since the server started, or since the last erasure.")));
}
