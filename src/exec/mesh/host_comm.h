// What the links between hosts' memories share: they can read how much of a message is filled.
#pragma once

#include <algorithm>
#include <vector>

#include "ops/comm.h"

namespace sapwood {

class HostComm : public Comm {
 public:
  void exchange_filled(std::span<const Tensor> sent, std::span<const Tensor> received,
                       const int32_t* filled) final {
    std::vector<Tensor> messages(sent.begin(), sent.end());
    for (size_t member = 0; member < messages.size(); ++member) {
      messages[member].rows = std::min(messages[member].rows, std::max(filled[member], 1));
    }
    exchange(messages, received);
  }
};

}  // namespace sapwood
