#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <vector>

#include "backend/ref/host_copy_queue.h"

namespace sapwood {
namespace {

TEST(HostCopy, ThreadsThatShareALargeCopyMoveEachNamedPieceAndNoOther) {
  constexpr int kLayers = 4;
  constexpr int kPages = 9;
  constexpr int kPageWords = 300'001;  // so that runs end within a layer
  std::vector<int32_t> source(size_t{kLayers} * kPages * kPageWords);
  std::iota(source.begin(), source.end(), 0);
  std::vector<int32_t> target(source.size(), -1);
  std::vector<int32_t> expected = target;
  const auto plane = [](std::vector<int32_t>& words) {
    PlaneMemory memory;
    memory.data = reinterpret_cast<std::byte*>(words.data());
    memory.layers = kLayers;
    memory.page_bytes = memory.page_stride = int64_t{4} * kPageWords;
    memory.layer_stride = kPages * memory.page_stride;
    return memory;
  };
  const std::vector<PagePair> pages = {{0, 8}, {3, 1}, {4, 2}, {7, 0}, {8, 5}};
  for (const int layer : {1, 2}) {
    for (const auto& [from, to] : pages) {
      std::copy_n(plane(source).at(layer, from), 4 * kPageWords, plane(expected).at(layer, to));
    }
  }
  ref::make_copy_queue(3)->copy({plane(source), plane(target), 1, 2, pages});
  EXPECT_TRUE(target == expected);
}

}  // namespace
}  // namespace sapwood
