// Calls to the gateway, and the key that they carry.

import { load, store } from "./storage.js";

// Whatever prefix a proxy has put before this file, it has put before every route.
const ROOT = new URL("..", import.meta.url);
const TIMEOUT_MS = 10_000;
const OUTAGE_STATUSES = [502, 503, 504];
const CUT_SHORT = "The connection was lost before the answer ended.";

/** `isOutage` says that the server was away, and that the request itself may be sound. */
class ApiError extends Error {
  constructor(message, { status = 0, field = null, isOutage = false }) {
    super(message);
    Object.assign(this, { status, field, isOutage });
  }
}

const fromServer = ({ message, param, code }, status) =>
  new ApiError(message, { status, field: param, isOutage: code === "unavailable" });

let key = load("key") ?? "";

export const hasKey = () => key !== "";

export function setKey(given) {
  key = given;
  store("key", key);
}

async function call(path, options) {
  // Behind a proxy, the second header may be all that tells the gateway that its own page is calling.
  const headers = { "Content-Type": "application/json", "X-Octavo-Page": "1" };
  if (key) headers.Authorization = `Bearer ${key}`;
  const response = await fetch(new URL(path, ROOT), { ...options, headers }).catch(() => {
    throw new ApiError("The server cannot be reached.", { isOutage: true });
  });
  if (response.ok) return response;
  const error = (await response.json().catch(() => null))?.error; // a proxy's own errors are not JSON
  const { status, statusText } = response;
  if (error?.message) throw fromServer(error, status);
  const isOutage = OUTAGE_STATUSES.includes(status);
  throw new ApiError(`The server answered ${status} ${statusText}`, { status, isOutage });
}

export async function readState(model) {
  const path = model ? `ui/state?${new URLSearchParams({ model })}` : "ui/state";
  return (await call(path, { signal: AbortSignal.timeout(TIMEOUT_MS) })).json();
}

export async function parseMarkdown(text) {
  const options = { method: "POST", body: JSON.stringify({ text }), signal: AbortSignal.timeout(TIMEOUT_MS) };
  return (await call("ui/markdown", options)).json();
}

/** Yields the chunks of a streamed answer, and throws unless it ends as it should. */
export async function* stream(path, request, signal) {
  const body = JSON.stringify({ ...request, stream: true, stream_options: { include_usage: true } });
  const response = await call(path, { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new ApiError(CUT_SHORT, { isOutage: true });
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((one) => one.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw fromServer(chunk.error);
      yield chunk;
    }
  }
}
