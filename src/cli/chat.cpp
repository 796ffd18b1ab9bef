// `sapwood chat`: a conversation in the terminal.
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <csignal>
#include <limits>
#include <mutex>
#include <utility>

#include "base/utf8.h"
#include "cli/commands.h"
#include "cli/conversation.h"
#include "cli/terminal.h"
#include "engine/engine.h"

namespace sapwood::cli {
namespace {

std::atomic<bool> at_prompt = false;
std::atomic<bool> interrupted = false;

// At the prompt, the terminal drops what was typed, and the read goes on.
void on_interrupt(int) {
  constexpr std::string_view kHint = "\n(Ctrl-D exits)\n> ";
  interrupted = true;
  if (at_prompt) {
    std::ignore = write(STDERR_FILENO, kHint.data(), kHint.size());
  }
}

std::optional<std::string> read_question(bool interactive) {
  print_aside(interactive ? "> " : "");
  at_prompt = interactive;
  const std::optional<std::string> line = read_input_line();
  at_prompt = false;
  interrupted = false;
  return line ? std::optional(repair_utf8(*line)) : std::nullopt;
}

// Carries chunks from the engine's thread to the terminal's.
class ChunkRelay {
 public:
  void put(Chunk chunk) {
    const std::scoped_lock lock(mutex_);
    pending_.append(std::move(chunk));
    arrived_.notify_one();
  }

  // May be empty: a signal handler cannot end a wait, so waits are short.
  Chunk take() {
    std::unique_lock lock(mutex_);
    arrived_.wait_for(lock, std::chrono::milliseconds(50),
                      [this] { return !pending_.tokens.empty() || pending_.finish; });
    return std::exchange(pending_, {});
  }

 private:
  std::mutex mutex_;
  std::condition_variable arrived_;
  Chunk pending_;
};

Generation make_generation(std::vector<TokenId> prompt, const ChatOptions& options,
                           Sampling sampling) {
  sampling.temperature = options.temperature.value_or(sampling.temperature);
  sampling.top_p = options.top_p.value_or(sampling.top_p);
  return {
      .request = {.prompt = std::move(prompt),
                  .max_new_tokens = options.max_tokens.value_or(std::numeric_limits<int>::max()),
                  .sampling = sampling},
      .continues_prompt = false};
}

// Prints the reply as it comes, and returns all of it.
Result<Chunk> stream_reply(Engine& engine, Generation generation) {
  const auto relay = std::make_shared<ChunkRelay>();
  const ChunkSink sink = [relay](Chunk chunk) { relay->put(std::move(chunk)); };
  const Result<std::vector<RequestId>> ids = engine.submit({std::move(generation)}, {sink});
  if (!ids) {
    return ids.error();
  }
  Chunk reply;
  while (!reply.finish) {
    if (interrupted.exchange(false)) {
      engine.abort(ids->front());
    }
    Chunk chunk = relay->take();
    print(chunk.text);
    reply.append(std::move(chunk));
  }
  print("\n");
  return reply;
}

Status answer(const std::string& question, Conversation& conversation, Engine& engine,
              const ChatOptions& options) {
  const ModelInfo& model = engine.info();
  const int reply_tokens = std::min(options.max_tokens.value_or(1024), model.max_prompt_tokens / 4);
  const auto prompt = conversation.prompt_for(question, model.max_prompt_tokens - reply_tokens);
  if (!prompt) {
    return prompt.error();
  }
  const Result<Chunk> reply =
      stream_reply(engine, make_generation(prompt->tokens, options, model.default_sampling));
  if (!reply) {
    return reply.error();
  }
  if (reply->finish->reason == FinishReason::kLength) {
    print_aside("(the reply reached its token limit)\n");
  }
  if (prompt->skipped_exchanges > 0) {
    print_aside("(the oldest messages no longer fit the context, and are forgotten)\n");
  }
  conversation.record(*prompt, question, reply->text);
  return Ok{};
}

}  // namespace

void run_chat(const Settings& settings) {
  const std::unique_ptr<Engine> engine = Engine::start(settings.engine);
  const ModelInfo& model = engine->info();
  if (engine->chat_template() == nullptr) {
    throw StartupError(
        "chatting needs a tokenizer and a chat template, and {} has no {}", model.model_path,
        engine->tokenizer() ? "template; name one with --chat-template" : "tokenizer");
  }
  Conversation conversation(*engine->chat_template(), *engine->tokenizer(),
                            settings.chat.system_prompt, settings.chat.template_variables);
  // Fed by a pipe, the command ends on Ctrl-C and on an error, as a filter should.
  const bool interactive = isatty(STDIN_FILENO) == 1;
  if (interactive) {
    std::signal(SIGINT, on_interrupt);
    print_aside(
        sapwood::format("{} on {}\nCtrl-C stops a reply, /clear starts afresh, Ctrl-D exits.\n\n",
                        model.model_path, model.device_description));
  }
  while (const std::optional<std::string> question = read_question(interactive)) {
    if (*question == "/clear") {
      conversation.clear();
    } else if (!question->empty()) {
      const Status answered = answer(*question, conversation, *engine, settings.chat);
      if (!answered && !interactive) {
        throw StartupError("{}", answered.error().message);
      }
      if (interactive) {
        print_aside(answered ? "\n" : sapwood::format("({})\n\n", answered.error().message));
      }
    }
  }
  print_aside(interactive ? "\n" : "");
}

}  // namespace sapwood::cli
