// What an executor shares with those who move its pages while it runs.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "format/page_cut.h"
#include "format/pool_shape.h"
#include "ops/copy_queue.h"

namespace sapwood {

class Backend;

// Lets a step begin while pages that it reads are still on their way: it waits for each layer of
// the cache only when it comes to that. Layers are numbered as in DeviceCache::layers.
class Arrivals {
 public:
  void expect(int layer, const CopyMark& mark);
  void await(int layer);
  // Must precede a graph, and any use of the cache that does not call `await`.
  void await_all();

 private:
  std::vector<const CopyMark*> marks_;
};

enum class CopyWay : uint8_t { kToHost, kToDevice };

// One rank's.
struct DeviceCache {
  struct Layer {
    int group = 0;
    int plane = 0;
    int layer = 0;
    PageCuts cuts{};
  };

  Backend* backend = nullptr;
  std::vector<std::vector<PlaneMemory>> planes;  // [groups, planes]
  std::vector<Layer> layers;                     // all of them, in the order that a step reads them
  Arrivals* arrivals = nullptr;                  // for the next step
  CacheLayout layout{};
  int stage = 0;
  // Stands in for the back end of a rank on another node, whose addresses the planes then have.
  // Steps are held by waiting for its marks, which no queue of this node can await.
  std::function<std::unique_ptr<CopyQueue>(CopyMethod, CopyWay)> open_remote_queue{};
};

inline void Arrivals::expect(int layer, const CopyMark& mark) {
  if (layer >= std::ssize(marks_)) {
    marks_.resize(layer + 1);
  }
  marks_[layer] = &mark;
}

inline void Arrivals::await(int layer) {
  if (layer < std::ssize(marks_) && marks_[layer] != nullptr) {
    marks_[layer]->hold_steps();
    marks_[layer] = nullptr;
  }
}

inline void Arrivals::await_all() {
  for (int layer = 0; layer < std::ssize(marks_); ++layer) {
    await(layer);
  }
  marks_.clear();
}

}  // namespace sapwood
