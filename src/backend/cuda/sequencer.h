// Orders a back end's work beyond what one stream does: graphs, and a second stream.
#pragma once

#include <array>
#include <functional>
#include <memory>
#include <vector>

#include "backend/cuda/device.h"
#include "backend/cuda/handles.h"

namespace sapwood::cuda {

class Sequencer {
 public:
  using Work = std::function<void()>;

  explicit Sequencer(Device& device) : device_(device) {}

  const Queue& queue() const { return device_.queue(); }

  // As those of Backend.
  Work capture(const Work& enqueue);
  Work aside(const Work& enqueue);

  // From now on a capture may be cut into several graphs, by the next function.
  void allow_cuts() { allows_cuts_ = true; }
  // For work that no graph can hold. It runs at once, or else at this place of each replay.
  void between_graphs(Work work);

 private:
  static constexpr int kMaxAside = 4;

  struct SecondStream {
    Stream stream;
    cudaStream_t first = nullptr;
    Event fork;
    std::array<Event, kMaxAside> ends;  // used in turn
    size_t uses = 0;
  };

  void begin_graph() const;
  void end_graph();
  void open_second_stream();

  Device& device_;
  bool allows_cuts_ = false;
  std::vector<Work>* recording_ = nullptr;  // during a capture
  SecondStream second_;
};

}  // namespace sapwood::cuda
