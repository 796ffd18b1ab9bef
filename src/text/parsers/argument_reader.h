// Turns the arguments of one call into JSON while they are written.
#pragma once

#include <string>
#include <string_view>

#include "text/parsers/piece.h"

namespace sapwood {

class ArgumentReader {
 public:
  enum class Status {
    kReading,
    kWhole,
    kBroken,  // malformed, or left open by a model that has stopped; the JSON has been closed
    kCut,     // the JSON stays open, and holds all that was read
  };

  virtual ~ArgumentReader() = default;

  // Takes what it can from the front of `input`, and appends to `json`. What it leaves must be
  // offered again. Only kReading allows another call, and only Ending::kNotYet gives it.
  virtual Status read(std::string_view& input, Ending ending, std::string& json) = 0;
};

}  // namespace sapwood
