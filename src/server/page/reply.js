// One reply of the model: gathers its stream, shows it, and gives it back as history.
import { element } from "./dom.js";
import { count, duration } from "./figures.js";
import { markdownNodes } from "./markdown.js";

const ENDINGS = { length: "cut off at the token limit", abort: "aborted by the server" };

// The page runs no tool. The user types what each call returned.
class ToolCall {
  name = element("b");
  arguments = element("pre");
  result = element("textarea", { rows: 1, placeholder: "Result", ariaLabel: "Result" });
  node = element("div", { className: "call" }, this.name, this.arguments, this.result);

  add(delta) {
    this.id ||= delta.id;
    this.name.append(delta.function?.name ?? "");
    this.arguments.append(delta.function?.arguments ?? "");
  }

  resultMessage() {
    return { role: "tool", tool_call_id: this.id, content: this.result.value };
  }

  toJSON() {
    const called = { name: this.name.textContent, arguments: this.arguments.textContent };
    return { id: this.id, type: "function", function: called };
  }
}

export class Reply {
  calls = [];
  #text = "";
  #thoughts = element("div");
  #reasoning = element("details", { className: "reasoning", open: true, hidden: true },
                       element("summary", {}, "Reasoning"), this.#thoughts);
  #answer = element("div", { className: "answer" });
  #footer = element("footer");
  #sentAt = performance.now();
  #firstTokenAt;
  #finishReason;
  #usage;
  node = element("article", { className: "assistant", ariaBusy: "true" },
                 this.#reasoning, this.#answer, this.#footer);

  get isEmpty() {
    return !this.#text && this.#reasoning.hidden && this.calls.length === 0;
  }

  add(event) {
    const { delta = {}, finish_reason: finishReason } = event.choices[0] ?? {};
    this.#usage = event.usage ?? this.#usage;
    this.#finishReason ??= finishReason;
    if (delta.reasoning_content) {
      this.#reasoning.hidden = false;
      this.#thoughts.append(delta.reasoning_content);
    }
    this.#text += delta.content ?? "";
    for (const call of delta.tool_calls ?? []) {
      if (!this.calls[call.index]) {
        this.calls[call.index] = new ToolCall();
        this.#footer.before(this.calls[call.index].node);
      }
      this.calls[call.index].add(call);
    }
    if (!this.isEmpty) this.#firstTokenAt ??= performance.now();
  }

  draw() {
    this.#answer.replaceChildren(...markdownNodes(this.#text.trim()));
  }

  end() {
    const ending = this.#finishReason ? ENDINGS[this.#finishReason] : "stopped";
    this.#footer.append([...this.#figures(), ending].filter(Boolean).join(" · "));
    this.node.ariaBusy = "false";
  }

  // The reply, and a message with the result of each of its calls.
  messages() {
    const message = { role: "assistant", content: this.#text };
    if (!this.#reasoning.hidden) message.reasoning_content = this.#thoughts.textContent;
    if (this.calls.length > 0) message.tool_calls = this.calls;
    return [message, ...this.calls.map((call) => call.resultMessage())];
  }

  #figures() {
    if (!this.#usage || !this.#firstTokenAt) return [];
    const { completion_tokens: output, prompt_tokens: prompt } = this.#usage;
    const cached = this.#usage.prompt_tokens_details.cached_tokens;
    // A rate from the first token on would be far too high whenever events arrive in a bunch.
    const seconds = (performance.now() - this.#sentAt) / 1000;
    return [
      `${count(output)} ${output === 1 ? "token" : "tokens"} in ${duration(seconds)}`,
      `first after ${duration((this.#firstTokenAt - this.#sentAt) / 1000)}`,
      `${count(cached)} of ${count(prompt)} prompt tokens cached`,
    ];
  }
}
