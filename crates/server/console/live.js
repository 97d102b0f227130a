// This server's throughput, latency and caches, from its metrics once a second.

import { events } from "./api.js";
import { badge, card, compact, count, duration, h, percent, show, tiles } from "./dom.js";
import { lines } from "./plot.js";

const SPAN = 60;
/** The samples over which a rate is taken, and a mean of requests. */
const [RATE_WINDOW, MEAN_WINDOW] = [5, 15];

/** It outlives the view, so that the plots go on after a short look elsewhere. */
let samples = [];

/** Each metric, summed over its labels. */
function parse(page) {
  const sample = { time: performance.now() / 1000 };
  for (const [, name, value] of page.matchAll(/^(?:pavio_|vllm:)(\w+)(?:\{.*\})? (\S+)$/gm)) {
    sample[name] = (sample[name] ?? 0) + Number(value);
  }
  return sample;
}

/** For each sample, the growth of one metric over that of another. */
function ratio(above, below, window) {
  return samples.map((sample, at) => {
    const growth = (name) => (sample[name] ?? 0) - (samples[Math.max(0, at - window)][name] ?? 0);
    return growth(above) / growth(below);
  });
}

const rate = (name) => ratio(`${name}_total`, "time", RATE_WINDOW);
const meanMs = (name) => ratio(`${name}_seconds_sum`, `${name}_seconds_count`, MEAN_WINDOW).map((mean) => 1000 * mean);
const level = (name) => samples.map((sample) => sample[name]);

function page() {
  const now = samples.at(-1);
  const [output, firstToken] = [rate("generated_tokens"), meanMs("time_to_first_token")];
  const plot = (label, format, named, top) => {
    const series = Object.entries(named).map(([name, values]) => ({ name, values }));
    return card(label, lines({ series, span: SPAN, format, top, label }));
  };
  return [
    tiles(
      ["Output", `${count(output.at(-1) || 0)} tokens/s`, `${count(now.generated_tokens_total)} since the start`],
      ["First token", duration(firstToken.at(-1)), `mean of the last ${MEAN_WINDOW} s`],
      ["Running", count(now.num_requests_running), `${count(now.num_requests_waiting)} waiting, ${count(now.refusals_total ?? 0)} refused`],
      ["Prefix cache hits", percent(now.cached_tokens_total / now.prompt_tokens_total), "of all prompt tokens"],
      ["Guesses accepted", percent(now.accepted_draft_tokens_total / now.draft_tokens_total), `of ${count(now.draft_tokens_total)}`],
    ),
    h("div.grid", {},
      plot("Output, tokens a second", compact, {
        "All": output,
        "Guessed": rate("accepted_draft_tokens"),
        "Forced by a schema": rate("forced_tokens"),
      }),
      plot("Latency, mean", duration, { "First token": firstToken, "Each later token": meanMs("time_per_output_token") }),
      plot("Caches", percent, {
        "Prompt tokens found cached": ratio("cached_tokens_total", "prompt_tokens_total", MEAN_WINDOW),
        "KV memory in use": level("kv_cache_usage_perc"),
      }, 1),
      plot("Sequences", count, { "Running": level("num_requests_running"), "Waiting": level("num_requests_waiting") })),
  ];
}

export async function live(place, signal) {
  const [status, body] = [h("div.status", { role: "status" }), h("div.view")];
  show(place, status, body);
  while (!signal.aborted) {
    try {
      for await (const data of events("admin/live", { signal })) {
        const [sample, last] = [parse(data), samples.at(-1)];
        // The plots take samples to be a second apart, and from one run of one server.
        if (last && (sample.time - last.time > 5 || sample.start_time_seconds !== last.start_time_seconds)) samples = [];
        samples = [...samples.slice(-SPAN), sample];
        show(status, badge("Live", "good"));
        show(body, page());
      }
    } catch (error) {
      show(status, badge(`Reconnecting: ${error.message}`, "bad"));
    }
    await new Promise((resolve) => setTimeout(resolve, 1000));
  }
}
