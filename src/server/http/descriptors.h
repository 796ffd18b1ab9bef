// Divides the limit on open files between connections and all else that the server opens, so that
// too many clients get an answer, and take nothing from those that are being served.
#pragma once

#include <cstdint>

namespace sapwood {

class DescriptorBudget {
 public:
  // Raises the limit as far as it goes: the usual soft one is 1,024.
  DescriptorBudget();
  DescriptorBudget(const DescriptorBudget&) = delete;
  DescriptorBudget& operator=(const DescriptorBudget&) = delete;
  ~DescriptorBudget() { release_spare(); }

  // Reads the limit, which others may change, and takes back the spare descriptor if it can.
  void refresh();

  int64_t limit() const { return limit_; }
  // How many of the highest descriptors no client may keep.
  int64_t reserve() const;
  // The kernel hands out the lowest free number, so such a one means that all others are taken.
  bool is_reserved(int descriptor) const { return descriptor >= limit_ - reserve(); }

  // Makes room for one connection when the reserve is gone too. False if it has done so already.
  bool release_spare();

 private:
  int64_t limit_ = 0;
  int spare_ = -1;
};

}  // namespace sapwood
