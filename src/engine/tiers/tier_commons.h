// What the replicas of a server share between their tiers. The first to ask for a thing makes it.
#pragma once

#include <functional>
#include <memory>
#include <mutex>

#include "tiers/fingerprint.h"

namespace sapwood {

namespace peer {
class Sender;
}

class TierCommons {
 public:
  // It lives for as long as a replica holds it. Safe to use from many threads.
  template <class Thing>
  class Slot {
   public:
    std::shared_ptr<Thing> share(const std::function<std::shared_ptr<Thing>()>& make) {
      const std::scoped_lock lock(mutex_);
      std::shared_ptr<Thing> thing = thing_.lock();
      if (!thing) {
        thing_ = thing = make();
      }
      return thing;
    }

   private:
    std::mutex mutex_;
    std::weak_ptr<Thing> thing_;
  };

  Slot<WeightsDigest> weights;
  Slot<peer::Sender> sender;  // a decode server knows one port, and no replica
};

}  // namespace sapwood
