#include "text/template/jinja/object.h"

#include <algorithm>

#include "text/template/jinja/error.h"

namespace sapwood::jinja {
namespace {

thread_local Heap* current = nullptr;

class Function : public Object {
 public:
  explicit Function(Callback callback) : callback_(std::move(callback)) {}

  const char* type_name() const override { return "function"; }
  bool is_callable() const override { return true; }
  Value call(const Arguments& arguments) override { return callback_(arguments); }

 private:
  Callback callback_;
};

}  // namespace

void Arguments::bind_into(std::span<const Parameter> parameters, std::span<Value> values) const {
  if (positional.size() > parameters.size()) {
    fail("{}() takes at most {} arguments, not {}", callee, parameters.size(), positional.size());
  }
  std::ranges::copy(positional, values.begin());
  const auto open = parameters.subspan(positional.size());
  for (const Value& key : keywords.keys) {
    if (std::ranges::find(open, key.text(), &Parameter::name) == open.end()) {
      fail("{}() got an unexpected argument '{}'", callee, key.text());
    }
  }
  for (size_t index = positional.size(); index < parameters.size(); ++index) {
    const auto& [name, fallback] = parameters[index];
    const Value* given = keywords.keys.empty() ? nullptr : keywords.find(name);
    if (given == nullptr && !fallback) {
      fail("{}() lacks the argument '{}'", callee, name);
    }
    values[index] = given != nullptr ? *given : *fallback;
  }
}

std::optional<Value> Object::attribute(const Value& /*name*/) {
  return std::nullopt;
}

Value Object::call(const Arguments& /*arguments*/) {
  fail("'{}' object is not callable", type_name());
}

Heap::Heap() {
  SAPWOOD_CHECK(current == nullptr);
  current = this;
}

Heap::~Heap() {
  current = nullptr;
}

Object& Heap::adopt(std::unique_ptr<Object> object) {
  SAPWOOD_CHECK(current != nullptr);
  return *current->objects_.emplace_back(std::move(object));
}

Value make_function(Callback callback) {
  return Value(Heap::make<Function>(std::move(callback)));
}

Namespace::Namespace(const Members& members)
    : members_charge_(2 * members.keys.size() * sizeof(Value)) {
  for (size_t index = 0; index < members.keys.size(); ++index) {
    set(members.keys[index], members.values[index]);
  }
}

std::optional<Value> Namespace::attribute(const Value& name) {
  const Value* found = members_.find(name);
  return found != nullptr ? std::optional(*found) : std::nullopt;
}

void Namespace::set(const Value& name, const Value& value) {
  if (name.is(Kind::kString) && name.text().starts_with('_')) {
    fail("a namespace cannot hold '{}', which starts with an underscore", name.text());
  }
  members_.set(name, value);
}

Namespace* as_namespace(const Value& value) {
  return value.is(Kind::kObject) ? dynamic_cast<Namespace*>(&value.object()) : nullptr;
}

}  // namespace sapwood::jinja
