// The settings dialog, and what its fields add to a request.
import { byId } from "./dom.js";

const KEY_ITEM = "sapwood-api-key-v1";

export const apiKey = () => byId("api-key").value.trim();

export function openSettings() {
  if (!byId("settings").open) byId("settings").showModal();
}

export function systemMessages() {
  const content = byId("system").value;
  return content.trim() ? [{ role: "system", content }] : [];
}

// A field that is left empty is left to the server.
export function requestFields() {
  const number = (id) => (byId(id).value === "" ? undefined : byId(id).valueAsNumber);
  const fields = {
    temperature: number("temperature"),
    max_completion_tokens: number("token-limit"),
  };
  if (byId("thinking").value) {
    const isOn = byId("thinking").value === "on";
    fields.chat_template_kwargs = { enable_thinking: isOn, thinking: isOn };  // families differ
  }
  if (byId("tools").value.trim()) {
    fields.tools = readTools();
    fields.tool_choice = byId("tool-choice").value;
  }
  return fields;
}

function readTools() {
  try {
    return JSON.parse(byId("tools").value);
  } catch (error) {
    throw new Error(`the tools in the settings are not JSON: ${error.message}`);
  }
}

export function startSettings() {
  byId("open-settings").onclick = openSettings;
  try {
    byId("api-key").value = sessionStorage.getItem(KEY_ITEM) ?? "";
    byId("api-key").oninput = () => sessionStorage.setItem(KEY_ITEM, apiKey());
  } catch {
    // The browser blocks storage, so the key lasts until a reload.
  }
}
