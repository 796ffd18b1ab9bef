// The op that runs the bookkeeping of speculation. A back end supplies only the team of threads.
#pragma once

#include <variant>

#include "ops/op.h"
#include "ops/speculation/backlog.h"
#include "ops/speculation/drafting.h"
#include "ops/speculation/settling.h"
#include "ops/speculation/striped_paths.h"

namespace sapwood {

using SpeculationTask =
    std::variant<PlantRoots, GrowLevel, ReplayLevels, PruneTrees, WidenLogits, AddNoise,
                 LookUpNgram, AcceptPaths, CompactPaths, MailPaths, DetachRows, RepeatStep,
                 KeepStates, RecordTokens, NoteUnread, FindUnread, RecallUnread>;

class SpeculationOp : public Op {
 public:
  virtual void run(const SpeculationTask& task) const = 0;
};

}  // namespace sapwood
