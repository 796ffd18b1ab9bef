#include "cli/parser.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <utility>
#include <variant>

#include "cli/config_file.h"
#include "cli/foreign_flags.h"

namespace sapwood::cli {
namespace {

using Meaning = std::variant<const Flag*, const IgnoredFlags*, const RefusedFlags*>;

struct Spelling {
  std::string_view name;
  Meaning meaning;
};

std::vector<Spelling> list_spellings(std::span<const FlagGroup> groups) {
  std::vector<Spelling> spellings;
  const auto add = [&spellings](const auto& rows) {
    for (const auto& row : rows) {
      for (const std::string_view name : split_words(row.names)) {
        spellings.push_back({name, &row});
      }
    }
  };
  for (const FlagGroup& group : groups) {
    add(group.flags);
  }
  add(ignored_flags());
  add(refused_flags());
  return spellings;
}

int edit_distance(std::string_view from, std::string_view to) {
  std::vector<int> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    int diagonal = row[0]++;
    for (size_t column = 1; column < row.size(); ++column) {
      const int replaced = diagonal + (letter == to[column - 1] ? 0 : 1);
      diagonal = row[column];
      row[column] = std::min({replaced, row[column] + 1, row[column - 1] + 1});
    }
  }
  return row.back();
}

bool is_flag(std::string_view word) {
  return word.starts_with("--");
}

bool takes_value(const Flag& flag) {
  return !flag.binding.placeholder.empty();
}

bool takes_value(const IgnoredFlags& row) {
  return row.arity != Arity::kNone;
}

bool takes_value(const RefusedFlags& row) {
  return !row.harmless_values.empty();
}

class Parser {
 public:
  Parser(std::span<const std::string_view> words, std::span<const FlagGroup> groups)
      : words_(words), spellings_(list_spellings(groups)) {}

  Result<ParsedArguments> parse() {
    while (!words_.empty()) {
      const std::string_view word = take_word();
      const bool is_short = is_short_flag(word);
      if (!is_flag(word) && !is_short) {
        parsed_.positionals.emplace_back(word);
      } else if (const Status status = parse_flag(word.substr(is_short ? 1 : 2)); !status) {
        return status.error();
      }
    }
    return parsed_;
  }

  // Whether `name` stands for a flag that takes no value.
  bool is_switch(std::string_view name) const {
    const Result<Spelling> found = find(name);
    return found && std::visit([](const auto* row) { return !takes_value(*row); }, found->meaning);
  }

 private:
  bool is_short_flag(std::string_view word) const {
    return word.size() == 2 && word[0] == '-' &&
           std::ranges::count(spellings_, word.substr(1), &Spelling::name) > 0;
  }

  std::string_view take_word() {
    const std::string_view word = words_.front();
    words_ = words_.subspan(1);
    return word;
  }

  std::optional<std::string_view> take_value() {
    if (attached_value_ || words_.empty() || is_flag(words_.front())) {
      return std::exchange(attached_value_, std::nullopt);
    }
    return take_word();
  }

  Status parse_flag(std::string_view word) {
    const size_t equals = word.find('=');
    if (equals != std::string_view::npos) {
      attached_value_ = word.substr(equals + 1);
    }
    const Result<Spelling> found = find(word.substr(0, equals));
    if (!found) {
      return found.error();
    }
    Status status = std::visit([this, &found](const auto* row) { return apply(found->name, *row); },
                               found->meaning);
    if (status && attached_value_) {
      return invalid("--{} takes no value", found->name);
    }
    return status;
  }

  // A whole name comes first, then a prefix, then a family of refused flags.
  Result<Spelling> find(std::string_view name) const {
    std::vector<Spelling> completions;
    std::optional<Spelling> family;
    std::vector<std::string_view> known;
    for (const Spelling& spelling : spellings_) {
      if (spelling.name == name) {
        return spelling;
      }
      if (!spelling.name.ends_with('*')) {
        known.push_back(spelling.name);
        if (!name.empty() && spelling.name.starts_with(name)) {
          completions.push_back(spelling);
        }
      } else if (name.starts_with(spelling.name.substr(0, spelling.name.size() - 1))) {
        family = Spelling{name, spelling.meaning};
      }
    }
    if (!completions.empty()) {
      return pick_completion(name, completions);
    }
    if (family) {
      return *family;
    }
    return invalid("unknown flag --{}; did you mean --{}?", name, nearest_name(name, known));
  }

