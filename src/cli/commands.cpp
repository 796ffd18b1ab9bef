#include "cli/commands.h"

#include <algorithm>
#include <exception>
#include <utility>

#include "base/version.h"
#include "cli/help.h"
#include "cli/parser.h"
#include "cli/terminal.h"

namespace sapwood::cli {
namespace {

constexpr int kFailure = 1;
constexpr int kBadUsage = 2;

bool asks_for_help(std::string_view word) {
  return word == "--help" || word == "-h";
}

Result<const Command*> find_command(std::string_view name) {
  std::vector<std::string_view> names;
  for (const Command& command : commands()) {
    if (command.name == name) {
      return &command;
    }
    names.push_back(command.name);
  }
  if (name.starts_with('-')) {
    return invalid("a command must come before the flags, as in `sapwood serve MODEL`");
  }
  return invalid("unknown command '{}'; did you mean '{}'?", name, nearest_name(name, names));
}

Status take_model(std::span<const std::string> positionals, Settings& settings) {
  std::string& model_path = settings.engine.source.model_path;
  for (const std::string& word : positionals) {
    if (!model_path.empty() || word.starts_with('-')) {
      return invalid("unexpected argument '{}'", word);
    }
    model_path = word;
  }
  if (model_path.empty() && settings.bench.url.empty()) {
    return invalid("name a model, as the first argument or with --model-path");
  }
  if (!model_path.empty() && !settings.bench.url.empty()) {
    return invalid("name either a model or a --url, not both");
  }
  return Ok{};
}

// The command line is read again after the config file that it names, so that it has the last word.
Result<ParsedArguments> read_flags(std::span<const std::string_view> words,
                                   std::span<const FlagGroup> groups, Settings& settings) {
  Result<ParsedArguments> parsed = parse_arguments(words, groups);
  if (!parsed || settings.config_path.empty()) {
    return parsed;
  }
  const auto notices = apply_config_file(std::string(settings.config_path), groups);
  if (!notices) {
    return notices.error();
  }
  if (!parsed->positionals.empty()) {
    settings.engine.source.model_path.clear();
  }
  parsed = parse_arguments(words, groups);
  parsed->notices.insert(parsed->notices.end(), notices->begin(), notices->end());
  return parsed;
}

// An error is one of usage.
Status run(const Command& command, std::span<const std::string_view> words) {
  if (std::ranges::any_of(words, asks_for_help)) {
    print(command_help(command));
    return Ok{};
  }
  Settings settings{.log_level = command.log_level};
  const std::vector<FlagGroup> groups = command.bind_flags(settings);
  const Result<ParsedArguments> parsed = read_flags(words, groups, settings);
  if (!parsed) {
    return parsed.error();
  }
  if (Status taken = take_model(parsed->positionals, settings); !taken) {
    return taken;
  }
  settings.server.flags = flag_values(groups);
  set_log_level(settings.log_level);
  for (const std::string& notice : parsed->notices) {
    log_info("{}", notice);
  }
  command.run(settings);
  return Ok{};
}

Status dispatch(std::span<const std::string_view> words) {
  const std::string_view first = words.empty() ? "help" : words.front();
  if (first == "help" || asks_for_help(first)) {
    print(program_help());
  } else if (first == "version" || first == "--version") {
    print(sapwood::format("sapwood {}\n", version()));
  } else if (first == "flags") {
    print(flag_reference());
  } else {
    const Result<const Command*> command = find_command(first);
    return command ? run(**command, words.subspan(1)) : command.error();
  }
  return Ok{};
}

using Groups = std::vector<FlagGroupFactory>;

// The groups of a command that starts an engine, in the order of its help.
Groups around_engine_flags(Groups before, const Groups& after) {
  Groups all = std::move(before);
  all.insert(all.end(), {source_flags, loading_flags, device_flags, mesh_flags, cache_flags,
                         tier_flags, image_flags, scheduling_flags, speculation_flags});
  all.insert(all.end(), after.begin(), after.end());
  return all;
}

}  // namespace

std::vector<FlagGroup> Command::bind_flags(Settings& settings) const {
  std::vector<FlagGroup> bound(groups.size());
  std::ranges::transform(groups, bound.begin(), [&settings](auto make) { return make(settings); });
  return bound;
}

std::span<const Command> commands() {
  static const std::vector<Command> kCommands{
      {"serve", "MODEL [FLAGS]", "Serve a model over HTTP",
       around_engine_flags({}, {adapter_flags, peer_flags, http_flags}), run_serve},
      {"chat", "MODEL [FLAGS]", "Chat with a model in the terminal",
       around_engine_flags({chat_flags}, {}), run_chat, LogLevel::kWarning},
      {"run-batch", "MODEL -i IN.jsonl -o OUT.jsonl [FLAGS]",
       "Answer a file of requests, with no server",
       around_engine_flags({batch_flags}, {adapter_flags, http_flags}), run_batch},
      {"render",
       "MODEL [FLAGS] < REQUEST.json",
       "Print the exact prompt for a chat request",
       {source_flags},
       run_render},
      {"bench", "MODEL|--url URL [FLAGS]", "Measure throughput and latency, offline or over HTTP",
       around_engine_flags({bench_flags}, {adapter_flags, http_flags}), run_bench},
      {"plan", "MODEL [FLAGS]", "Show where a device's memory would go, without the weights",
       around_engine_flags({plan_flags}, {adapter_flags, peer_flags, http_flags}), run_plan,
       LogLevel::kWarning},
      {"tune",
       "MODEL [FLAGS]",
       "Measure which kernels run a model's experts fastest on this GPU",
       {source_flags, loading_flags, device_flags, mesh_flags, scheduling_flags},
       run_tune,
       LogLevel::kWarning},
  };
  return kCommands;
}

int run_command_line(std::span<const std::string_view> words) {
  try {
    const Status status = dispatch(words);
    if (!status) {
      print_aside(sapwood::format("sapwood: {}\n", status.error().message));
      return kBadUsage;
    }
    return 0;
  } catch (const std::exception& failure) {
    print_aside(sapwood::format("sapwood: {}\n", failure.what()));
    return kFailure;
  }
}

}  // namespace sapwood::cli
