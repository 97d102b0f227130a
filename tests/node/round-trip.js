// A streamed round trip through a tool, over both APIs. tests/server/test_clients.py runs it and checks the output.
import OpenAI from "openai";

const [baseURL, model] = process.argv.slice(2);
const client = new OpenAI({ baseURL, apiKey: "unused", maxRetries: 0 });

const question = { role: "user", content: "What is the weather in Lisbon?" };
const forecast = "Sunny, 17 degrees.";
const weather = {
  name: "get_weather",
  description: "The weather in a city.",
  strict: true,
  parameters: {
    type: "object",
    properties: { city: { type: "string", enum: ["Lisbon", "Porto"] } },
    required: ["city"],
    additionalProperties: false,
  },
};

async function chat() {
  const shared = { model, temperature: 0, tools: [{ type: "function", function: weather }] };
  const tool_choice = { type: "function", function: { name: weather.name } };
  const message = await client.chat.completions.stream({ ...shared, messages: [question], tool_choice }).finalMessage();
  const [call] = message.tool_calls;
  const messages = [question, message, { role: "tool", tool_call_id: call.id, content: forecast }];
  const stream = await client.chat.completions.create({
    ...shared,
    messages,
    tool_choice: "none",
    max_tokens: 12,
    stream: true,
  });
  let answer = "";
  for await (const chunk of stream) answer += chunk.choices[0].delta.content ?? "";
  return { city: JSON.parse(call.function.arguments).city, answer };
}

async function responses() {
  const shared = { model, temperature: 0, tools: [{ type: "function", ...weather }] };
  const tool_choice = { type: "function", name: weather.name };
  const first = await client.responses.stream({ ...shared, input: [question], tool_choice }).finalResponse();
  const [call] = first.output;
  const stream = client.responses.stream({
    ...shared,
    previous_response_id: first.id,
    input: [{ type: "function_call_output", call_id: call.call_id, output: forecast }],
    tool_choice: "none",
    max_output_tokens: 12,
  });
  let answer = "";
  await stream.on("response.output_text.delta", (event) => (answer += event.delta)).done();
  return { city: JSON.parse(call.arguments).city, answer };
}

console.log(JSON.stringify({ chat: await chat(), responses: await responses() }));
