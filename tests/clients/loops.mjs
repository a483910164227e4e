// A streamed tool loop through one npm client. Usage: node loops.mjs CLIENT URL
// Prints a line for each run of the tool, and then the final answer.
import { createOpenAICompatible } from "@ai-sdk/openai-compatible";
import { jsonSchema, stepCountIs, streamText } from "ai";
import OpenAI from "openai";

const [client, url] = process.argv.slice(2);
const baseURL = `${url}/v1`;
const parameters = { type: "object", properties: { city: { type: "string" } }, required: ["city"] };
const messages = [{ role: "user", content: "Weather?" }];

function weather({ city }) {
  console.log(JSON.stringify({ ran: city }));
  return "Cold";
}

const loops = {
  openai: () =>
    new OpenAI({ baseURL, apiKey: "unused", maxRetries: 0 }).chat.completions
      .runTools({
        model: "any",
        messages,
        stream: true,
        tools: [{ type: "function", function: { name: "weather", parameters, parse: JSON.parse, function: weather } }],
      })
      .finalContent(),
  ai: () =>
    streamText({
      model: createOpenAICompatible({ name: "proxy", baseURL })("any"),
      messages,
      tools: { weather: { inputSchema: jsonSchema(parameters), execute: weather } },
      stopWhen: stepCountIs(3),
      maxRetries: 0,
      // This client reports an error as a part of the stream, and throws nothing.
      onError: ({ error }) => {
        console.error(error.message);
        process.exitCode = 1;
      },
    }).text,
};

console.log(JSON.stringify({ answer: await loops[client]() }));
