// The only statement of what a model caches and how many bytes that takes. Pools, budgets and the
// scheduler read it; none of them sees the model's config, or the inside of a page.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace sapwood {

// Which pages a sequence needs in order to go on.
struct Retention {
  enum class Kind : uint8_t {
    kAll,
    kWindow,    // the token at position p reads positions p - tokens + 1 to p
    kSnapshot,  // a page is one whole recurrent state, worth keeping every `tokens` positions
  };

  Kind kind = Kind::kAll;
  int tokens = 0;

  bool operator==(const Retention&) const = default;
};

// One kind of opaque bytes, such as keys, that `layers` layers each keep for every page.
struct Plane {
  std::string name;
  std::string format;  // names the codec, which alone knows the inside of a page
  int64_t page_bytes = 0;
  int layers = 0;
  // If not empty, a page is several arrays of equally many rows, each row of so many bytes.
  std::vector<int> array_row_bytes{};
};

// Planes that share one space of page ids.
struct CacheGroup {
  Retention retention;
  std::vector<Plane> planes;

  int64_t page_bytes() const {
    int64_t bytes = 0;
    for (const Plane& plane : planes) {
      bytes += plane.page_bytes * plane.layers;
    }
    return bytes;
  }
};

struct CacheLayout {
  int page_tokens = 0;  // a power of two
  std::vector<CacheGroup> groups;
  // 1 if what is cached for a position also depends on the next token, as a draft head's rows do.
  int lookahead = 0;
};

}  // namespace sapwood
