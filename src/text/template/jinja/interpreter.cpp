#include "text/template/jinja/interpreter.h"

#include <algorithm>

#include "text/template/jinja/error.h"
#include "text/template/jinja/evaluate.h"
#include "text/template/jinja/loop.h"
#include "text/template/jinja/printing.h"

namespace sapwood::jinja {
namespace {

using enum Statement::Type;

// How a block ended.
enum class Flow { kNormal, kBreak, kContinue };

// Gives the parameters of a macro or call block their values in `scope`.
void bind_parameters(const Statement& macro, const Arguments& arguments, Scope& scope) {
  const auto parameters = std::span(macro.expressions).subspan(1);
  const Items& positional = arguments.positional;
  const size_t by_position = std::min(positional.size(), parameters.size());
  if (macro.takes_varargs) {
    scope.set("varargs", Value::tuple({positional.begin() + by_position, positional.end()}));
  } else if (positional.size() > parameters.size()) {
    fail("{}() takes at most {} arguments", arguments.callee, parameters.size());
  }
  if (macro.takes_caller) {
    const Value* caller = arguments.keywords.find("caller");
    scope.set("caller", caller != nullptr ? *caller : Value::undefined("caller"));
  }
  Members extra;
  for (size_t index = 0; index < arguments.keywords.keys.size(); ++index) {
    const Value& key = arguments.keywords.keys[index];
    const auto is_named = [&](const Expression& open) { return equal(open.constant, key); };
    if (std::ranges::none_of(parameters.subspan(by_position), is_named) &&
        !(macro.takes_caller && key.text() == "caller")) {
      extra.set(key, arguments.keywords.values[index]);
    }
  }
  if (macro.takes_kwargs) {
    scope.set("kwargs", std::move(extra));
  } else if (!extra.keys.empty()) {
    fail("{}() got an unexpected argument '{}'", arguments.callee, extra.keys[0].text());
  }
  std::vector<const Expression*> defaulted;
  for (size_t index = 0; index < parameters.size(); ++index) {
    const Expression& parameter = parameters[index];
    const Value* given =
        index < by_position ? &positional[index] : arguments.keywords.find(parameter.constant);
    scope.set(parameter.name(), given != nullptr ? *given : Value::undefined(parameter.constant));
    if (given == nullptr && !parameter.operands.empty()) {
      defaulted.push_back(&parameter);
    }
  }
  // Defaults come last, because they may read the other parameters.
  for (const Expression* parameter : defaulted) {
    scope.set(parameter->name(), evaluate(parameter->operands[0], scope));
  }
}

class Interpreter {
 public:
  Flow run(const Block& block, Scope& scope) {
    for (const Statement& statement : block) {
      try {
        const Nesting nesting;
        if (const Flow flow = run(statement, scope); flow != Flow::kNormal) {
          return flow;
        }
      } catch (TemplateError& error) {
        error.line = error.line != 0 ? error.line : statement.line;
        throw;
      }
    }
    return Flow::kNormal;
  }

  // Macros and capturing blocks write here too, and take their text back afterwards. One limit
  // thus covers all text under way.
  std::string out;

 private:
  Flow run(const Statement& statement, Scope& scope) {
    switch (statement.type) {
      case kOutput:
        write(evaluate(statement.expressions[0], scope));
        return Flow::kNormal;
      case kIf:
        return run_condition(statement, scope);
      case kFor:
        return run_loop(statement, evaluate(statement.expressions[1], scope), scope, 1);
      case kSet:
      case kFilter:
        return run_set_or_filter(statement, scope);
      case kWith:
        return run_with(statement, scope);
      case kMacro:
        scope.assign(statement.expressions[0], make_macro(statement, scope));
        return Flow::kNormal;
      case kCall: {
        const Value caller = make_macro(statement, scope);
        write(evaluate_call(statement.expressions[0], scope, &caller));
        return Flow::kNormal;
      }
      case kBreak:
        return Flow::kBreak;
      case kContinue:
        return Flow::kContinue;
    }
    SAPWOOD_UNREACHABLE();
  }

