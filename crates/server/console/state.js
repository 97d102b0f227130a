// What outlives a page: values that components share, and the address, which holds every page's filters.

import { useEffect, useLayoutEffect, useState } from "./vendor/hooks.js";

export function store(value) {
  const listeners = new Set();
  return {
    get: () => value,
    set(changes) {
      value = { ...value, ...changes };
      listeners.forEach((listener) => listener(value));
    },
    watch: (listener) => void listeners.add(listener),
    /** In a component: gives the value, and draws the component again when that changes. */
    use() {
      const [, listener] = useState(value);
      // A plain effect waits for the next frame, and the component would miss what is typed before that.
      useLayoutEffect(() => {
        listeners.add(listener);
        listener(value);
        return () => listeners.delete(listener);
      }, []);
      return value;
    },
  };
}

/** The address is #PAGE/PART?QUERY. A browser sends no fragment, so a subject in it reaches no proxy's log. */
function readAddress() {
  const [, page, part, query] = location.hash.match(/^#?([^/?]*)\/?([^?]*)\??(.*)$/s);
  return { page, part, query: Object.fromEntries(new URLSearchParams(query)) };
}

export const address = store(readAddress());
addEventListener("hashchange", () => address.set(readAddress()));

export function link(path, query = {}) {
  const search = new URLSearchParams(Object.entries(query).filter(([, value]) => value)).toString();
  return `#${path}${search && "?"}${search}`;
}

/** A link to this page, with some of its query changed. */
export function here(changes) {
  const { page, part, query } = address.get();
  return link(part ? `${page}/${part}` : page, { ...query, ...changes });
}

/** It takes effect at once, since a click may come before `hashchange` does. */
export function go(changes) {
  location.assign(here(changes));
  address.set(readAddress());
}

const REFRESH_TIMEOUT_MS = 15_000;
/** A search by text reads the whole trail. */
const LOAD_TIMEOUT_MS = 120_000;

/**
 * Calls `load` with a signal, and again when `inputs` change. With `everySeconds` it also does so while the tab is in view.
 * The result has `data` or `error`, or both if a refresh failed, or neither while it loads.
 */
export function useLoad(load, inputs, everySeconds) {
  const wanted = JSON.stringify(inputs);
  const [result, setResult] = useState({});
  const [round, setRound] = useState(0);
  const reload = () => setRound((last) => last + 1);
  useEffect(() => {
    const leaving = new AbortController();
    const signal = AbortSignal.any([leaving.signal, AbortSignal.timeout(everySeconds ? REFRESH_TIMEOUT_MS : LOAD_TIMEOUT_MS)]);
    const refresh = () => document.hidden || reload();
    let timer;
    const settle = (next) => {
      if (leaving.signal.aborted) return;
      setResult((last) => ({ wanted, data: last.wanted === wanted ? last.data : undefined, ...next }));
      if (everySeconds) timer = setInterval(refresh, 1000 * everySeconds);
    };
    Promise.resolve(signal).then(load).then((data) => settle({ data }), (error) => settle({ error }));
    if (everySeconds) addEventListener("visibilitychange", refresh);
    return () => {
      leaving.abort();
      clearInterval(timer);
      removeEventListener("visibilitychange", refresh);
    };
  }, [wanted, round]);
  return { ...(result.wanted === wanted && result), reload };
}
