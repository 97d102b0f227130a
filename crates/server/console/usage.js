// Tokens and cost by key and day, and where a GPU breaks even with a hosted API.

import { api } from "./api.js";
import { card, compact, count, empty, form, h, input, money, percent, show, table, tiles } from "./dom.js";
import { bars } from "./plot.js";

const MAX_SERIES = 5;
const DAY_MS = 86_400_000;

const sum = (rows, field) => rows.reduce((total, row) => total + Number(row[field]), 0);
const tokens = (rows) => sum(rows, "input_tokens") + sum(rows, "output_tokens");
const keyOf = (row) => row.key ?? "(no key)";

/** Currencies are never added up. */
function cost(rows) {
  const groups = [...Map.groupBy(rows.filter((row) => row.currency), (row) => row.currency)];
  return groups.map(([currency, own]) => money(sum(own, "cost"), currency)).join(" + ") || "–";
}

function plot(rows, byKey) {
  const last = Date.parse(rows.at(-1).day);
  const length = Math.max(7, 1 + (last - Date.parse(rows[0].day)) / DAY_MS);
  const days = Array.from({ length }, (_, at) => new Date(last - (length - 1 - at) * DAY_MS).toISOString().slice(0, 10));
  const others = byKey.slice(MAX_SERIES).flatMap(([, own]) => own);
  const groups = [...byKey.slice(0, MAX_SERIES), ...(others.length ? [["Others", others]] : [])];
  const series = groups.map(([name, own]) => {
    const byDay = Map.groupBy(own, (row) => row.day);
    return { name, values: days.map((day) => tokens(byDay.get(day) ?? [])) };
  });
  return bars({ series, names: days.map((day) => day.slice(5)), format: compact, label: "Tokens by day and key" });
}

function verdict(it) {
  const rate = (value) => (value == null ? "never" : `${count(value)} tokens/s`);
  return tiles(
    ["Cheaper", it.cheaper === "gpu" ? "Your GPU" : "The hosted API", `at ${rate(it.output_tokens_per_second)} of output`],
    ["Your GPU", money(it.gpu_cost), `for ${it.hours} h`],
    ["The hosted API", money(it.api_cost), "for the same tokens"],
    ["Break-even", rate(it.break_even_tokens_per_second), "of output, round the clock"],
  );
}

function report({ rows, traffic, comparison }) {
  if (!rows.length) return card(null, empty("No tokens were used in this period."));
  const byKey = [...Map.groupBy(rows, keyOf)].sort(([, a], [, b]) => tokens(b) - tokens(a));
  const saved = Object.entries(traffic.saved).map(([currency, amount]) => money(amount, currency));
  const headings = [">Requests", ">Input", ">Cached", ">Output", ">Cost"];
  const figures = (own) => [
    ...["requests", "input_tokens", "cached_tokens", "output_tokens"].map((field) => count(sum(own, field))),
    cost(own),
  ];
  return [
    tiles(
      ["Requests", count(sum(rows, "requests"))],
      ["Input tokens", count(sum(rows, "input_tokens")), `${percent(sum(rows, "cached_tokens") / sum(rows, "input_tokens"))} cached`],
      ["Output tokens", count(sum(rows, "output_tokens"))],
      ["Billed to keys", cost(rows)],
    ),
    (traffic.upstream_requests + traffic.upstream_copies > 0 || saved.length > 0) && tiles(
      ["Left the machine", percent(traffic.upstream_share), `${count(traffic.upstream_requests)} of ${count(traffic.requests)} requests`],
      ["Copies that left", count(traffic.upstream_copies), "for shadows and comparisons"],
      ["Saved", saved.join(" and ") || "–", "by answering here what went to an upstream"],
      ["Estimated", count(traffic.estimated_requests), "requests that an upstream gave no count of"],
    ),
    comparison && verdict(comparison),
    card("Tokens by day", plot(rows, byKey)),
    card("By key", table(["Key", ...headings], byKey.map(([key, own]) => [key, ...figures(own)]))),
    card("By day", table(["Day", "Key", "Model", ...headings],
      rows.toReversed().map((row) => [row.day, keyOf(row), row.model, ...figures([row])]))),
  ];
}

export async function usage(place) {
  const body = h("div.view");
  const load = async ({ input_price, output_price, ...query }) => {
    if (query.gpu_price || input_price || output_price) query.api_price = `${input_price ?? 0},${output_price ?? 0}`;
    show(body, report(await api("admin/usage", { query })));
  };
  const price = { type: "number", min: 0, step: "any" };
  show(place,
    card(null, form(load,
      input("From", "since", { type: "date" }),
      input("To", "until", { type: "date" }),
      input("GPU, an hour", "gpu_price", price),
      input("API, a million in", "input_price", price),
      input("API, a million out", "output_price", price),
      h("button", {}, "Show")),
    h("p.hint", {}, "Days are in UTC. Give the prices to see the break-even.")),
    body);
  await load({});
}
