// An op's choice among kernels that compute the same thing, for `sapwood tune` to measure.
#pragma once

#include <string>
#include <vector>

namespace sapwood {

class Tunable {
 public:
  // Names all that the best choice depends on but the device and the token count.
  virtual std::string key() const = 0;
  // Those that can run this many tokens, the one that a cost model favors first.
  virtual std::vector<std::string> candidates(int tokens) const = 0;
  // Makes later runs use this candidate.
  virtual void force(const std::string& kernel) = 0;

 protected:
  ~Tunable() = default;
};

}  // namespace sapwood