  void write(const Value& value) { append_text(out, to_text(value).text()); }

  Value take_output_from(size_t start) {
    Value text = out.substr(start);
    out.resize(start);
    return text;
  }

  Flow run_condition(const Statement& statement, Scope& scope) {
    for (size_t branch = 0; branch < statement.blocks.size(); ++branch) {
      if (branch == statement.expressions.size() ||
          evaluate(statement.expressions[branch], scope).is_true()) {
        return run(statement.blocks[branch], scope);
      }
    }
    return Flow::kNormal;
  }

  Flow run_set_or_filter(const Statement& statement, Scope& scope) {
    std::shared_ptr<Scope> inner;
    if (!statement.blocks.empty()) {
      inner = scope.make_inner();
      const size_t start = out.size();
      const Flow flow = run(statement.blocks[0], *inner);
      inner->set(kBodyName, take_output_from(start));
      if (flow != Flow::kNormal) {
        return flow;
      }
    }
    const Value value = evaluate(statement.expressions.back(), inner ? *inner : scope);
    if (statement.type == kSet) {
      scope.assign(statement.expressions[0], value);
    } else {
      write(value);
    }
    return Flow::kNormal;
  }

  Flow run_with(const Statement& statement, Scope& scope) {
    const auto inner = scope.make_inner();
    for (size_t index = 0; index < statement.expressions.size(); index += 2) {
      inner->assign(statement.expressions[index],
                    evaluate(statement.expressions[index + 1], scope));
    }
    return run(statement.blocks[0], *inner);
  }

  Value make_macro(const Statement& statement, Scope& scope) {
    return make_function(
        [this, &statement, home = scope.shared_from_this()](const Arguments& arguments) {
          const auto inner = home->make_inner();
          bind_parameters(statement, arguments, *inner);
          const size_t start = out.size();
          run(statement.blocks[0], *inner);
          return take_output_from(start);
        });
  }

  Loop& make_loop(const Statement& statement, const Value& iterable, Scope& scope, int depth) {
    Loop::Condition condition;
    if (statement.expressions.size() > 2) {
      condition = [&statement, home = scope.shared_from_this()](const Value& item) {
        const auto inner = home->make_inner();
        inner->assign(statement.expressions[0], item);
        return evaluate(statement.expressions[2], *inner).is_true();
      };
    }
    Loop::Recursion recursion;
    if (statement.is_recursive) {
      recursion = [this, &statement, home = scope.shared_from_this(), depth](const Value& nested) {
        const size_t start = out.size();
        run_loop(statement, nested, *home, depth + 1);
        return take_output_from(start);
      };
    }
    return Heap::make<Loop>(iterate(iterable), std::move(condition), std::move(recursion), depth);
  }

  Flow run_loop(const Statement& statement, const Value& iterable, Scope& scope, int depth) {
    Loop& loop = make_loop(statement, iterable, scope, depth);
    // Jinja runs the `else` block unless some turn reaches the end of the body.
    bool completed_a_turn = false;
    while (const std::optional<Value> item = loop.advance()) {
      spend_steps(1);
      const auto inner = scope.make_inner();
      inner->set("loop", Value(loop));
      inner->assign(statement.expressions[0], *item);
      const Flow flow = run(statement.blocks[0], *inner);
      if (flow == Flow::kBreak) {
        break;
      }
      completed_a_turn |= flow == Flow::kNormal;
    }
    loop.finish();
    const bool runs_else = !completed_a_turn && statement.blocks.size() > 1;
    return runs_else ? run(statement.blocks[1], *scope.make_inner()) : Flow::kNormal;
  }
};

}  // namespace

std::string render(const Block& program, const Json& variables, const Limits& limits) {
  Budget budget(limits);
  Heap heap;
  Interpreter interpreter;
  interpreter.run(program, *std::make_shared<Scope>(Value::from_json(variables)));
  return std::move(interpreter.out);
}

}  // namespace sapwood::jinja
