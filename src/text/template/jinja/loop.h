// The `loop` variable of a `for` block, which also drives that block.
#pragma once

#include <functional>
#include <optional>

#include "text/template/jinja/object.h"

namespace sapwood::jinja {

class Loop : public Object {
 public:
  using Condition = std::function<bool(const Value& item)>;
  using Recursion = std::function<Value(const Value& iterable)>;

  // Either function may be empty. The condition is asked as late as possible, because it may read
  // a namespace that the body changes.
  Loop(Value items, Condition condition, Recursion recursion, int depth);

  // The next item, if there is one.
  std::optional<Value> advance();
  // Lets go of the items, since the heap keeps this object until the render ends.
  void finish();

  const char* type_name() const override { return "LoopContext"; }
  std::optional<Value> attribute(const Value& name) override;
  bool is_callable() const override { return true; }
  Value call(const Arguments& arguments) override;

 private:
  // Whether an item at `position` passes the condition, counting only those that do.
  bool reaches(size_t position);
  Value neighbour(size_t position);
  size_t count();
  Value cycle(const Arguments& arguments) const;
  bool changed(const Arguments& arguments);

  Value items_;
  Condition condition_;
  Recursion recursion_;
  int depth_;
  size_t tested_ = 0;             // of `items_`
  std::vector<uint32_t> passed_;  // indexes into `items_`
  size_t visited_ = 0;            // of `passed_`, the current item included
  Value last_seen_;               // by `changed`
};

}  // namespace sapwood::jinja
