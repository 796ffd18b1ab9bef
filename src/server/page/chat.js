// The conversation: sends it with each new message, and streams the reply into the transcript.
import { attachedImages, setAttachedImages } from "./attachments.js";
import { events } from "./client.js";
import { byId, element } from "./dom.js";
import { Reply } from "./reply.js";
import { openSettings, requestFields, systemMessages } from "./settings.js";

const FOLLOW_PIXELS = 60;

let turns = [];  // each has a `node` and `messages()`
let inFlight = null;  // the AbortController of the open request

function question(text, images) {
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  const content = parts.length > 0 ? [...parts, { type: "text", text }] : text;
  const pictures = images.map((src) => element("img", { src, alt: "Attached image" }));
  return {
    node: element("article", { className: "user" }, ...pictures, text),
    messages: () => [{ role: "user", content }],
  };
}

function setTurns(next) {
  turns = next;
  byId("transcript").replaceChildren(...turns.map((turn) => turn.node));
  for (const turn of turns) {
    turn.calls?.forEach((call) => (call.result.disabled = turn !== turns.at(-1)));
  }
}

const awaitsResults = () => turns.at(-1)?.calls?.length > 0;

function showControls() {
  byId("stop").hidden = !inFlight;
  byId("send").hidden = byId("new-chat").disabled = Boolean(inFlight);
  byId("send").textContent = awaitsResults() ? "Send results" : "Send";
}

// Draws at most once a frame, and follows the text unless the reader has scrolled away from it.
async function stream(reply, body) {
  const scroller = byId("scroller");
  let height = (scroller.scrollTop = scroller.scrollHeight);
  let frame = 0;
  const draw = () => {
    const follows = height - scroller.scrollTop - scroller.clientHeight < FOLLOW_PIXELS;
    frame = 0;
    reply.draw();
    height = scroller.scrollHeight;
    if (follows) scroller.scrollTop = height;
  };
  try {
    for await (const event of events("v1/chat/completions", body, inFlight.signal)) {
      reply.add(event);
      frame ||= requestAnimationFrame(draw);
    }
  } finally {
    cancelAnimationFrame(frame);
    reply.end();
    draw();
  }
}

async function send() {
  const [text, images, earlier] = [byId("prompt").value, attachedImages(), turns];
  const hasQuestion = text.trim() !== "" || images.length > 0;
  if (inFlight || !(hasQuestion || awaitsResults())) return;
  const history = hasQuestion ? [...earlier, question(text, images)] : earlier;
  const reply = new Reply();
  inFlight = new AbortController();
  byId("prompt").value = byId("error").textContent = "";
  setAttachedImages([]);
  setTurns([...history, reply]);
  showControls();
  try {
    const messages = [...systemMessages(), ...history.flatMap((turn) => turn.messages())];
    const streaming = { stream: true, stream_options: { include_usage: true } };
    await stream(reply, { messages, ...streaming, ...requestFields() });
  } catch (error) {
    if (!inFlight.signal.aborted) byId("error").textContent = `Failed: ${error.message}`;
    if (error.status === 401) openSettings();
    if (reply.isEmpty) {  // the question goes back to the composer, to be sent again
      setTurns(earlier);
      byId("prompt").value = text + byId("prompt").value;
      setAttachedImages([...images, ...attachedImages()]);
    }
  }
  inFlight = null;
  showControls();
}

export function startChat() {
  byId("composer").onsubmit = (event) => {
    event.preventDefault();
    send();
  };
  document.querySelector("main").onkeydown = (event) => {
    const isEnter = event.key === "Enter" && !event.shiftKey && !event.isComposing;
    if (isEnter && event.target.matches("textarea")) {
      event.preventDefault();
      send();
    }
  };
  byId("stop").onclick = () => inFlight?.abort();
  byId("new-chat").onclick = () => {
    byId("error").textContent = "";
    setTurns([]);
    showControls();
  };
}
