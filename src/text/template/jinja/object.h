// Values with state or behaviour (namespaces, loops, macros, functions), and calls to them.
#pragma once

#include <array>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "text/template/jinja/budget.h"
#include "text/template/jinja/value.h"

namespace sapwood::jinja {

struct Parameter {
  std::string_view name;
  std::optional<Value> fallback;  // without one, the argument is required
};

struct Arguments {
  // Matches the arguments to parameters, by position and by name, as Python does.
  template <size_t kCount>
  std::array<Value, kCount> bind(const Parameter (&parameters)[kCount]) const {
    std::array<Value, kCount> values;
    bind_into(parameters, values);
    return values;
  }
  void bind_into(std::span<const Parameter> parameters, std::span<Value> values) const;
  void expect_none() const { bind_into({}, {}); }

  std::string_view callee;  // for messages
  Items positional;
  Members keywords;
};

class Object {
 public:
  virtual ~Object() = default;

  virtual const char* type_name() const = 0;
  virtual std::optional<Value> attribute(const Value& name);
  virtual bool is_callable() const { return false; }
  virtual Value call(const Arguments& arguments);

 private:
  MemoryCharge charge_{256};
};

// Owns the objects of the render on its thread. Objects may refer to each other in cycles and in
// long chains, so values only point at them, and they all die together.
class Heap {
 public:
  Heap();
  Heap(const Heap&) = delete;
  ~Heap();

  template <class T, class... Parts>
  static T& make(Parts&&... parts) {
    return static_cast<T&>(adopt(std::make_unique<T>(std::forward<Parts>(parts)...)));
  }

 private:
  static Object& adopt(std::unique_ptr<Object> object);

  std::vector<std::unique_ptr<Object>> objects_;
};

using Callback = std::function<Value(const Arguments&)>;

Value make_function(Callback callback);

// The one thing that a template can change: `{% set ns.name = value %}`.
class Namespace : public Object {
 public:
  explicit Namespace(const Members& members);

  const char* type_name() const override { return "Namespace"; }
  std::optional<Value> attribute(const Value& name) override;
  void set(const Value& name, const Value& value);
  const Members& members() const { return members_; }

 private:
  MemoryCharge members_charge_;
  Members members_;
};

// Null unless `value` is a namespace.
Namespace* as_namespace(const Value& value);

}  // namespace sapwood::jinja
