// Starts the page, and asks the server for its state once a second while the page is visible.
import { startAttachments } from "./attachments.js";
import { startChat } from "./chat.js";
import { request } from "./client.js";
import { byId } from "./dom.js";
import { forgetSamples, showSample } from "./live.js";
import { Metrics } from "./metrics.js";
import { openSettings, startSettings } from "./settings.js";

const POLL_MILLISECONDS = 1000;
const PATIENCE_MILLISECONDS = 10_000;
const FAILURES = { 401: "Needs a key", 503: "Not ready" };

const get = (path) => request(path, { signal: AbortSignal.timeout(PATIENCE_MILLISECONDS) });
const getJson = async (path) => (await get(path)).json();

let server = null;  // what /server_info said; asked again after any failure

function showStatus(text) {
  if (byId("status").textContent === text) return;
  byId("status").textContent = text;
  byId("status").classList.toggle("ready", text === "Ready");
  if (text === FAILURES[401]) openSettings();
}

async function connect() {
  const [info, model] = await Promise.all([getJson("server_info"), getJson("model_info")]);
  byId("model").textContent = `${info.served_model_name} · ${info.device} · ${info.dtype}`;
  byId("attach").hidden = !model.has_image_understanding;
  byId("composer").hidden = !model.is_generation;
  byId("greeting").textContent =
    model.is_generation ? "Ask the model something." : "This model only embeds or scores.";
  return info;
}

async function sample() {
  try {
    server ??= await connect();
    const [load] = (await getJson("v1/loads")).loads;
    const metrics = server.enable_metrics ? new Metrics(await (await get("metrics")).text()) : null;
    showSample(load, metrics);
    showStatus(load.is_paused ? "Paused" : "Ready");
  } catch (error) {
    server = null;
    forgetSamples();
    showStatus(FAILURES[error.status] ?? "Unreachable");
  }
}

startSettings();
startAttachments();
startChat();
for (;;) {
  if (!document.hidden) await sample();
  await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
}
