// The subcommands of `sapwood`. Each throws a StartupError for what ends it early.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "cli/flag.h"
#include "cli/settings.h"

namespace sapwood::cli {

using FlagGroupFactory = FlagGroup (*)(Settings&);

struct Command {
  std::vector<FlagGroup> bind_flags(Settings& settings) const;

  std::string_view name;
  std::string_view arguments;  // for the usage line
  std::string_view summary;
  std::vector<FlagGroupFactory> groups;
  void (*run)(const Settings&);
  LogLevel log_level = LogLevel::kInfo;
};

std::span<const Command> commands();

// Takes the words after the program's name. Returns the exit status: 0, 1 for a failure, or 2 for
// a bad command line.
int run_command_line(std::span<const std::string_view> words);

void run_serve(const Settings& settings);
void run_chat(const Settings& settings);
void run_batch(const Settings& settings);
void run_render(const Settings& settings);
void run_bench(const Settings& settings);
void run_plan(const Settings& settings);
void run_tune(const Settings& settings);

}  // namespace sapwood::cli
