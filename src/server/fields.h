// Reads the fields of a request's JSON, checking each one's type and range.
#pragma once

#include <functional>
#include <initializer_list>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "base/id.h"
#include "base/json.h"

namespace sapwood {

// The items of a field that takes one input or a list of them.
inline std::span<const Json> inputs_of(const Json& value, bool is_list) {
  return is_list ? std::span(value.as_array()) : std::span(&value, 1);
}

// Null means absent. A bad field also reads as absent, and the first one is kept in `error`, so
// that a route reads straight through and asks once. Names must outlive the reader.
class Fields {
 public:
  static constexpr int64_t kLowest = std::numeric_limits<int64_t>::min();
  static constexpr int64_t kHighest = std::numeric_limits<int64_t>::max();
  static constexpr size_t kAnySize = std::numeric_limits<size_t>::max();

  Fields(const Json& object, std::optional<Error>& error) : object_(&object), error_(&error) {}

  // The fields of a nested object, which has none if it is absent.
  Fields child(std::string_view name);

  // Visits the objects of an optional list, until a field is found wrong.
  void for_each(std::string_view name, const std::function<void(Fields&)>& visit);

  // The view of one item of a batch, in which a list holds one value for each item.
  Fields item(size_t index, size_t count) const;

  const Json& get(std::string_view name);
  bool has(std::string_view name) { return !get(name).is_null(); }

  std::optional<bool> flag(std::string_view name);
  std::optional<int64_t> integer(std::string_view name, int64_t lowest, int64_t highest = kHighest);
  std::optional<double> number(std::string_view name, double lowest, double highest);
  std::optional<std::string> text(std::string_view name, size_t max_bytes);
  std::string required_text(std::string_view name, size_t max_bytes = kAnySize);
  std::string one_of(std::string_view name, std::initializer_list<std::string_view> choices);
  std::optional<std::string> optional_one_of(std::string_view name,
                                             std::initializer_list<std::string_view> choices);
  // One string, or a list of them.
  std::vector<std::string> texts(std::string_view name, size_t max_count, size_t max_bytes);
  // `list` is the field `name`, or a part of it.
  std::vector<TokenId> tokens(std::string_view name, const Json& list, int vocabulary);

  // For features that Sapwood lacks: each of these must be absent, empty, zero or false.
  void refuse(std::initializer_list<std::string_view> names);
  void accept(std::string_view name) { known_.push_back(name); }
  // Fails on a member that nothing has read or accepted.
  void refuse_unknown();

  // Records "`name` `problem`".
  void fail(std::string_view name, std::string_view problem);
  void fail(Error error);
  bool failed() const { return error_->has_value(); }
  const Error& error() const { return **error_; }

 private:
  // Fails unless `value` is null or `matches`.
  bool expect(std::string_view name, const Json& value, bool matches, std::string_view wanted);
  std::optional<std::string> text_of(std::string_view name, const Json& value, size_t max_bytes);

  const Json* object_;
  std::optional<Error>* error_;
  std::string prefix_;  // "sampling_params."
  size_t item_index_ = 0;
  size_t item_count_ = 0;  // 0: not an item of a batch
  std::vector<std::string_view> known_;
};

}  // namespace sapwood
