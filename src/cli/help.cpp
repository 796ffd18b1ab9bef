#include "cli/help.h"

#include <algorithm>

#include "cli/foreign_flags.h"

namespace sapwood::cli {
namespace {

// "--one, --two", each word between `before` and `after`.
std::string list_words(std::string_view words, std::string_view before, std::string_view after) {
  std::vector<std::string> parts;
  for (const std::string_view word : split_words(words)) {
    const bool is_short_flag = word.size() == 1 && before.ends_with("--");
    const std::string_view lead = before.substr(0, before.size() - (is_short_flag ? 1 : 0));
    parts.push_back(sapwood::format("{}{}{}", lead, word, after));
  }
  return join(parts, ", ");
}

// The help, and then the default if the variable holds one.
std::string describe(const Flag& flag) {
  const Json value = flag.binding.value ? flag.binding.value() : Json();
  if (value.is_string()) {
    return sapwood::format("{} Default: {}.", flag.help, value.as_string());
  }
  if (value.is_number()) {
    return sapwood::format("{} Default: {}.", flag.help, value.as_number());
  }
  return std::string(flag.help);
}

std::string wrap(std::string_view text) {
  constexpr std::string_view kIndent = "     ";
  constexpr size_t kColumns = 80;
  std::string lines;
  std::string line(kIndent);
  for (const std::string_view word : split_words(text)) {
    if (line.size() + 1 + word.size() > kColumns) {
      lines += line + '\n';
      line = kIndent;
    }
    line += ' ';
    line += word;
  }
  return lines + line + '\n';
}

std::string group_reference(FlagGroupFactory make_group) {
  Settings defaults;
  const FlagGroup group = make_group(defaults);
  std::vector<std::string> users;
  for (const Command& command : commands()) {
    if (std::ranges::count(command.groups, make_group) > 0) {
      users.push_back(sapwood::format("`{}`", command.name));
    }
  }
  std::string text =
      sapwood::format("\n## {}\n\nFor {}.\n\n| Flag | Value | Meaning |\n|---|---|---|\n",
                      group.title, join(users, ", "));
  for (const Flag& flag : group.flags) {
    std::string values = flag.binding.placeholder;
    std::ranges::replace(values, '|', ' ');
    text += sapwood::format("| {} | {} | {} |\n", list_words(flag.names, "`--", "`"),
                            list_words(values, "`", "`"), describe(flag));
  }
  return text;
}

std::string foreign_reference() {
  std::string text =
      "\n## SGLang flags with no effect\n\nThese are accepted with a notice in the log.\n\n"
      "| Flags | Why |\n|---|---|\n";
  for (const IgnoredFlags& row : ignored_flags()) {
    text += sapwood::format("| {} | {} |\n", list_words(row.names, "`--", "`"), row.reason);
  }
  text +=
      "\n## SGLang flags that are refused\n\nThese ask for a feature that Sapwood lacks, and end "
      "start-up by name.\n\n| Flags | Feature | Accepted values |\n|---|---|---|\n";
  for (const RefusedFlags& row : refused_flags()) {
    text += sapwood::format("| {} | {} | {} |\n", list_words(row.names, "`--", "`"), row.feature,
                            list_words(row.harmless_values, "`", "`"));
  }
  return text;
}

}  // namespace

std::string program_help() {
  std::string text = "Usage: sapwood COMMAND [ARGUMENTS]\n\nCommands:\n";
  for (const Command& command : commands()) {
    text += sapwood::format("  {:<11}{}\n", command.name, command.summary);
  }
  return text +
         "  flags      Print the reference of all flags, in Markdown\n"
         "  version    Print the version\n\n"
         "`sapwood COMMAND --help` lists a command's flags. To begin:\n"
         "  sapwood chat HuggingFaceTB/SmolLM2-360M-Instruct\n";
}

std::string command_help(const Command& command) {
  Settings defaults{.log_level = command.log_level};
  std::string text = sapwood::format("Usage: sapwood {} {}\n\n{}.\n", command.name,
                                     command.arguments, command.summary);
  for (const FlagGroup& group : command.bind_flags(defaults)) {
    text += sapwood::format("\n{}:\n", group.title);
    for (const Flag& flag : group.flags) {
      const std::string& placeholder = flag.binding.placeholder;
      text += sapwood::format("  {}{}{}\n{}", list_words(flag.names, "--", ""),
                              placeholder.empty() ? "" : " ", placeholder, wrap(describe(flag)));
    }
  }
  return text;
}

std::string flag_reference() {
  std::string text =
      "# Flags\n\n"
      "Flags are SGLang's, in their old and new spellings. `--flag=value` and any unique prefix of "
      "a name work too,\nand the last of repeated flags wins. [The command line](command-line.md) "
      "describes the commands.\n\n"
      "`sapwood flags > docs/flags.md` writes this page from the tables in `src/cli`.\n";
  std::vector<FlagGroupFactory> written;
  for (const Command& command : commands()) {
    for (const FlagGroupFactory group : command.groups) {
      if (std::ranges::count(written, group) == 0) {
        written.push_back(group);
        text += group_reference(group);
      }
    }
  }
  return text + foreign_reference();
}

}  // namespace sapwood::cli
