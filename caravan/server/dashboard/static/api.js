// Calls to the server, with the key that this tab has been given.

import { recall, remember } from "./storage.js";

let key = recall("key");

export class ApiError extends Error {
  /** `field` is the part of the request that the server finds fault with, if it names one. */
  constructor(message, status, { type, param } = {}) {
    super(message);
    this.status = status;
    this.field = type === "invalid_request_error" ? param : null;
  }
}

export const currentKey = () => key;

export function setKey(value) {
  key = value;
  remember("key", value);
}

/** A GET, or with a body a POST. Throws ApiError unless the answer is a success. */
export async function call(path, signal, body) {
  const headers = key ? { authorization: `Bearer ${key}` } : {};
  if (body) headers["content-type"] = "application/json";
  const method = body ? "POST" : "GET";
  const response = await fetch(path, { method, headers, signal, body: JSON.stringify(body) });
  if (response.ok) return response;
  const refusal = await response.json().catch(() => null);
  throw new ApiError(refusal?.error?.message ?? `HTTP ${response.status}`, response.status, refusal?.error);
}

/** Yields the JSON of each server-sent event. */
export async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new ApiError(event.error.message, null, event.error);
      yield event;
    }
  }
  throw new ApiError("The connection closed before the reply was finished.");
}
