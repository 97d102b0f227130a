// A conversation with a served model. You play the tools: each call waits for the result that you type.

import { api, events } from "./api.js";
import { button, card, count, duration, empty, field, form, h, input, select, show } from "./dom.js";

const EXAMPLE_TOOLS = [{
  type: "function",
  function: {
    name: "get_order",
    description: "Get an order's status.",
    parameters: { type: "object", properties: { number: { type: "integer" } }, required: ["number"] },
  },
}];

const bubble = ({ role, content, reasoning_content: reasoning, tool_calls: calls = [] }, note) =>
  h(`div.message.${role}`, {}, h("span.role", {}, role),
    reasoning && h("p.hint", {}, reasoning),
    content && h("p", {}, content),
    calls.map((call) => h("pre", {}, `${call.function.name}(${call.function.arguments})`)),
    note && h("small", {}, note));

function readTools(text) {
  try {
    return text.trim() ? JSON.parse(text) : undefined;
  } catch (error) {
    throw new Error(`the tools are not JSON: ${error.message}`);
  }
}

/** Calls `onChange` as the reply grows, and gives it with a line of figures. */
async function complete(body, signal, onChange) {
  const [reply, sent] = [{ role: "assistant", content: "" }, performance.now()];
  let usage, finish;
  for await (const data of events("v1/chat/completions", { body, signal })) {
    if (data === "[DONE]") break;
    const chunk = JSON.parse(data);
    if (chunk.error) throw new Error(chunk.error.message);
    const delta = chunk.choices[0]?.delta ?? {};
    reply.content += delta.content ?? "";
    if (delta.reasoning_content) reply.reasoning_content = (reply.reasoning_content ?? "") + delta.reasoning_content;
    for (const { index, id, function: part } of delta.tool_calls ?? []) {
      const call = ((reply.tool_calls ??= [])[index] ??= { id, type: "function", function: { name: part.name, arguments: "" } });
      call.function.arguments += part.arguments ?? "";
    }
    usage ??= chunk.usage;
    finish ??= chunk.choices[0]?.finish_reason;
    onChange(reply);
  }
  if (!usage) throw new Error("the reply was cut off");
  return [reply, `${count(usage.prompt_tokens)} → ${count(usage.completion_tokens)} tokens, ${duration(performance.now() - sent)}, ${finish}`];
}

export async function playground(place, signal) {
  const models = (await api("v1/models")).data.filter((model) => !model.type?.startsWith("embedding"));
  const choice = select("tool_choice", { auto: "If the model wants", required: "Always", none: "Never" });
  const settings = h("form.settings", {},
    field("Model", select("model", Object.fromEntries(models.map(({ id }) => [id, id])))),
    field("System prompt", h("textarea", { name: "system", rows: 3 })),
    input("Temperature", "temperature", { type: "number", min: 0, max: 2, step: 0.1, value: 0 }),
    input("Most tokens", "max_tokens", { type: "number", min: 1, value: 512 }),
    field("Call a tool", choice),
    field("Tools", h("textarea.code", { name: "tools", rows: 14, spellcheck: "false" }, JSON.stringify(EXAMPLE_TOOLS, null, 2))));
  const [thread, composer] = [h("div.thread"), h("div")];
  let messages, turn;

  /** The conversation takes `added` only with its reply, so that a failed turn can be sent again. */
  const send = async (added) => {
    const { model, system, temperature, max_tokens, tool_choice, tools: text } = Object.fromEntries(new FormData(settings));
    const tools = readTools(text);
    const body = {
      model, tools, tool_choice: tools && tool_choice, temperature: Number(temperature), max_tokens: Number(max_tokens) || undefined,
      messages: [...(system ? [{ role: "system", content: system }] : []), ...messages, ...added],
      stream: true, stream_options: { include_usage: true },
    };
    const pending = h("div.thread");
    const draw = (reply, note) => show(pending, added.map((message) => bubble(message)), bubble(reply, note));
    if (!messages.length) show(thread);
    thread.append(pending);
    draw({ role: "assistant", content: "…" });
    turn = new AbortController();
    try {
      const [reply, note] = await complete(body, AbortSignal.any([signal, turn.signal]), draw);
      draw(reply, note);
      messages.push(...added, reply);
      ask(reply.tool_calls);
    } catch (error) {
      pending.remove();
      throw error;
    }
  };
  const ask = (calls) => {
    const results = (fields) => send(calls.map(({ id }, at) => ({ role: "tool", tool_call_id: id, content: fields[at] ?? "" })));
    show(composer, calls
      ? form(results, calls.map((call, at) => input(`Result of ${call.function.name}`, at)), h("button", {}, "Return"))
      : form(({ content }) => send([{ role: "user", content }]),
        input("Message", "content", { required: true, placeholder: "Where is order 1042?" }), h("button", {}, "Send")));
    composer.querySelector("input").focus();
  };
  const restart = () => {
    turn?.abort();
    messages = [];
    show(thread, empty("These requests are billed to your key, and go on record like any other."));
    ask();
  };
  show(place, h("div.status", {}, button("Start again", restart)), h("div.split", {}, card(null, thread, composer), card(null, settings)));
  restart();
}
