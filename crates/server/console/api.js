// The server's routes, with the admin key. The key lasts as long as the tab.

const KEY = "pavio-key";

export const hasKey = () => sessionStorage.getItem(KEY) !== null;

export function signOut() {
  sessionStorage.removeItem(KEY);
  location.reload();
}

export async function signIn(key) {
  await request("admin/keys", { key });
  sessionStorage.setItem(KEY, key);
}

async function request(path, { method, query, body, signal, key } = {}) {
  // Relative, so that a proxy may serve Pavio under a prefix.
  const url = new URL(`../${path}`, location.href);
  url.search = new URLSearchParams(query);
  const headers = { authorization: `Bearer ${key ?? sessionStorage.getItem(KEY)}`, "content-type": "application/json" };
  const response = await fetch(url, { method: method ?? (body ? "POST" : "GET"), headers, body: JSON.stringify(body), signal });
  if (response.status === 401 && key === undefined) signOut();
  if (response.ok) return response;
  const reply = await response.json().catch(() => null);
  throw new Error(reply?.error?.message ?? `the server answered ${response.status}`);
}

export const api = async (path, options) => (await request(path, options)).json();

/** The data of each server-sent event. EventSource cannot send a key. */
export async function* events(path, options) {
  const reader = (await request(path, options)).body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let chunk; !(chunk = await reader.read()).done; ) {
    const frames = (rest + chunk.value).split("\n\n");
    rest = frames.pop();
    for (const frame of frames) {
      const lines = frame.split("\n").filter((line) => line.startsWith("data:"));
      if (lines.length) yield lines.map((line) => line.replace(/^data: ?/, "")).join("\n");
    }
  }
}
