// The variables that a piece of a template sees. Each turn of a loop, call of a macro and body of
// a `with`, `set` or `filter` block has a scope of its own; an `if` has none.
#pragma once

#include <memory>
#include <string_view>
#include <utility>
#include <vector>

#include "text/template/jinja/syntax.h"

namespace sapwood::jinja {

class Scope : public std::enable_shared_from_this<Scope> {
 public:
  // The outermost scope: `inputs` is the dict of the template's variables.
  explicit Scope(Value inputs) : inputs_(std::move(inputs)) {}
  explicit Scope(std::shared_ptr<Scope> outer) : outer_(std::move(outer)) {}

  // Shared, because a macro keeps the scope of its definition.
  std::shared_ptr<Scope> make_inner() { return std::make_shared<Scope>(shared_from_this()); }

  Value find(const Value& name) const;

  // `name` must outlive the scope, as the syntax tree does.
  void set(std::string_view name, Value value);
  // Unpacks tuples, and reaches into namespaces.
  void assign(const Expression& target, const Value& value);

 private:
  std::shared_ptr<Scope> outer_;
  Value inputs_;
  std::vector<std::pair<std::string_view, Value>> variables_;
};

}  // namespace sapwood::jinja
