#include "text/template/jinja/scope.h"

#include "text/template/jinja/builtins.h"
#include "text/template/jinja/error.h"

namespace sapwood::jinja {
namespace {

constexpr size_t kVariablesPerStep = 16;

}  // namespace

Value Scope::find(const Value& name) const {
  const std::string_view wanted = name.text();
  spend_steps(variables_.size() / kVariablesPerStep);
  for (const auto& [key, value] : variables_) {
    if (key == wanted) {
      return value;
    }
  }
  if (outer_) {
    return outer_->find(name);
  }
  if (const Value* input = inputs_.members().find(name)) {
    return *input;
  }
  if (const Builtin* global = find_global(wanted)) {
    return make_function(
        [global](const Arguments& arguments) { return global->call(Value(), arguments); });
  }
  return Value::undefined(name);
}

void Scope::set(std::string_view name, Value value) {
  spend_steps(variables_.size() / kVariablesPerStep);
  for (auto& [key, held] : variables_) {
    if (key == name) {
      held = std::move(value);
      return;
    }
  }
  variables_.emplace_back(name, std::move(value));
}

void Scope::assign(const Expression& target, const Value& value) {
  if (target.type == Expression::Type::kName) {
    return set(target.name(), value);
  }
  if (target.type == Expression::Type::kAttribute) {
    const Expression& owner = target.operands[0];
    Namespace* space = as_namespace(find(owner.constant));
    if (space == nullptr) {
      fail("cannot set '{}' on '{}', which is not a namespace", target.name(), owner.name());
    }
    return space->set(target.constant, value);
  }
  const Value parts = iterate(value);
  if (parts.items().size() != target.operands.size()) {
    fail("cannot unpack {} values into {} names", parts.items().size(), target.operands.size());
  }
  for (size_t index = 0; index < target.operands.size(); ++index) {
    assign(target.operands[index], parts.items()[index]);
  }
}

}  // namespace sapwood::jinja
