// Builds elements. A string only ever becomes a text node, so logged text cannot become markup.

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(node.style, value);
    else if (value !== false && value != null) node.setAttribute(name, value === true ? "" : value);
  }
  node.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return node;
}

/** `tag` may carry classes, as in "div.card.wide". */
export function h(tag, attributes = {}, ...children) {
  const [name, ...classes] = tag.split(".");
  return fill(document.createElement(name), { class: classes.join(" ") || null, ...attributes }, children);
}

export function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

export const show = (parent, ...children) => parent.replaceChildren(...fill(new DocumentFragment(), {}, children).childNodes);

export const card = (title, ...children) => h("section.card", {}, title && h("h2", {}, title), children);

export const field = (label, control) => h("label.field", {}, h("span", {}, label), control);

export const input = (label, name, attributes = {}) => field(label, h("input", { name, ...attributes }));

export const select = (name, options) =>
  h("select", { name }, Object.entries(options).map(([value, text]) => h("option", { value }, text)));

export const badge = (text, tone = "plain") => h(`span.badge.${tone}`, {}, text);

export const empty = (text) => h("p.empty", {}, text);

export const tiles = (...items) =>
  h("div.tiles", {}, items.map(([label, value, note]) =>
    h("div.tile", {}, h("span", {}, label), h("strong", {}, value), h("small", {}, note ?? "\u00a0"))));

/** A heading that starts with ">" is of numbers, which line up on the right. */
export function table(headings, rows) {
  const kind = (tag, column) => (headings[column].startsWith(">") ? `${tag}.number` : tag);
  return h("div.scroll", {}, h("table", {},
    h("thead", {}, h("tr", {}, headings.map((text, column) => h(kind("th", column), {}, text.replace(">", ""))))),
    h("tbody", {}, rows.map((cells) => h("tr", {}, cells.map((cell, column) => h(kind("td", column), {}, cell ?? "–")))))));
}

/** Runs `work`, and shows its failure in `place`. */
export async function attempt(place, work) {
  try {
    await work();
  } catch (error) {
    if (error.name !== "AbortError") show(place, h("p.notice.bad", { role: "alert" }, error.message));
  }
}

/** `submit` gets the fields that are filled in. Its failure shows under the form. */
export function form(submit, ...children) {
  const problem = h("div.problem");
  const onsubmit = async (event) => {
    event.preventDefault();
    const fields = Object.fromEntries([...new FormData(event.target)].filter(([, value]) => value !== ""));
    const button = event.submitter;
    button?.setAttribute("disabled", "");
    show(problem);
    await attempt(problem, () => submit(fields, event.target));
    button?.removeAttribute("disabled");
  };
  return h("form", { onsubmit, autocomplete: "off" }, children, problem);
}

export const button = (text, onclick, kind = "quiet") => h(`button.${kind}`, { type: "button", onclick }, text);

/** Opens a modal dialog, and gives the element that holds its content. */
export function dialog(title, ...children) {
  const body = h("div.body", {}, children);
  const node = h("dialog", { onclose: () => node.remove(), "aria-label": title },
    h("header", {}, h("h2", {}, title), button("Close", () => node.close())), body);
  document.body.append(node);
  node.showModal();
  return body;
}

export const count = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });

export const compact = (value) => value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 3 });

export const percent = (share) => (Number.isFinite(share) ? `${Math.round(100 * share)}%` : "–");

export function duration(ms) {
  if (!Number.isFinite(ms)) return "–";
  return ms < 1000 ? `${count(ms)} ms` : `${count(ms / 1000)} s`;
}

export const money = (amount, currency) =>
  `${Number(amount).toLocaleString("en", { minimumFractionDigits: 2, maximumFractionDigits: 6 })} ${currency ?? ""}`.trim();

export const moment = (time) => time.slice(0, 19).replace("T", " ");
