#include "exec/mesh/network.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "base/log.h"

namespace sapwood {
namespace {

// Looks are counted, and not time, so that hosts that were suspended together blame nobody.
constexpr int kLooksPerPatience = 16;
constexpr int kPulsesPerPatience = 8;

// For the other hosts and the clients to hear of a failure.
constexpr std::chrono::seconds kLastWordsTime(1);

// Ends each frame, so that a message of one frame need not move.
struct Trailer {
  Topic topic;
  int32_t is_last = 0;
};

constexpr size_t kMaxPieceBytes = Transport::kMaxFrameBytes - sizeof(Trailer);

}  // namespace

Network::Network(std::unique_ptr<Transport> transport, Seconds patience, FailureHandler on_failure)
    : index_(transport->index()),
      patience_(patience),
      on_failure_(std::move(on_failure)),
      hosts_(transport->hosts()),
      transport_(std::move(transport)) {
  transport_->listen({[this](int host, Bytes frame) { accept(host, std::move(frame)); },
                      [this](int host) { notice_break(host); }});
  for (int host = 0; host < hosts(); ++host) {
    if (host != index()) {
      pulses_.push_back(repeat(patience / kPulsesPerPatience,
                               [this, host] { send(host, {Topic::Kind::kPulse}, {}); }));
    }
  }
  watch_ = repeat(patience / kLooksPerPatience, [this] { look_for_silence(); });
}

// A farewell is the last frame on its link, so none is under way once all have come.
Network::~Network() {
  pulses_.clear();
  for (int host = 0; host < hosts(); ++host) {
    send(host, {Topic::Kind::kFarewell}, {});
  }
  for (int host = 0; host < hosts(); ++host) {
    receive_until_farewell(host, {Topic::Kind::kFarewell});
  }
}

void Network::send(int host, const Topic& topic, std::span<const std::byte> message) {
  do {
    const std::span piece = message.first(std::min(message.size(), kMaxPieceBytes));
    message = message.subspan(piece.size());
    const Trailer trailer{topic, message.empty()};
    Bytes frame(piece.size() + sizeof trailer);
    std::ranges::copy(piece, frame.begin());
    std::memcpy(&frame[piece.size()], &trailer, sizeof trailer);
    if (host == index()) {
      accept(host, std::move(frame));
    } else {
      transport_->send(host, frame);
    }
  } while (!message.empty());
}

Bytes Network::receive(int host, const Topic& topic) {
  std::optional<Bytes> message = receive_until_farewell(host, topic);
  if (!message) {
    fail(format("node {} has left while node {} needs it", host, index()));
  }
  return *std::move(message);
}

std::optional<Bytes> Network::receive_until_farewell(int host, const Topic& topic) {
  std::unique_lock lock(mutex_);
  Queue& queue = hosts_[host].queues[topic];
  queue.changed.wait(lock, [&] { return !queue.messages.empty() || hosts_[host].has_left; });
  if (queue.messages.empty()) {
    return std::nullopt;
  }
  Bytes message = std::move(queue.messages.front());
  queue.messages.pop_front();
  return message;
}

void Network::fail(const std::string& reason) {
  if (!has_failed_.exchange(true)) {
    log_error("{}; exiting", reason);
    for (int host = 0; host < hosts(); ++host) {
      if (host != index()) {
        std::thread([this, host, reason] {
          send(host, {Topic::Kind::kFarewell}, std::as_bytes(std::span(reason)));
        }).detach();
      }
    }
    std::thread(on_failure_, reason).detach();
  }
  std::this_thread::sleep_for(kLastWordsTime);
  std::_Exit(EXIT_FAILURE);  // destructors would wait for the ranks
}

void Network::accept(int host, Bytes frame) {
  Trailer trailer;
  SAPWOOD_CHECK(frame.size() >= sizeof trailer);
  std::memcpy(&trailer, &frame[frame.size() - sizeof trailer], sizeof trailer);
  frame.resize(frame.size() - sizeof trailer);
  if (trailer.topic.kind == Topic::Kind::kFarewell) {
    accept_farewell(host, frame);
    return;
  }
  std::unique_lock lock(mutex_);
  hosts_[host].silent_looks = 0;
  if (trailer.topic.kind == Topic::Kind::kPulse) {
    return;
  }
  Queue& queue = hosts_[host].queues[trailer.topic];
  if (queue.begun.empty()) {
    queue.begun = std::move(frame);
  } else {
    queue.begun.insert(queue.begun.end(), frame.begin(), frame.end());
  }
  if (trailer.is_last != 0) {
    queue.messages.push_back(std::exchange(queue.begun, {}));
    lock.unlock();
    queue.changed.notify_one();
  }
}

void Network::accept_farewell(int host, const Bytes& reason) {
  if (!reason.empty()) {
    fail({reinterpret_cast<const char*>(reason.data()), reason.size()});
  }
  const std::scoped_lock lock(mutex_);
  hosts_[host].has_left = true;
  for (auto& [topic, queue] : hosts_[host].queues) {
    queue.changed.notify_all();
  }
}

void Network::notice_break(int host) {
  std::unique_lock lock(mutex_);
  if (!hosts_[host].has_left) {
    lock.unlock();
    fail(format("node {} has died, or its link to node {} has broken", host, index()));
  }
}

void Network::look_for_silence() {
  std::unique_lock lock(mutex_);
  for (int host = 0; host < std::ssize(hosts_); ++host) {
    Host& other = hosts_[host];
    if (host != index() && !other.has_left && ++other.silent_looks >= kLooksPerPatience) {
      lock.unlock();
      fail(format("node {} has been silent for {} s (--dist-timeout)", host, patience_.count()));
    }
  }
}

std::jthread Network::repeat(Seconds interval, std::function<void()> work) {
  return std::jthread([interval, work = std::move(work)](const std::stop_token& stop) {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any sleep;
    while (!sleep.wait_for(lock, stop, interval, [&stop] { return stop.stop_requested(); })) {
      work();
    }
  });
}

}  // namespace sapwood
