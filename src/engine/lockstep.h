// Keeps the loops of a replica's attention groups at the same number of steps.
//
// Their ranks meet in every layer, so a step of one group needs a step of each. The loop that is
// ahead wakes the others, and one with nothing to do runs an empty step. While none is ahead, all
// may sleep.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <vector>

#include "engine/mailbox.h"

namespace sapwood {

class Lockstep {
 public:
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

    // For a loop whose mailbox is closed, and that has no requests left. Closes the others, and
    // waits until they need another step from it, or have none left either.
    bool is_still_needed();

   private:
    Lockstep& all_;
    Mailbox& mailbox_;
    int64_t steps_ = 0;
    bool has_ended_ = false;
  };

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Member*> members_;
  int64_t steps_ = 0;  // of the loop that is ahead
  bool is_closed_ = false;
};

}  // namespace sapwood
