#include "server/http/listener.h"

#include <boost/asio/post.hpp>

#include <algorithm>
#include <deque>
#include <thread>

#include "base/error.h"
#include "base/log.h"
#include "server/http/connection.h"
#include "server/http/descriptors.h"

namespace sapwood {
namespace net {
namespace {

constexpr int kAcceptBacklog = 65535;  // the kernel lowers it to net.core.somaxconn
constexpr int kMaxAcceptsPerTurn = 1024;
constexpr auto kAcceptRetryDelay = std::chrono::milliseconds(100);
constexpr auto kWarningInterval = std::chrono::seconds(10);

class AsioListener final : public HttpListener {
 public:
  AsioListener(const std::string& host, int port, HttpHandler& handler, HttpTimeouts timeouts)
      : loop_{.handler = handler, .timeouts = timeouts} {
    listen(host, port);
    accept();
    thread_ = std::thread([this] {
      pthread_setname_np(pthread_self(), "http");
      loop_.io.run();
    });
  }

  // The I/O thread runs out of work once the sockets are closed and the workers have reported back.
  ~AsioListener() override {
    asio::post(loop_.io, [this] {
      acceptor_.close();
      for (const std::shared_ptr<Connection>& connection : std::exchange(loop_.connections, {})) {
        connection->close();
      }
    });
    thread_.join();
    loop_.workers.join();
  }

  int port() const override { return port_; }

  void when_idle(std::function<void()> callback) override {
    asio::post(loop_.io, [this, callback = std::move(callback)]() mutable {
      loop_.on_idle = std::move(callback);
      loop_.report_if_idle();
    });
  }

 private:
  void listen(const std::string& host, int port) {
    try {
      const auto found = Tcp::resolver(loop_.io).resolve(host, std::to_string(port));
      // "localhost" has both kinds of address, and clients that try only one try IPv4.
      const auto ipv4 = std::find_if(found.begin(), found.end(), [](const auto& entry) {
        return entry.endpoint().address().is_v4();
      });
      const Tcp::endpoint endpoint = *(ipv4 != found.end() ? ipv4 : found.begin());
      acceptor_.open(endpoint.protocol());
      acceptor_.set_option(Socket::reuse_address(true));
      acceptor_.bind(endpoint);
      acceptor_.listen(kAcceptBacklog);
      acceptor_.non_blocking(true);
      port_ = acceptor_.local_endpoint().port();
    } catch (const boost::system::system_error& error) {
      throw StartupError("cannot listen on {} port {}: {}; change --host or --port", host, port,
                         error.code().message());
    }
  }

  void accept() {
    if (!acceptor_.is_open()) {
      return;
    }
    acceptor_.async_wait(Socket::wait_read, [this](error_code /*closed*/) {
      if (!acceptor_.is_open()) {
        return;
      }
      if (const error_code error = accept_waiting()) {
        warn(sapwood::format("cannot accept a connection: {}", error.message()));
        retry_timer_.expires_after(kAcceptRetryDelay);
        retry_timer_.async_wait([this](error_code /*cancelled*/) { accept(); });
      } else {
        accept();
      }
    });
  }

  // A turn of the loop serves every live stream, so one connection a turn would leave a burst
  // waiting for seconds. Only the first is known to wait, so a later error is left for the next.
  error_code accept_waiting() {
    descriptors_.refresh();
    for (int accepted = 0; accepted < kMaxAcceptsPerTurn; ++accepted) {
      error_code error;
      Socket socket = acceptor_.accept(error);
      const bool is_full = error == asio::error::no_descriptors ||
                           error == boost::system::errc::too_many_files_open_in_system;
      if (is_full && accepted == 0 && (descriptors_.release_spare() || drop_oldest_refused())) {
        socket = acceptor_.accept(error);
      }
      if (error) {
        return accepted > 0 || error == asio::error::would_block ? error_code() : error;
      }
      const bool is_refused = is_full || descriptors_.is_reserved(socket.native_handle());
      const std::shared_ptr<Connection> connection = Connection::start(loop_, std::move(socket));
      if (is_refused) {
        refuse(connection);
      }
    }
    return {};
  }

  // Its client gets time to read why, unless too many others come after it.
  void refuse(const std::shared_ptr<Connection>& connection) {
    const std::string reason = sapwood::format(
        "the server has too many connections for its limit of {} open files; close some, or raise "
        "the limit (ulimit -n, or LimitNOFILE under systemd)",
        descriptors_.limit());
    warn(reason);
    connection->turn_away(reason);
    if (std::ssize(refused_) > descriptors_.reserve() / 4) {
      drop_oldest_refused();
    }
    refused_.push_back(connection);
  }

  bool drop_oldest_refused() {
    if (refused_.empty()) {
      return false;
    }
    if (const std::shared_ptr<Connection> oldest = refused_.front().lock()) {
      oldest->close();
    }
    refused_.pop_front();
    return true;
  }

  void warn(std::string_view message) {
    if (Clock::now() >= next_warning_) {
      next_warning_ = Clock::now() + kWarningInterval;
      log_warning("{}", message);
    }
  }

  DescriptorBudget descriptors_;
  Loop loop_;
  asio::basic_socket_acceptor<Tcp, Executor> acceptor_{loop_.io};
  Timer retry_timer_{loop_.io};
  std::deque<std::weak_ptr<Connection>> refused_;
  Clock::time_point next_warning_;
  int port_ = 0;
  std::thread thread_;
};

}  // namespace
}  // namespace net

std::unique_ptr<HttpListener> HttpListener::start(const std::string& host, int port,
                                                  HttpHandler& handler, HttpTimeouts timeouts) {
  return std::make_unique<net::AsioListener>(host, port, handler, timeouts);
}

}  // namespace sapwood
