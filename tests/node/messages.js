// A streamed round trip through a tool. tests/server/test_messages.py runs it and checks the output.
import Anthropic from "@anthropic-ai/sdk";

const [baseURL, model] = process.argv.slice(2);
const client = new Anthropic({ baseURL, apiKey: "unused", maxRetries: 0 });

const weather = {
  name: "get_weather",
  description: "The weather in a city.",
  input_schema: {
    type: "object",
    properties: { city: { type: "string", enum: ["Lisbon", "Porto"] } },
    required: ["city"],
    additionalProperties: false,
  },
};
const shared = { model, temperature: 0, tools: [weather] };
const messages = [{ role: "user", content: "What is the weather in Lisbon?" }];

const tool_choice = { type: "tool", name: weather.name };
const { content } = await client.messages.stream({ ...shared, messages, tool_choice, max_tokens: 99 }).finalMessage();
const [call] = content;
messages.push(
  { role: "assistant", content },
  { role: "user", content: [{ type: "tool_result", tool_use_id: call.id, content: "Sunny, 17 degrees." }] },
);
const answer = await client.messages
  .stream({ ...shared, messages, tool_choice: { type: "none" }, max_tokens: 12 })
  .finalText();

console.log(JSON.stringify({ city: call.input.city, answer }));
