// The engine's thread for a model that reads each text in one step. With no cache to share and no
// second step to plan for, scheduling is a queue by priority.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <unordered_map>
#include <utility>
#include <vector>

#include "engine/mailbox.h"
#include "exec/encoder_executor.h"

namespace sapwood {

struct EncoderParts {
  std::unique_ptr<EncoderExecutor> executor;
  int step_rows = 0;
  int step_tokens = 0;  // a longer text has a step to itself
  int pipeline_depth = 1;
};

// Each request gets one chunk, whose only state is its pooled vector.
class EncoderLoop {
 public:
  EncoderLoop(Mailbox& mailbox, const EncoderParts& parts) : mailbox_(mailbox), parts_(parts) {}

  // Returns once the mailbox is closed and every sink has had its chunk.
  void run();

 private:
  using Rank = std::pair<int64_t, int64_t>;  // the negated priority, then the id

  bool can_launch() const { return !waiting_.empty() && wanted_pause_ == Pause::kNone; }
  void read_mail();
  Submission take(std::map<Rank, Submission>::iterator entry);
  void abort(std::map<Rank, Submission>::iterator entry);
  void launch_step();
  void complete_step();
  void publish_load();

  Mailbox& mailbox_;
  const EncoderParts& parts_;
  std::map<Rank, Submission> waiting_;
  std::unordered_map<int64_t, Rank> ranks_;  // of those, by id
  std::deque<std::vector<Submission>> in_flight_;
  Pause wanted_pause_ = Pause::kNone;
  bool closed_ = false;
};

}  // namespace sapwood
