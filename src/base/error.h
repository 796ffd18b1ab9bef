// The two kinds of failure that are not bugs: a bad request is a returned value, and a bad
// checkpoint or flag throws at start-up.
#pragma once

#include <stdexcept>
#include <string>
#include <utility>
#include <variant>

#include "base/check.h"
#include "base/strings.h"

namespace sapwood {

// Ends start-up. The message names the culprit and, where it can, what to change.
class StartupError : public std::runtime_error {
 public:
  template <class... Arguments>
  explicit StartupError(fmt::format_string<Arguments...> pattern, Arguments&&... arguments)
      : std::runtime_error(sapwood::format(pattern, std::forward<Arguments>(arguments)...)) {}
};

enum class ErrorKind { kInvalid, kNotFound, kUnavailable };

struct Error {
  std::string message;
  std::string param;  // the request field at fault, if there is one
  ErrorKind kind = ErrorKind::kInvalid;
};

template <class... Arguments>
Error invalid(fmt::format_string<Arguments...> pattern, Arguments&&... arguments) {
  return {.message = sapwood::format(pattern, std::forward<Arguments>(arguments)...)};
}

// A value, or the error that its client should see.
template <class T>
class [[nodiscard]] Result {
 public:
  Result(T value) : state_(std::move(value)) {}
  Result(Error error) : state_(std::move(error)) {}

  explicit operator bool() const { return state_.index() == 0; }

  T& operator*() & { return *held(std::get_if<0>(&state_)); }
  const T& operator*() const& { return *held(std::get_if<0>(&state_)); }
  T&& operator*() && { return std::move(**this); }
  T* operator->() { return &**this; }
  const T* operator->() const { return &**this; }
  const Error& error() const { return *held(std::get_if<1>(&state_)); }

 private:
  static auto* held(auto* alternative) {
    SAPWOOD_CHECK(alternative != nullptr);
    return alternative;
  }

  std::variant<T, Error> state_;
};

// A result with no value: `return Ok{};`
struct Ok {};
using Status = Result<Ok>;

}  // namespace sapwood
