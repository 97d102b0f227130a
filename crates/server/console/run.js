// One agent run as a timeline. The server sees its requests; the gaps between them are its tools and approvals.

import { api } from "./api.js";
import { openRecord, outcome } from "./audit.js";
import { button, card, count, duration, empty, h, moment, money, percent, show, tiles } from "./dom.js";

const LIMIT = 1000;

export async function run(place, _signal, id) {
  const { data } = await api("admin/audit/records", { query: { run: id, limit: LIMIT } });
  if (!data.length) return show(place, card(id, empty("No request carried this run's id.")));
  const requests = data.map((record) => ({ ...record, start: Date.parse(record.time) - record.timings.total_ms }));
  requests.sort((a, b) => a.start - b.start);
  const start = requests[0].start;
  const length = Math.max(1, ...requests.map((it) => it.start + it.timings.total_ms - start));
  const sum = (pick) => requests.reduce((total, it) => total + pick(it), 0);
  const share = (ms) => `${(100 * ms) / length}%`;

  const lane = (record, index) => {
    const { total_ms: total, first_token_ms: first } = record.timings;
    return h("div.lane", {},
      button(`Request ${index + 1}`, () => openRecord(record.id), "link"),
      outcome(record),
      h("div.track", { title: `first token after ${duration(first)}` },
        h("i.series1", { style: { marginLeft: share(record.start - start), width: share(first ?? total) } }),
        first != null && h("i.series0", { style: { width: share(total - first) } })),
      h("span.number", {}, `${count(record.tokens.input)} → ${count(record.tokens.output)}`),
      h("span.number", {}, duration(total)));
  };
  const currency = requests.find((it) => it.currency)?.currency;
  const input = sum((it) => it.tokens.input);
  show(place,
    tiles(
      [data.length === LIMIT ? "The last requests" : "Requests", count(data.length), `from ${moment(new Date(start).toISOString())} UTC`],
      ["Took", duration(length), `${duration(sum((it) => it.timings.total_ms))} in the server`],
      ["Tokens", `${count(input)} → ${count(sum((it) => it.tokens.output))}`, `${percent(sum((it) => it.tokens.cached) / input)} of the input cached`],
      ["Cost", currency ? money(sum((it) => Number(it.cost)), currency) : "–", requests[0].key],
    ),
    card(id, h("figure", {}, requests.map(lane),
      h("figcaption", {}, h("span.series1", {}, "Waiting, and reading the prompt"), h("span.series0", {}, "Writing")))));
}
