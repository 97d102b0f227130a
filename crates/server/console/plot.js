// Line and bar plots. A series is { name, values }, and its colour follows from its place.

import { h, svg } from "./dom.js";

const [HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [170, 46, 8, 8, 22];

/** The least of 1, 2, 4 and 10 times a power of ten that holds `most`, so that its half is round too. */
function ceiling(most) {
  const power = 10 ** Math.floor(Math.log10(most || 1));
  return [1, 2, 4, 10].map((step) => step * power).find((top) => top >= most);
}

/** `ticks` are [share of the width, text]. `draw` gets the scales, from a share and from a value. */
function frame({ width, series, top, format, ticks, label }, draw) {
  const x = (share) => LEFT + share * (width - LEFT - RIGHT);
  const y = (value) => HEIGHT - BOTTOM - (value / top) * (HEIGHT - TOP - BOTTOM);
  const grid = [0, top / 2, top].map((value) => [
    svg("line", { x1: x(0), x2: x(1), y1: y(value), y2: y(value) }),
    svg("text", { x: LEFT - 8, y: y(value) + 4, "text-anchor": "end" }, format(value)),
  ]);
  const anchor = (share) => (share === 1 ? "end" : share === 0 ? "start" : "middle");
  const axis = ticks.map(([share, text]) => svg("text", { x: x(share), y: HEIGHT - 4, "text-anchor": anchor(share) }, text));
  return h("figure", {},
    svg("svg", { viewBox: `0 0 ${width} ${HEIGHT}`, role: "img", "aria-label": label }, grid, axis, draw(x, y)),
    h("figcaption", {}, series.map(({ name }, index) => h(`span.series${index}`, {}, name))));
}

/** The last value is now, and `span` seconds fill the width. A value that is not a number leaves a gap. */
export function lines({ series, span, format, top, label }) {
  top ??= ceiling(Math.max(0, ...series.flatMap(({ values }) => values.filter(Number.isFinite))));
  const ticks = [[0, `${span} s ago`], [1, "now"]];
  return frame({ width: 480, series, top, format, ticks, label }, (x, y) => series.map(({ values }, index) => {
    const runs = [[]];
    values.forEach((value, at) => {
      if (Number.isFinite(value)) runs.at(-1).push([x(1 - (values.length - 1 - at) / span), y(value)]);
      else if (runs.at(-1).length) runs.push([]);
    });
    const shapes = runs.filter((points) => points.length).map((points) => [
      svg("path", { class: "area", d: `M${points[0][0]},${y(0)}L${points.join("L")}V${y(0)}Z` }),
      svg("path", { class: "line", d: `M${points.join("L")}h0` }),
    ]);
    return svg("g", { class: `series${index}` }, shapes);
  }));
}

/** One stack for each name. */
export function bars({ series, names, format, label }) {
  const below = (index, at) => series.slice(0, index).reduce((sum, { values }) => sum + values[at], 0);
  const top = ceiling(Math.max(...names.map((_, at) => below(series.length, at))));
  const middle = (at) => (at + 0.5) / names.length;
  const ticks = names.map((name, at) => [middle(at), name]).filter((_, at) => at % Math.ceil(names.length / 10) === 0);
  return frame({ width: 1000, series, top, format, ticks, label }, (x, y) => {
    const width = Math.min(48, (0.7 * (x(1) - x(0))) / names.length);
    return series.map(({ name, values }, index) => svg("g", { class: `series${index}` }, values.map((value, at) =>
      svg("rect", { x: x(middle(at)) - width / 2, y: y(below(index + 1, at)), width, height: y(0) - y(value) },
        svg("title", {}, `${names[at]}, ${name}: ${format(value)}`)))));
  });
}

/** A value and its interval, on a line from 0 to `top`. */
export function interval({ value, low, high }, top, goal) {
  const x = (amount) => `${(100 * amount) / top}%`;
  return svg("svg", { class: "interval", height: 20, "aria-hidden": "true" },
    svg("line", { x1: 0, x2: "100%", y1: 10, y2: 10 }),
    svg("line", { class: "band", x1: x(low), x2: x(high), y1: 10, y2: 10 }),
    goal > 0 && svg("line", { class: "goal", x1: x(goal), x2: x(goal), y1: 0, y2: 20 }),
    svg("circle", { cx: x(value), cy: 10, r: 5 }));
}
