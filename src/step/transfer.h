// Pages on their way between tiers, as the scheduler asks for it and the engine answers. Transfers
// run beside the steps. The way from the host to the device is part of a step: see StepPlan.
#pragma once

#include <cstdint>
#include <vector>

#include "base/sha256.h"
#include "step/plan.h"

namespace sapwood {

// One group's page for one run of tokens. It always moves whole, with every plane.
struct TransferPage {
  int32_t group = 0;
  PageId device;      // of a backup
  PageId host;        // of all but a lookup
  int32_t index = 0;  // of a lookup: which page of its sequence this is
  Digest hash{};      // of the prefix up to the page's end
};

struct Transfer {
  enum class Kind : uint8_t {
    kBackup,   // device to host; these run in the order of their ids, and never fail
    kStore,    // host to storage
    kLookup,   // asks whether storage has the pages
    kLoad,     // storage to host
    kOffer,    // host to a decode server, once the backups taken with it or earlier are done
    kReceive,  // a prefill server to the host
  };

  TransferId id;
  Kind kind = Kind::kBackup;
  // A lookup or a load lists them by position, and may give up on all that follow a missing page of
  // a group that keeps all positions.
  std::vector<TransferPage> pages;

  // Between peers. A request has one receive, or offers up to a last one. Each may have no pages.
  RequestId request{};
  bool is_last = false;
};

// Every transfer is answered when nothing touches its pages any more. One that is stuck in a store
// is also answered before that, as abandoned: it has failed, but its pages may not be reused yet.
struct TransferResult {
  TransferId id;
  std::vector<bool> succeeded;  // for each page
  bool is_abandoned = false;
};

}  // namespace sapwood
