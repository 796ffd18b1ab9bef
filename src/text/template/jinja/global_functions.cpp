// The functions that every template sees: Jinja's own, and the two that transformers adds.
#include <ctime>
#include <utility>

#include "text/template/jinja/builtins.h"
#include "text/template/jinja/error.h"
#include "text/template/jinja/operators.h"
#include "text/template/jinja/printing.h"

namespace sapwood::jinja {
namespace {

constexpr size_t kMaxRangeItems = 100'000;  // as in Jinja's sandbox

Value range(const Value& /*self*/, const Arguments& arguments) {
  const auto [first, second, third] = arguments.bind({{"start"}, {"stop", Value()}, {"step", 1}});
  const bool from_zero = arguments.positional.size() == 1;
  const int64_t start = from_zero ? 0 : first.integer();
  const int64_t stop = (from_zero ? first : second).integer();
  const int64_t step = third.integer();
  if (step == 0) {
    fail("the step of a range cannot be zero");
  }
  Items items;
  for (int64_t at = start; step > 0 ? at < stop : at > stop; at = add(at, step).integer()) {
    if (items.size() == kMaxRangeItems) {
      throw TemplateError(TemplateError::Cause::kLimit,
                          format("a range exceeds the limit of {} items", kMaxRangeItems));
    }
    items.emplace_back(at);
  }
  return Value::sequence(Kind::kRange, std::move(items),
                         step == 1 ? format("range({}, {})", start, stop)
                                   : format("range({}, {}, {})", start, stop, step));
}

// Python's dict(): an optional mapping or list of pairs, then the named arguments.
Members gather_members(const Arguments& arguments) {
  if (arguments.positional.size() > 1) {
    fail("{}() takes at most one positional argument", arguments.callee);
  }
  Members members;
  for (const Value& source : arguments.positional) {
    source.require_defined();
    for (const Value& item : source.is(Kind::kDict) ? Value(pairs_of(source)) : iterate(source)) {
      const Value pair = iterate(item);
      if (length(pair) != 2) {
        fail("{}() needs pairs of a key and a value", arguments.callee);
      }
      members.set(pair.items()[0], pair.items()[1]);
    }
  }
  for (size_t index = 0; index < arguments.keywords.keys.size(); ++index) {
    members.set(arguments.keywords.keys[index], arguments.keywords.values[index]);
  }
  return members;
}

Value make_dict(const Value& /*self*/, const Arguments& arguments) {
  return gather_members(arguments);
}

Value make_namespace(const Value& /*self*/, const Arguments& arguments) {
  return Value(Heap::make<Namespace>(gather_members(arguments)));
}

// A function that returns nothing at first, and the separator from then on.
Value make_joiner(const Value& /*self*/, const Arguments& arguments) {
  return make_function([separator = arguments.bind({{"sep", ", "}})[0],
                        used = false](const Arguments& call) mutable {
    call.expect_none();
    return std::exchange(used, true) ? separator : "";
  });
}

class Cycler : public Object {
 public:
  explicit Cycler(Value choices) : choices_(std::move(choices)) {}

  const char* type_name() const override { return "Cycler"; }

  std::optional<Value> attribute(const Value& name) override {
    if (name.text() == "current") {
      return at(turns_);
    }
    if (name.text() == "next") {
      return make_function([this](const Arguments&) { return at(turns_++); });
    }
    if (name.text() == "reset") {
      return make_function([this](const Arguments&) {
        turns_ = 0;
        return Value();
      });
    }
    return std::nullopt;
  }

 private:
  const Value& at(size_t turn) const { return choices_.items()[turn % choices_.items().size()]; }

  Value choices_;
  size_t turns_ = 0;
};

Value make_cycler(const Value& /*self*/, const Arguments& arguments) {
  if (arguments.positional.empty()) {
    fail("cycler() needs at least one item");
  }
  return Value(Heap::make<Cycler>(arguments.positional));
}

Value raise_exception(const Value& /*self*/, const Arguments& arguments) {
  const auto [message] = arguments.bind({{"message"}});
  throw TemplateError(TemplateError::Cause::kRaised, to_text(message).text());
}

// Python's datetime adds %f to the C library's codes, and `now()` has no zone for %z and %Z.
std::string fill_python_codes(std::string_view pattern, int64_t microseconds) {
  std::string filled;
  while (!pattern.empty()) {
    const std::string_view piece = pattern.substr(0, pattern[0] == '%' ? 2 : 1);
    if (piece == "%f") {
      filled += format("{:06}", microseconds);
    } else if (piece != "%z" && piece != "%Z") {
      filled += piece;
    }
    pattern.remove_prefix(piece.size());
  }
  return filled;
}

Value strftime_now(const Value& /*self*/, const Arguments& arguments) {
  const auto [pattern] = arguments.bind({{"format"}});
  std::timespec now{};
  std::timespec_get(&now, TIME_UTC);
  std::tm local{};
  localtime_r(&now.tv_sec, &local);
  const size_t room = 16 * (pattern.text().size() + 16);  // no code is longer than 32 bytes
  check_text_size(room);
  spend_bytes(room);
  std::string text(room, '\0');
  const std::string codes = fill_python_codes(pattern.text(), now.tv_nsec / 1000);
  return text.substr(0, std::strftime(text.data(), room, codes.c_str(), &local));
}

constexpr Builtin kFunctions[] = {
    {"cycler", make_cycler},
    {"dict", make_dict},
    {"joiner", make_joiner},
    {"namespace", make_namespace},
    {"raise_exception", raise_exception},
    {"range", range},
    {"strftime_now", strftime_now},
};

}  // namespace

std::span<const Builtin> global_functions() {
  return kFunctions;
}

}  // namespace sapwood::jinja
