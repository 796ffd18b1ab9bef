// Spares large things that many steps need from travelling with each. The sender's ShelfKeeper
// decides which of a few places a thing takes on the receiver's Shelf.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "exec/mesh/wire.h"

namespace sapwood {

class ShelfKeeper {
 public:
  explicit ShelfKeeper(int places) : places_(places) {}

  template <class Thing>
  void write(wire::Writer& message, std::string_view key, const Thing& thing) {
    auto place = std::ranges::find(places_, key, &Place::key);
    const bool is_new = place == places_.end();
    place = is_new ? std::ranges::min_element(places_, {}, &Place::last_use) : place;
    *place = {std::string(key), ++uses_};
    message.write(static_cast<int32_t>(place - places_.begin()));
    message.write(is_new);
    if (is_new) {
      message.write(thing);
    }
  }

 private:
  struct Place {
    std::string key;
    int64_t last_use = 0;
  };

  std::vector<Place> places_;
  int64_t uses_ = 0;
};

template <class Thing>
class Shelf {
 public:
  std::shared_ptr<const Thing> read(wire::Reader& message) {
    std::shared_ptr<const Thing>& place = places_[message.read<int32_t>()];
    if (message.read<bool>()) {
      place = std::make_shared<const Thing>(message.read<Thing>());
    }
    return place;
  }

 private:
  std::map<int32_t, std::shared_ptr<const Thing>> places_;
};

}  // namespace sapwood