  static Result<Spelling> pick_completion(std::string_view prefix,
                                          std::span<const Spelling> completions) {
    std::vector<std::string> names;
    bool agree = true;
    for (const Spelling& completion : completions) {
      names.push_back(sapwood::format("--{}", completion.name));
      agree = agree && completion.meaning == completions.front().meaning;
    }
    if (!agree) {
      return invalid("--{} is ambiguous: it could be {}", prefix, join(names, ", "));
    }
    return completions.front();
  }

  Status apply(std::string_view name, const Flag& flag) {
    std::optional<std::string_view> value = takes_value(flag) ? take_value() : "";
    if (!value) {
      return invalid("--{} needs a value", name);
    }
    if (flag.binding.clear) {
      flag.binding.clear();
    }
    for (; value; value = flag.binding.clear ? take_value() : std::nullopt) {
      if (const Status assigned = flag.binding.assign(*value); !assigned) {
        return invalid("--{} {}", name, assigned.error().message);
      }
    }
    return Ok{};
  }

  Status apply(std::string_view name, const IgnoredFlags& row) {
    if (takes_value(row) && !take_value()) {
      return invalid("--{} needs a value", name);
    }
    for (bool more = row.arity == Arity::kMany; more;) {
      more = take_value().has_value();
    }
    parsed_.notices.push_back(sapwood::format("--{} has no effect: {}", name, row.reason));
    return Ok{};
  }

  Status apply(std::string_view name, const RefusedFlags& row) {
    const std::vector<std::string_view> harmless = split_words(row.harmless_values);
    if (harmless.empty()) {
      return invalid("--{} is refused: {} is not supported", name, row.feature);
    }
    const std::optional<std::string_view> value = take_value();
    if (!value) {
      return invalid("--{} needs a value", name);
    }
    if (std::ranges::count(harmless, *value) == 0) {
      return invalid("--{} {} is refused: {} is not supported; use {}", name, *value, row.feature,
                     harmless.front());
    }
    return Ok{};
  }

  std::span<const std::string_view> words_;         // those still to be read
  std::optional<std::string_view> attached_value_;  // of `--flag=value`, until it is taken
  std::vector<Spelling> spellings_;
  ParsedArguments parsed_;
};

Result<ParsedArguments> parse_entry(const ConfigEntry& entry, std::span<const FlagGroup> groups) {
  if (entry.name == "config") {
    return invalid("a config file cannot name another");
  }
  std::string flag = sapwood::format("--{}", entry.name);
  std::vector<std::string_view> words;
  if (entry.switch_value && Parser({}, groups).is_switch(entry.name)) {
    words.assign(*entry.switch_value ? 1 : 0, flag);
  } else if (!entry.values.empty()) {
    flag.append("=").append(entry.values.front());
    words.assign(entry.values.begin(), entry.values.end());
    words.front() = flag;
  }
  Result<ParsedArguments> parsed = Parser(words, groups).parse();
  if (parsed && !parsed->positionals.empty()) {
    return invalid("--{} takes one value, not a list", entry.name);
  }
  return parsed;
}

}  // namespace

Result<ParsedArguments> parse_arguments(std::span<const std::string_view> words,
                                        std::span<const FlagGroup> groups) {
  return Parser(words, groups).parse();
}

Result<std::vector<std::string>> apply_config_file(const std::string& path,
                                                   std::span<const FlagGroup> groups) {
  const Result<std::vector<ConfigEntry>> entries = read_config_file(path);
  if (!entries) {
    return entries.error();
  }
  std::vector<std::string> notices;
  for (const ConfigEntry& entry : *entries) {
    const Result<ParsedArguments> parsed = parse_entry(entry, groups);
    if (!parsed) {
      return invalid("{}, line {}: {}", path, entry.line, parsed.error().message);
    }
    notices.insert(notices.end(), parsed->notices.begin(), parsed->notices.end());
  }
  return notices;
}

std::string_view nearest_name(std::string_view word, std::span<const std::string_view> names) {
  return std::ranges::min(names, {},
                          [word](std::string_view name) { return edit_distance(word, name); });
}

}  // namespace sapwood::cli
