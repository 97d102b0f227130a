// The frame of the page: signing in, the menu and the theme. Each view fills `main` until its signal aborts.

import { hasKey, signIn, signOut } from "./api.js";
import { audit } from "./audit.js";
import { compare } from "./compare.js";
import { attempt, button, form, h, input, show } from "./dom.js";
import { keys } from "./keys.js";
import { live } from "./live.js";
import { playground } from "./playground.js";
import { run } from "./run.js";
import { usage } from "./usage.js";

const VIEWS = {
  live: ["Live", live],
  usage: ["Usage", usage],
  compare: ["Compare", compare],
  audit: ["Audit trail", audit],
  keys: ["Keys", keys],
  playground: ["Playground", playground],
};

const brand = () => h("div.brand", {}, h("img", { src: "icon.svg", alt: "" }), "Pavio");

function applyTheme() {
  document.documentElement.style.colorScheme = localStorage.getItem("pavio-theme") ?? "";
}

function switchTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  localStorage.setItem("pavio-theme", (localStorage.getItem("pavio-theme") ?? system) === "dark" ? "light" : "dark");
  applyTheme();
}

function askForKey() {
  const submit = async ({ key }) => {
    await signIn(key.trim());
    start();
  };
  show(document.body, h("div.door", {}, h("section.card", {},
    brand(),
    form(submit, input("Admin key", "key", { type: "password", required: true, autofocus: true }), h("button", {}, "Sign in")),
    h("p.hint", {}, "Make one with ", h("code", {}, "pavio keys create ops --admin")))));
}

function start() {
  const links = Object.entries(VIEWS).map(([name, [title]]) => h("a", { href: `#${name}` }, title));
  const main = h("main");
  show(document.body,
    h("aside", {}, brand(), h("nav", {}, links), h("footer", {}, button("Theme", switchTheme), button("Sign out", signOut))),
    main);
  let current;
  const open = () => {
    current?.abort();
    current = new AbortController();
    document.querySelector("dialog")?.close();
    const [wanted, runId] = location.hash.slice(1).split("/");
    const name = Object.hasOwn(VIEWS, wanted) ? wanted : "live";
    const [title, view] = name === "audit" && runId ? ["Agent run", run] : VIEWS[name];
    links.forEach((link) => (link.ariaCurrent = link.hash === `#${name}` ? "page" : null));
    document.title = `${title} · Pavio`;
    const place = h("div.view");
    show(main, h("h1", {}, title), place);
    attempt(place, () => view(place, current.signal, runId));
  };
  addEventListener("hashchange", open);
  open();
}

applyTheme();
if (hasKey()) start();
else askForKey();
