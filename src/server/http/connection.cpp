#include "server/http/connection.h"

#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/post.hpp>
#include <netinet/tcp.h>

#include <array>

#include "base/log.h"
#include "server/http/wire.h"

namespace sapwood::net {
namespace {

constexpr int kMaxUnsentBytes = 128 << 10;  // in the kernel, before a client counts as lagging

bool is_loopback(const asio::ip::address& address) {
  if (address.is_v6() && address.to_v6().is_v4_mapped()) {
    return asio::ip::make_address_v4(asio::ip::v4_mapped, address.to_v6()).is_loopback();
  }
  return address.is_loopback();
}

// A state machine on the I/O thread: each event changes some state and calls `advance`. A read is
// pending in every phase, which is how a client that leaves is noticed at once, unless it has sent
// a full buffer of further requests ahead.
class HttpConnection final : public Connection,
                             public std::enable_shared_from_this<HttpConnection> {
 public:
  HttpConnection(Loop& loop, Socket socket)
      : loop_(loop), socket_(std::move(socket)), timer_(loop.io.get_executor()) {}

  void open() {
    error_code error;  // a socket that fails here fails its first read too
    from_loopback_ = is_loopback(socket_.remote_endpoint(error).address());
    std::ignore = socket_.set_option(Tcp::no_delay(true), error);
    std::ignore = socket_.non_blocking(true, error);
    setsockopt(socket_.native_handle(), IPPROTO_TCP, TCP_NOTSENT_LOWAT, &kMaxUnsentBytes,
               sizeof kMaxUnsentBytes);
    loop_.connections.insert(shared_from_this());
    enter(Phase::kIdle, loop_.timeouts.idle);
    receive();
  }

  void turn_away(std::string_view reason) override {
    refuse(503, reason);
    advance();
  }

  void close() override {
    response_ = {};
    error_code ignored;
    std::ignore = socket_.close(ignored);
    loop_.connections.erase(shared_from_this());
    enter(Phase::kClosed);
  }

 private:
  enum class Phase { kIdle, kHeaders, kBody, kOnWorker, kReplying, kLingering, kClosed };

  static bool is_busy(Phase phase) { return phase >= Phase::kBody && phase <= Phase::kReplying; }

  void enter(Phase phase, std::optional<std::chrono::milliseconds> timeout = {}) {
    loop_.busy_connections += static_cast<int>(is_busy(phase)) - static_cast<int>(is_busy(phase_));
    phase_ = phase;
    set_timeout(timeout);
    loop_.report_if_idle();
  }

  void set_timeout(std::optional<std::chrono::milliseconds> timeout) {
    timer_.expires_at(timeout ? Clock::now() + *timeout : Clock::time_point::max());
    if (timeout) {
      timer_.async_wait([self = shared_from_this()](error_code /*cancelled*/) {
        if (self->timer_.expiry() <= Clock::now()) {
          self->time_out();
        }
      });
    }
  }

  void time_out() {
    if (phase_ == Phase::kHeaders || phase_ == Phase::kBody) {
      refuse(408, "the request did not arrive in time");
      advance();
    } else {
      close();
    }
  }

  // Each step returns whether it has changed something.
  void advance() {
    try {
      while (send() || read_request() || continue_reply()) {
      }
    } catch (const std::bad_alloc&) {
      give_up_for_memory();
    }
    receive();
  }

  // A large body or reply may not fit. That ends its own request, and no other.
  void give_up_for_memory() {
    if (phase_ == Phase::kBody) {
      reader_.reset();
      turn_away(kOutOfMemory);
    } else {
      close();
    }
    log_error("a request was dropped: {}", kOutOfMemory);
  }

  void receive() {
    if (is_receiving_ || phase_ == Phase::kClosed || input_.size() >= kMaxHeaderBytes) {
      return;
    }
    is_receiving_ = true;
    auto on_bytes = [this, self = shared_from_this()](error_code error, size_t bytes) {
      is_receiving_ = false;
      if (error) {
        close();
        return;
      }
      if (phase_ == Phase::kBody) {
        set_timeout(loop_.timeouts.stall);
      }
      if (phase_ != Phase::kLingering) {
        input_.append(received_.data(), bytes);
      }
      advance();
    };
    socket_.async_read_some(asio::buffer(received_), std::move(on_bytes));
  }

  bool read_request() {
    if (phase_ == Phase::kIdle) {
      input_.erase(0, input_.find_first_not_of("\r\n"));
      if (input_.empty()) {
        return false;
      }
      reader_.emplace();
      reader_->request().from_loopback = from_loopback_;
      enter(Phase::kHeaders, loop_.timeouts.headers);
    }
    if (phase_ != Phase::kHeaders && phase_ != Phase::kBody) {
      return false;
    }
    switch (reader_->read(input_)) {
      case RequestReader::Event::kNeedMore:
        return false;
      case RequestReader::Event::kHeaders:
        screen();
        break;
      case RequestReader::Event::kComplete:
        request_ = std::make_shared<const HttpRequest>(std::move(reader_->request()));
        handle();
        break;
      case RequestReader::Event::kFailed:
        refuse(reader_->failure().status, reader_->failure().message);
        break;
    }
    return true;
  }

  void screen() {
    if (!reader_->limit_body(loop_.handler.max_body_bytes(reader_->request()))) {
      refuse(reader_->failure().status, reader_->failure().message);
      return;
    }
    framing_ = reader_->framing();
    if (std::optional<HttpResponse> response = loop_.handler.screen(reader_->request())) {
      framing_.keep_alive = framing_.keep_alive && !reader_->has_unread_body();
      begin_reply(std::move(*response));
      return;
    }
    if (reader_->expects_continue()) {
      output_ += kContinueResponse;
    }
    enter(Phase::kBody, loop_.timeouts.stall);
  }

  void handle() {
    const Wake wake = [&io = loop_.io, weak = weak_from_this()] {
      asio::post(io, [weak] {
        if (const std::shared_ptr<HttpConnection> self = weak.lock()) {
          self->is_woken_ = true;
          self->advance();
        }
      });
    };
    on_worker([&handler = loop_.handler, request = request_,
               wake] { return handler.handle(*request, wake); },
              [this](HttpResponse response) { begin_reply(std::move(response)); });
  }

  void refuse(int status, std::string_view message) {
    framing_ = {};
    begin_reply(loop_.handler.refuse(status, message));
  }

  // Runs `work` on a worker, and then `resume` here with its result, unless the client has left.
  template <class Work, class Resume>
  void on_worker(Work work, Resume resume) {
    enter(Phase::kOnWorker);
    asio::post(loop_.workers, [self = shared_from_this(), io = asio::make_work_guard(loop_.io),
                               work = std::move(work), resume]() mutable {
      std::optional<decltype(work())> result;
      try {
        result = work();
      } catch (const std::bad_alloc&) {
        result.reset();
      }
      asio::post(io.get_executor(),
                 [self = std::move(self), result = std::move(result), resume]() mutable {
                   if (self->phase_ != Phase::kClosed) {
                     self->resume_with(std::move(result), resume);
                   }
                 });
    });
  }

  template <class Outcome, class Resume>
  void resume_with(std::optional<Outcome> outcome, Resume& resume) {
    if (!outcome) {
      give_up_for_memory();
      return;
    }
    try {
      resume(*std::move(outcome));
    } catch (const std::bad_alloc&) {
      give_up_for_memory();
    }
    advance();
  }

  void begin_reply(HttpResponse response) {
    reader_.reset();
    response_ = std::move(response);
    if (!response_.postponed) {
      request_.reset();
    }
    if (response_.streamed || !response_.source) {
      append_response(output_, response_, framing_);
    }
    enter(Phase::kReplying, is_blocked_ ? std::optional(loop_.timeouts.stall) : std::nullopt);
  }

  bool continue_reply() {
    if (phase_ != Phase::kReplying || !output_.empty()) {
      return false;
    }
    if (!response_.source) {
      end_reply();
      return true;
    }
    if (!std::exchange(is_woken_, false)) {
      return false;
    }
    if (response_.postponed) {
      response_ = {};
      handle();
      return false;
    }
    if (!response_.source->has_heavy_work()) {
      deliver(response_.source->produce(response_.body));
      return true;
    }
    on_worker(
        [response = std::move(response_)]() mutable {
          const bool is_last = response.source->produce(response.body);
          return std::pair(std::move(response), is_last);
        },
        [this](std::pair<HttpResponse, bool> produced) {
          response_ = std::move(produced.first);
          enter(Phase::kReplying);
          deliver(produced.second);
        });
    return false;
  }

  void deliver(bool is_last) {
    if (response_.source->has_failed()) {
      close();
      return;
    }
    if (response_.streamed) {
      append_stream_piece(output_, response_.body, is_last, framing_);
      response_.body.clear();
    } else if (is_last) {
      response_.status = response_.source->status();
      append_response(output_, response_, framing_);
    }
    if (is_last) {
      response_ = {};
    }
  }

  void end_reply() {
    response_ = {};
    output_.shrink_to_fit();
    if (framing_.keep_alive) {
      enter(Phase::kIdle, loop_.timeouts.idle);
      return;
    }
    // Closing with unread input resets the connection, which can destroy the response on its way.
    error_code ignored;
    std::ignore = socket_.shutdown(Socket::shutdown_send, ignored);
    input_.clear();
    enter(Phase::kLingering, loop_.timeouts.linger);
  }

  bool send() {
    if (output_.empty() || is_blocked_ || phase_ == Phase::kClosed) {
      return false;
    }
    error_code error;
    sent_bytes_ += socket_.write_some(asio::buffer(output_) + sent_bytes_, error);
    if (error == asio::error::would_block) {
      wait_until_writable();
    } else if (error) {
      close();
    } else if (sent_bytes_ == output_.size()) {
      output_.clear();
      sent_bytes_ = 0;
    }
    return !error;
  }

  void wait_until_writable() {
    is_blocked_ = true;
    set_timeout(loop_.timeouts.stall);
    socket_.async_wait(Socket::wait_write, [this, self = shared_from_this()](error_code /*error*/) {
      is_blocked_ = false;
      if (phase_ == Phase::kReplying) {
        set_timeout({});
      }
      advance();
    });
  }

  Loop& loop_;
  Socket socket_;
  Timer timer_;
  Phase phase_ = Phase::kIdle;
  bool from_loopback_ = false;
  bool is_receiving_ = false;
  bool is_blocked_ = false;  // the socket takes no more for now
  bool is_woken_ = false;    // the response's source has more

  std::string input_;  // received, and not yet parsed
  std::optional<RequestReader> reader_;
  std::shared_ptr<const HttpRequest> request_;  // while it may be handled; shared with the worker
  ReplyFraming framing_;
  HttpResponse response_;
  std::string output_;
  size_t sent_bytes_ = 0;  // of `output_`
  std::array<char, 16 << 10> received_;
};

}  // namespace

std::shared_ptr<Connection> Connection::start(Loop& loop, Socket socket) {
  auto connection = std::make_shared<HttpConnection>(loop, std::move(socket));
  connection->open();
  return connection;
}

}  // namespace sapwood::net
