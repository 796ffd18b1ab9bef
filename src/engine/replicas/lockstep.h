// Keeps the loops of a replica's attention groups at the same number of steps.
//
// Their ranks meet in every layer, so a step of one group needs a step of each. The loop that is
// ahead wakes the others, and one with nothing to do runs an empty step. While none is ahead, all
// may sleep. They also share their weights, so they change those together or not at all.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "engine/mailbox.h"

namespace sapwood {

class Lockstep {
 public:
  enum class Muster : uint8_t { kIncomplete, kComplete, kFailed };

  explicit Lockstep(int groups) : groups_(groups) {}

  // Waits for a call from every group, on any thread, and gives all the first objection, if any.
  std::optional<std::string> vote(std::optional<std::string> objection);

  // One loop's place, for its thread.
  class Member {
   public:
    Member(Lockstep& lockstep, Mailbox& mailbox);
    Member(const Member&) = delete;
    Member& operator=(const Member&) = delete;
    ~Member();

    // Comes before each launch.
    void count_step();
    bool is_behind() const;

    // For a loop that has a chore, and starts no step of its own until that is done. It asks again
    // whenever it is woken, and until then serves the others. It fails if another loop has ended.
    Muster muster();

    // For a loop whose mailbox is closed, and that has no requests left. Closes the others, and
    // waits until they need another step from it, or have none left either.
    bool is_still_needed();

   private:
    void wake_others() const;

    Lockstep& all_;
    Mailbox& mailbox_;
    int64_t steps_ = 0;
    int64_t musters_ = 0;  // that it has come to
    bool is_mustered_ = false;
    bool has_ended_ = false;
  };

 private:
  int groups_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Member*> members_;
  int64_t steps_ = 0;  // of the loop that is ahead
  bool is_closed_ = false;

  int64_t votes_ = 0;                     // of all groups, in all polls
  std::optional<std::string> objection_;  // in the poll that is open
  std::optional<std::string> outcome_;    // of the one before
};

}  // namespace sapwood
