// Messages between hosts, sorted by topic, and the watch that hosts keep on each other.
//
// A rank cannot leave a step halfway, and a server cannot go on without a rank. So nothing here
// returns an error: when a host fails, those who wait go on waiting, and every process exits.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "exec/mesh/transport.h"
#include "exec/mesh/wire.h"

namespace sapwood {

// The messages of one host on one topic keep their order. One thread at a time may send them.
struct Topic {
  enum class Kind : int32_t {
    kPulse,
    kFarewell,  // with the reason, if it is a failure
    kSettings,
    kOrders,  // these three concern a crew
    kReplies,
    kResults,
    kCollective,  // these two pass between ranks of a team
    kExchange,
    kPages,  // on a lane of a crew
  };

  Kind kind = Kind::kPulse;
  int32_t from = 0;  // a crew, or a member of the team
  int32_t to = 0;
  int32_t team_stride = 0;
  int32_t team_size = 0;
  int32_t team_first = 0;

  auto operator<=>(const Topic&) const = default;
};

// Safe to use from many threads.
class Network {
 public:
  using Seconds = std::chrono::duration<double>;
  using FailureHandler = std::function<void(const std::string& reason)>;

  // A host fails if it is silent for `patience`. `on_failure` may then tell clients.
  Network(std::unique_ptr<Transport> transport, Seconds patience, FailureHandler on_failure);
  // Waits until all hosts are leaving.
  ~Network();

  int hosts() const { return static_cast<int>(hosts_.size()); }
  int index() const { return index_; }

  // Does not wait for `receive`. The host may be this one.
  void send(int host, const Topic& topic, std::span<const std::byte> message);
  Bytes receive(int host, const Topic& topic);
  // Gives nothing once that host is leaving.
  std::optional<Bytes> receive_until_farewell(int host, const Topic& topic);

  // Ends this process and all others, with status 1.
  [[noreturn]] void fail(const std::string& reason);
  bool has_failed() const { return has_failed_; }

 private:
  struct Queue {
    std::deque<Bytes> messages;
    Bytes begun;  // the frames so far of the next
    std::condition_variable changed;
  };

  struct Host {
    std::map<Topic, Queue> queues;
    int silent_looks = 0;
    bool has_left = false;
  };

  void accept(int host, Bytes frame);
  void accept_farewell(int host, const Bytes& reason);
  void notice_break(int host);
  void look_for_silence();
  static std::jthread repeat(Seconds interval, std::function<void()> work);

  const int index_;
  const Seconds patience_;
  const FailureHandler on_failure_;
  std::atomic<bool> has_failed_ = false;
  std::mutex mutex_;  // of the next
  std::vector<Host> hosts_;
  std::unique_ptr<Transport> transport_;
  std::vector<std::jthread> pulses_;  // one for each host, since a send may block
  std::jthread watch_;
};

}  // namespace sapwood
