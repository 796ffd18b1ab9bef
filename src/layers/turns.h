// Runs the two halves of a step so that one computes while the other communicates.
//
// Model code is straight-line, so each half has a thread, and they take strict turns. Only one at a
// time uses the back end, only one at a time uses the Comm, and on every rank they do so in the
// same order. On a device, a turn only enqueues: all computing goes to the first queue, and what a
// half does while it stands aside goes to a second.
#pragma once

#include <array>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

namespace sapwood {

class Backend;

class Turns {
 public:
  using Half = std::function<void(int half)>;

  // `device` is null on the host.
  explicit Turns(Backend* device = nullptr) : device_(device), thread_([this] { serve(); }) {}
  ~Turns();

  // Calls `half(0)`, which computes first, and `half(1)`. Returns when both have. It must not
  // throw.
  void run(const Half& half);

  // For the half that computes. The other computes while this one calls `communicate`.
  void step_aside(const std::function<void()>& communicate);
  // The same half may use the Comm without giving up its turn once this returns.
  void await_comm();

 private:
  void serve();
  void finish(int half);

  Backend* device_;
  std::function<void()> rejoin_;  // of the traffic on its second queue, if there is any
  std::mutex mutex_;
  std::condition_variable changed_;
  const Half* half_ = nullptr;
  int computing_ = 0;
  bool is_communicating_ = false;  // the other half
  std::array<bool, 2> is_done_ = {true, true};
  bool is_closed_ = false;
  std::jthread thread_;  // of the second half
};

}  // namespace sapwood
