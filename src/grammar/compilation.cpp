#include "grammar/compilation.h"

#include <pthread.h>

#include <optional>
#include <stdexcept>

#include "base/json.h"
#include "grammar/budget.h"
#include "grammar/schema_audit.h"

namespace sapwood {
namespace {

// XGrammar recurses along chains of rules. Only the pages that it touches are committed.
constexpr size_t kStackBytes = size_t{512} << 20;
constexpr size_t kMaxMessageBytes = 500;

// XGrammar warns of what it leaves out of a grammar, and goes on.
thread_local std::string first_omission;

// These leave the meaning as a user would expect it: oneOf as anyOf, and \q as q.
bool is_harmless(std::string_view warning) {
  return warning.starts_with("oneOf with overlapping") ||
         warning.find("Escape sequence") != std::string_view::npos;
}

void require_enforceable(const Json& schema) {
  if (const Status enforced = audit_schema(schema); !enforced) {
    throw std::runtime_error(enforced.error().message);
  }
}

// Audits each schema of a structural tag, and bounds its whitespace.
void prepare_schemas(Json& format) {
  if (format.is_array()) {
    for (Json& item : format.as_array()) {
      prepare_schemas(item);
    }
  } else if (format.find("json_schema") != nullptr) {
    require_enforceable(format["json_schema"]);
    if (format["max_whitespace_cnt"].is_null()) {
      format.set("max_whitespace_cnt", GrammarCompiler::kMaxWhitespace);
    }
  } else if (format.is_object()) {
    for (auto& [name, member] : format.as_object()) {
      prepare_schemas(member);
    }
  }
}

// Our parser has the clearer errors, and a limit on depth.
Json parse(const std::string& text) {
  Result<Json> json = Json::parse(text);
  if (!json) {
    throw std::runtime_error(json.error().message);
  }
  return *std::move(json);
}

xgrammar::CompiledGrammar compile(xgrammar::GrammarCompiler& compiler,
                                  const Constraint& constraint) {
  switch (constraint.kind) {
    case Constraint::Kind::kJsonSchema: {
      const Json schema = parse(constraint.text);
      require_enforceable(schema);
      return compiler.CompileJSONSchema(schema.dump(),
                                        /*any_whitespace=*/true, std::nullopt, std::nullopt,
                                        /*strict_mode=*/true, GrammarCompiler::kMaxWhitespace);
    }
    case Constraint::Kind::kRegex:
      return compiler.CompileRegex(constraint.text);
    case Constraint::Kind::kEbnf:
      return compiler.CompileGrammar(constraint.text);
    case Constraint::Kind::kStructuralTag: {
      Json tag = parse(constraint.text);
      prepare_schemas(tag);
      return compiler.CompileStructuralTag(tag.dump());
    }
    case Constraint::Kind::kNone:
      break;
  }
  SAPWOOD_UNREACHABLE();
}

bool run_on_large_stack(std::function<void()> work) {
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, kStackBytes);
  const auto start = [](void* function) -> void* {
    pthread_setname_np(pthread_self(), "grammar");
    (*static_cast<std::function<void()>*>(function))();
    return nullptr;
  };
  pthread_t thread{};
  const bool started = pthread_create(&thread, &attributes, start, &work) == 0;
  pthread_attr_destroy(&attributes);
  return started && pthread_join(thread, nullptr) == 0;
}

}  // namespace

Result<xgrammar::CompiledGrammar> compile_guarded(xgrammar::GrammarCompiler& compiler,
                                                  const Constraint& constraint,
                                                  const GrammarLimits& limits) {
  std::optional<xgrammar::CompiledGrammar> compiled;
  std::string problem;
  const bool has_run = run_on_large_stack([&] {
    try {
      const Budget budget(limits.compile_time, limits.compile_bytes);
      compiled = compile(compiler, constraint);
    } catch (const BudgetSpent&) {
      problem = format("it needs more than {:g} s or {}", limits.compile_time.count() / 1000.0,
                       format_bytes(limits.compile_bytes));
    } catch (const std::exception& error) {
      problem = error.what();
    }
    if (compiled && !first_omission.empty()) {
      problem = "a part of it would not be enforced: " + first_omission;
      compiled.reset();
    }
  });
  if (!has_run) {
    return Error{.message = "no thread could be started", .kind = ErrorKind::kUnavailable};
  }
  if (!compiled) {
    return invalid("{}", std::string_view(problem).substr(0, kMaxMessageBytes));
  }
  return *std::move(compiled);
}

}  // namespace sapwood

// XGrammar is built to report through these two, which keeps its source paths out of messages.
namespace xgrammar {

// NOLINTNEXTLINE(readability-identifier-naming)
[[noreturn]] void LogFatalImpl(const std::string& /*file*/, int /*line*/,
                               const std::string& message) {
  throw std::runtime_error(message);
}

// NOLINTNEXTLINE(readability-identifier-naming)
void LogMessageImpl(const std::string& /*file*/, int /*line*/, int /*level*/,
                    const std::string& message) {
  if (sapwood::first_omission.empty() && !sapwood::is_harmless(message)) {
    sapwood::first_omission = message;
  }
}

}  // namespace xgrammar
