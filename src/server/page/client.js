// The server's OpenAI endpoints. Paths are relative, so the page also works under a proxy's prefix.
import { contentOf } from "./images.js";

async function call(path, settings, options = {}) {
  const headers = new Headers({ "Content-Type": "application/json" });
  if (settings.key) headers.set("Authorization", `Bearer ${settings.key}`);
  const response = await fetch(path, { headers, ...options }).catch(() => {
    throw new Error("the server cannot be reached");
  });
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  throw Object.assign(new Error(error?.message ?? `the server answered ${response.status}`), { code: error?.code });
}

export async function chatModels(settings) {
  const { data } = await (await call("v1/models", settings)).json();
  return data.filter((model) => model.purpose === "generation").map((model) => model.id);
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let unread = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("the connection was cut");
    const lines = (unread + value).split("\n");
    unread = lines.pop();
    for (const line of lines.filter((it) => it.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      yield JSON.parse(line.slice("data: ".length));
    }
  }
}

// The oldest exchanges are left out until the rest fits the context.
async function start(reply, earlier, settings, signal) {
  const body = { model: reply.model, stream: true, stream_options: { include_usage: true } };
  for (const name of ["temperature", "top_p", "max_tokens", "seed"]) if (settings[name]) body[name] = Number(settings[name]);
  if (settings.thinking) body.enable_thinking = settings.thinking === "on";
  const failed = (message) => message?.error && !message.content;
  const turns = earlier.filter((message, i) => !failed(message) && !failed(earlier[i + 1]));
  for (let first = 0; ; first += 2 * Math.ceil((turns.length - 1 - first) / 8)) {
    body.messages = turns.slice(first).map((message) => ({ role: message.role, content: contentOf(message) }));
    if (settings.system) body.messages.unshift({ role: "system", content: settings.system });
    try {
      const response = await call("v1/chat/completions", settings, { method: "POST", body: JSON.stringify(body), signal });
      reply.omitted = first;
      return response;
    } catch (error) {
      if (!["context_length_exceeded", "request_too_large"].includes(error.code) || first >= turns.length - 1) throw error;
    }
  }
}

/** Fills in `reply` as it arrives, and calls `changed`. Its `end` says why it ended, unless it has an `error`. */
export async function streamReply(reply, earlier, settings, signal, changed) {
  const now = () => performance.now() / 1000;
  const asked = now();
  let first;
  try {
    for await (const { choices, usage, error } of events(await start(reply, earlier, settings, signal))) {
      if (error) throw new Error(error.message);
      first ??= now();
      const { delta = {}, finish_reason: end } = choices[0] ?? {};
      reply.content += delta.content ?? "";
      reply.reasoning += delta.reasoning_content ?? "";
      if (delta.reasoning_content) reply.thought = now() - first;
      if (end) reply.end = end;
      if (usage) reply.speed = { tokens: usage.completion_tokens, wait: first - asked, seconds: now() - first };
      changed();
    }
  } catch (error) {
    if (!signal.aborted) reply.error = error.message;
  }
}
