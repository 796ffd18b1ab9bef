// One client's connection, from its first byte to its close. Only the listener includes this.
#pragma once

#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/thread_pool.hpp>

#include <algorithm>
#include <thread>
#include <unordered_set>
#include <utility>

#include "server/http/listener.h"

namespace sapwood::net {

namespace asio = boost::asio;
using boost::system::error_code;
using Tcp = asio::ip::tcp;
using Executor = asio::io_context::executor_type;
using Socket = asio::basic_stream_socket<Tcp, Executor>;
using Clock = std::chrono::steady_clock;
using Timer = asio::basic_waitable_timer<Clock, asio::wait_traits<Clock>, Executor>;

struct Loop;

// Only the I/O thread may use it.
class Connection {
 public:
  // The loop keeps it until it is closed.
  static std::shared_ptr<Connection> start(Loop& loop, Socket socket);

  virtual ~Connection() = default;

  // Answers 503 without reading a request.
  virtual void turn_away(std::string_view reason) = 0;
  virtual void close() = 0;
};

// What connections share. Only the I/O thread touches the members that change.
struct Loop {
  HttpHandler& handler;
  HttpTimeouts timeouts;
  std::unordered_set<std::shared_ptr<Connection>> connections;  // the open ones
  int busy_connections = 0;
  std::function<void()> on_idle;
  asio::io_context io{1};
  asio::thread_pool workers{std::clamp(std::thread::hardware_concurrency(), 4U, 16U)};

  void report_if_idle() {
    if (busy_connections == 0 && on_idle) {
      std::exchange(on_idle, nullptr)();
    }
  }
};

}  // namespace sapwood::net
