// Calls the server's API, with the key from the settings.
import { apiKey } from "./settings.js";

// Throws the server's own message, with the `status`, unless the request succeeds.
export async function request(path, options = {}) {
  const headers = apiKey() ? { Authorization: `Bearer ${apiKey()}` } : {};
  if (options.body) headers["Content-Type"] = "application/json";
  const response = await fetch(path, { ...options, headers, cache: "no-store" });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  const error = new Error(body.message ?? `the server answered ${response.status}`);
  throw Object.assign(error, { status: response.status });
}

// Yields the documents of an event stream. Aborting `signal` ends the request on the server too.
export async function* events(path, body, signal) {
  const response = await request(path, { method: "POST", body: JSON.stringify(body), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
    const lines = (unfinished + piece.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (!line.startsWith("data: ")) continue;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.object === "error") throw new Error(event.message);  // it came after the status
      yield event;
    }
  }
  throw new Error("the connection closed before the reply ended");
}
