// An adapter in host memory, laid out as the device will hold it.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/peft.h"
#include "layers/adaptation.h"

namespace sapwood {

// What a model takes.
struct AdapterShape {
  std::vector<Projection> projections;
  int max_rank = 0;
  DType dtype = DType::kF32;

  // An adapter's image has whole factors. A rank holds those parts that meet its own inputs and
  // outputs, so its terms are partial sums wherever its products are.
  bool is_divided() const;
  // `terms` gives the image's term for each projection here, as `terms_in` finds them.
  std::vector<std::byte> own_part_of(std::span<const std::byte> image,
                                     std::span<const int> terms) const;
  int64_t largest_image_bytes() const;  // of such a part
  // A stage has only some projections of the whole model. Throws a StartupError if it has another.
  std::vector<int> terms_in(const AdapterShape& whole) const;

  bool operator==(const AdapterShape&) const = default;
};

struct Adapter {
  Adapter() = default;
  // Reads the values. Throws a StartupError that names a module that does not fit the model.
  Adapter(const PeftAdapter& modules, const AdapterShape& shape, bool is_pinned);

  std::string identity;          // a hash of its modules' names, scales and values
  std::vector<std::byte> image;  // see LowRankTerm
  bool pinned = false;           // it is the last to leave the device
};

}  // namespace sapwood
