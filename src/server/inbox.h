// Where the engine's thread leaves a job's chunks for the connection to collect.
#pragma once

#include <mutex>
#include <vector>

#include "engine/requests/generation.h"
#include "server/http/message.h"

namespace sapwood {

// Holds one chunk for each choice, into which later ones are folded until it is taken. So a client
// that lags gets fewer and larger events, and one that stops reading costs no more memory than a
// reply that is not streamed.
class Inbox {
 public:
  struct Delivery {
    std::vector<int> indexes;
    std::vector<Chunk> chunks;  // one for each of `indexes`
    bool is_last = false;
  };

  // A choice's chunk is ready at `interval_tokens`; its first and last are ready at once. With an
  // interval of 0 nothing is ready until every choice has ended, and then all are, in order.
  Inbox(int choices, int interval_tokens, Wake wake);

  // Wakes the connection at most once between two takes.
  void put(int index, Chunk chunk);

  // Replaces the contents of `delivery`, whose storage it reuses.
  void take(Delivery& delivery);

  // How many tokens and logprobs wait to be written.
  size_t backlog() const;

  // Ends the wakes, and says whether some choice is still running.
  bool close();

 private:
  struct Slot {
    Chunk chunk;
    bool has_started = false;
    bool is_ready = false;
  };

  const size_t interval_tokens_;
  mutable std::mutex mutex_;
  Wake wake_;
  std::vector<Slot> slots_;
  std::vector<int> ready_;
  int running_;
};

}  // namespace sapwood
