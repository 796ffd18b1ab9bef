// Runs calls that may never return. Each has a thread that nobody joins, so its caller can give up.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <type_traits>
#include <utility>

namespace sapwood {

// Safe to use from many threads.
class Errands {
 public:
  using Seconds = std::chrono::duration<double>;

  enum class Fate : uint8_t { kLost, kFound };
  // Hears that a call has been given up, and later that it has returned, if it does so while the
  // Errands live. It must not use them.
  using Report = std::function<void(Fate)>;

  Errands();
  Errands(const Errands&) = delete;
  Errands& operator=(const Errands&) = delete;
  ~Errands();

  // Gives nothing if the call outlasts `patience`. So the call must own all that it uses.
  template <class Call>
  auto run(Seconds patience, Call call, const Report& report = {}) {
    auto answer = std::make_shared<std::optional<std::invoke_result_t<Call>>>();
    const bool has_returned = wait_for(
        patience, [answer, call = std::move(call)]() mutable { *answer = call(); }, report);
    return has_returned ? std::move(*answer) : std::nullopt;
  }

  // No call, present or later, is waited for beyond this time from now.
  void hurry(Seconds grace);
  // Whether a call that was given up has yet to return.
  bool has_lost() const;

 private:
  struct Ledger;

  bool wait_for(Seconds patience, std::function<void()> call, const Report& report);

  std::shared_ptr<Ledger> ledger_;
};

}  // namespace sapwood
