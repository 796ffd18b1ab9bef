#include "text/template/jinja/loop.h"

#include "text/template/jinja/error.h"

namespace sapwood::jinja {

Loop::Loop(Value items, Condition condition, Recursion recursion, int depth)
    : items_(std::move(items)),
      condition_(std::move(condition)),
      recursion_(std::move(recursion)),
      depth_(depth) {}

bool Loop::reaches(size_t position) {
  while (passed_.size() <= position && tested_ < items_.items().size()) {
    const size_t index = tested_++;
    if (!condition_ || condition_(items_.items()[index])) {
      passed_.push_back(index);
    }
  }
  return position < passed_.size();
}

std::optional<Value> Loop::advance() {
  return reaches(visited_) ? std::optional(neighbour(visited_++)) : std::nullopt;
}

void Loop::finish() {
  items_ = Value();
  passed_ = std::vector<uint32_t>();
}

Value Loop::neighbour(size_t position) {
  return reaches(position) ? items_.items()[passed_[position]]
                           : Value::missing("the loop has no such item");
}

size_t Loop::count() {
  reaches(SIZE_MAX);
  return passed_.size();
}

std::optional<Value> Loop::attribute(const Value& name) {
  struct Attribute {
    std::string_view name;
    Value (*read)(Loop& loop);
  };
  static constexpr Attribute kAttributes[] = {
      {"index0", [](Loop& loop) -> Value { return loop.visited_ - 1; }},
      {"index", [](Loop& loop) -> Value { return loop.visited_; }},
      {"first", [](Loop& loop) -> Value { return loop.visited_ == 1; }},
      {"last", [](Loop& loop) -> Value { return !loop.reaches(loop.visited_); }},
      {"length", [](Loop& loop) -> Value { return loop.count(); }},
      {"revindex0", [](Loop& loop) -> Value { return loop.count() - loop.visited_; }},
      {"revindex", [](Loop& loop) -> Value { return loop.count() - loop.visited_ + 1; }},
      {"depth0", [](Loop& loop) -> Value { return loop.depth_ - 1; }},
      {"depth", [](Loop& loop) -> Value { return loop.depth_; }},
      {"nextitem", [](Loop& loop) { return loop.neighbour(loop.visited_); }},
      {"previtem",
       [](Loop& loop) {
         return loop.visited_ > 1 ? loop.neighbour(loop.visited_ - 2)
                                  : Value::missing("there is no previous item");
       }},
      {"cycle", [](Loop& loop) { return make_function(std::bind_front(&Loop::cycle, &loop)); }},
      {"changed", [](Loop& loop) { return make_function(std::bind_front(&Loop::changed, &loop)); }},
  };
  if (items_.is(Kind::kNone)) {
    fail("reading 'loop' after its loop has ended is not supported");
  }
  for (const Attribute& attribute : kAttributes) {
    if (attribute.name == name.text()) {
      return attribute.read(*this);
    }
  }
  return std::nullopt;
}

Value Loop::cycle(const Arguments& arguments) const {
  if (arguments.positional.empty()) {
    fail("cycle() needs at least one item");
  }
  return arguments.positional[(visited_ - 1) % arguments.positional.size()];
}

bool Loop::changed(const Arguments& arguments) {
  const Value before = last_seen_;
  last_seen_ = arguments.positional;
  return !equal(before, last_seen_);
}

Value Loop::call(const Arguments& arguments) {
  if (!recursion_) {
    fail("only a loop that is marked 'recursive' can be called");
  }
  return recursion_(arguments.bind({{"iterable"}})[0]);
}

}  // namespace sapwood::jinja
