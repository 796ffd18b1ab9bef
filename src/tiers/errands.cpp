#include "tiers/errands.h"

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>

namespace sapwood {
namespace {

using Clock = std::chrono::steady_clock;

enum class Stage : uint8_t { kRunning, kReturned, kLost };

Clock::time_point after(Errands::Seconds time) {
  return Clock::now() + std::chrono::ceil<Clock::duration>(time);
}

}  // namespace

struct Errands::Ledger {
  std::mutex mutex;
  std::condition_variable changed;
  Clock::time_point end = Clock::time_point::max();
  int lost = 0;
  bool is_read = true;
};

Errands::Errands() : ledger_(std::make_shared<Ledger>()) {}

Errands::~Errands() {
  const std::scoped_lock lock(ledger_->mutex);
  ledger_->is_read = false;
}

void Errands::hurry(Seconds grace) {
  const std::scoped_lock lock(ledger_->mutex);
  ledger_->end = after(grace);
  ledger_->changed.notify_all();
}

bool Errands::has_lost() const {
  const std::scoped_lock lock(ledger_->mutex);
  return ledger_->lost > 0;
}

bool Errands::wait_for(Seconds patience, std::function<void()> call, const Report& report) {
  const auto stage = std::make_shared<Stage>();
  try {
    std::thread([ledger = ledger_, stage, report, call = std::move(call)]() mutable {
      std::exchange(call, {})();  // freeing what it owns is part of the call
      const std::scoped_lock lock(ledger->mutex);
      if (std::exchange(*stage, Stage::kReturned) == Stage::kLost) {
        --ledger->lost;
        if (report && ledger->is_read) {
          report(Fate::kFound);
        }
      }
      ledger->changed.notify_all();
    }).detach();
  } catch (const std::system_error&) {  // there is no thread to be had
    if (report) {
      report(Fate::kLost);
      report(Fate::kFound);
    }
    return false;
  }
  const Clock::time_point own_end = after(patience);
  std::unique_lock lock(ledger_->mutex);
  while (*stage == Stage::kRunning && Clock::now() < std::min(own_end, ledger_->end)) {
    ledger_->changed.wait_until(lock, Clock::time_point(std::min(own_end, ledger_->end)));
  }
  if (*stage == Stage::kReturned) {
    return true;
  }
  *stage = Stage::kLost;
  ++ledger_->lost;
  if (report) {
    report(Fate::kLost);
  }
  return false;
}

}  // namespace sapwood
