// The live view: keeps a minute of samples of /v1/loads and /metrics, and shows them.
import { drawChart } from "./chart.js";
import { byId, element } from "./dom.js";
import { count, duration, percent, rate } from "./figures.js";

const WINDOW_MILLISECONDS = 60_000;
const LATENCIES = {
  "In the queue": "queue_time_seconds",
  "To the first token": "time_to_first_token_seconds",
  "Between tokens": "inter_token_latency_seconds",
  "Whole request": "e2e_request_latency_seconds",
};

let samples = [];

function showLoad({ load, time }) {
  const positions = samples.map((sample) => 1 - (time - sample.time) / WINDOW_MILLISECONDS);
  const series = (field) => samples.map((sample) => sample.load[field]);
  byId("output-rate").textContent = rate(load.gen_throughput);
  byId("running").textContent = count(load.num_running_reqs);
  byId("waiting").textContent = count(load.num_waiting_reqs);
  byId("slots").textContent = `${count(load.max_running_requests)} slots`;
  drawChart(byId("output-chart"), positions, series("gen_throughput"));
  drawChart(byId("queue-chart"), positions, series("num_running_reqs"), series("num_waiting_reqs"));
}

function latencyRows(metrics) {
  return Object.entries(LATENCIES).map(([label, name]) => {
    const cell = (share) =>
      element("td", {}, duration(metrics.quantile(name, share, samples[0].metrics)));
    return element("tr", {}, element("th", {}, label), cell(0.5), cell(0.99));
  });
}

// `parts` are the tokens of each kind that fill the tier. A store reports no size.
function tierRow(name, metrics, capacity = 0, parts = {}) {
  const filled = Object.values(parts).reduce((sum, tokens) => sum + tokens, 0);
  const size = capacity > 0 ? `${count(filled)} of ${count(capacity)}` : "";
  const bar = element("div", { className: "bar", hidden: capacity === 0 });
  for (const [className, tokens] of Object.entries(parts)) {
    const part = element("span", { className, title: `${count(tokens)} ${className}` });
    part.style.width = `${(100 * tokens) / capacity}%`;
    bar.append(part);
  }
  const row = element("div", { className: "tier" },
                      element("p", {}, element("span", {}, name), size), bar);
  if (metrics) {
    const hits = metrics.value("cached_tokens_total", name.toLowerCase());
    const share = percent(hits / (metrics.value("prompt_tokens_total") || 1));
    row.append(element("small", {}, `${count(hits)} hit, ${share} of all prompt tokens`));
  }
  return row;
}

function tierRows({ load, metrics }) {
  const parts = { held: load.num_used_tokens, cached: load.num_cached_tokens };
  const device = tierRow("Device", metrics, load.max_total_num_tokens, parts);
  const hostCapacity = metrics?.value("hicache_host_total_tokens");
  if (!hostCapacity) return [device];
  const cached = metrics.value("hicache_host_used_tokens");
  return [device, tierRow("Host", metrics, hostCapacity, { cached }), tierRow("Storage", metrics)];
}

// `metrics` is null if the server exports none.
export function showSample(load, metrics) {
  const latest = { load, metrics, time: performance.now() };
  samples = [...samples.filter(({ time }) => latest.time - time < WINDOW_MILLISECONDS), latest];
  document.querySelector("aside").classList.remove("stale");
  document.querySelector(".needs-metrics").hidden = !metrics;
  byId("no-metrics").hidden = Boolean(metrics);
  showLoad(latest);
  byId("latencies").replaceChildren(...(metrics ? latencyRows(metrics) : []));
  byId("tiers").replaceChildren(...tierRows(latest));
}

// The server that answers next may be a new one, whose counters start again.
export function forgetSamples() {
  samples = [];
  document.querySelector("aside").classList.add("stale");
}
