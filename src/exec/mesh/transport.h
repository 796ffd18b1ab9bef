// How bytes travel between the processes of a server, which are called hosts.
#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <vector>

namespace sapwood {

class Transport {
 public:
  static constexpr size_t kMaxFrameBytes = 1 << 20;

  // Called on the transport's threads. Frames from one host come one at a time, and in order.
  struct Listener {
    std::function<void(int host, std::vector<std::byte> frame)> on_frame;
    std::function<void(int host)> on_break;  // if the transport can tell
  };

  // Ends the calls to the listener.
  virtual ~Transport() = default;

  virtual int hosts() const = 0;
  virtual int index() const = 0;  // of this one

  // Comes once, before anything is sent.
  virtual void listen(Listener listener) = 0;

  // For any thread. It may wait for the other host's listener, and says nothing if that has died.
  virtual void send(int host, std::span<const std::byte> frame) = 0;
};

}  // namespace sapwood
