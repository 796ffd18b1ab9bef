// The rules that need a clock or an exact order of events, which the real binary cannot be given.
#include <arpa/inet.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <deque>
#include <future>

#include "server/access.h"
#include "server/http/listener.h"
#include "server/inbox.h"
#include "server/router.h"

namespace sapwood {
namespace {

constexpr std::chrono::milliseconds kBrief{20};

class Client {
 public:
  Client(const HttpListener& listener, std::string_view bytes) {
    const sockaddr_in address{AF_INET, htons(listener.port()), {htonl(INADDR_LOOPBACK)}};
    EXPECT_EQ(connect(socket_, reinterpret_cast<const sockaddr*>(&address), sizeof address), 0);
    EXPECT_EQ(write(socket_, bytes.data(), bytes.size()), bytes.size());
  }
  ~Client() { close(socket_); }

  std::string read_until_closed() const {
    std::string received;
    std::array<char, 4096> buffer{};
    for (ssize_t bytes = 0; (bytes = read(socket_, buffer.data(), buffer.size())) > 0;) {
      received.append(buffer.data(), bytes);
    }
    return received;
  }

 private:
  int socket_ = socket(AF_INET, SOCK_STREAM, 0);
};

// Answers with a stream that always has more.
class Flood final : public HttpHandler {
 public:
  std::promise<void> started;
  std::promise<void> ended;

 private:
  class Source final : public BodySource {
   public:
    Source(Wake wake, std::promise<void>& ended) : wake_(std::move(wake)), ended_(ended) {
      wake_();
    }
    ~Source() override { ended_.set_value(); }

    bool has_heavy_work() const override { return pieces_ % 2 == 0; }
    bool produce(std::string& out) override {
      ++pieces_;
      out.append(4096, 'x');
      wake_();
      return false;
    }

   private:
    Wake wake_;
    std::promise<void>& ended_;
    int pieces_ = 0;
  };

  std::optional<HttpResponse> screen(const HttpRequest& /*request*/) override { return {}; }
  HttpResponse handle(const HttpRequest& /*request*/, const Wake& wake) override {
    started.set_value();
    return {.source = std::make_unique<Source>(wake, ended), .streamed = true};
  }
  HttpResponse refuse(int status, std::string_view /*message*/) override {
    return {.status = status};
  }
};

// Counts the turns of the event loop with a stream that wakes itself once in each, and holds the
// loop still in the first.
class TurnCounter final : public HttpHandler {
 public:
  std::promise<void> stopped;
  std::promise<void> may_go_on;
  std::atomic<int> turn_of_last_request = 0;

 private:
  struct Source final : BodySource {
    Source(TurnCounter& counter, Wake wake) : counter(counter), wake(std::move(wake)) {}
    bool has_heavy_work() const override { return false; }
    bool produce(std::string& /*out*/) override {
      if (counter.turns_++ == 0) {
        counter.stopped.set_value();
        counter.may_go_on.get_future().wait();
      }
      wake();
      return false;
    }

    TurnCounter& counter;
    Wake wake;
  };

  std::optional<HttpResponse> screen(const HttpRequest& request) override {
    turn_of_last_request = turns_;
    return request.path == "/turns" ? std::nullopt : std::optional(HttpResponse{});
  }
  HttpResponse handle(const HttpRequest& /*request*/, const Wake& wake) override {
    wake();
    return {.source = std::make_unique<Source>(*this, wake), .streamed = true};
  }
  HttpResponse refuse(int status, std::string_view /*message*/) override {
    return {.status = status};
  }

  int turns_ = 0;
};

constexpr std::string_view kRequest = "GET / HTTP/1.1\r\n\r\n";

TEST(Listener, ClosesAConnectionThatStaysIdle) {
  Flood flood;
  const auto listener = HttpListener::start("127.0.0.1", 0, flood, {.idle = kBrief});
  EXPECT_EQ(Client(*listener, "").read_until_closed(), "");
}

TEST(Listener, RefusesARequestThatStopsHalfWay) {
  Flood flood;
  const auto listener =
      HttpListener::start("127.0.0.1", 0, flood, {.headers = kBrief, .stall = kBrief});
  for (const char* start : {"GET / HT", "POST / HTTP/1.1\r\nContent-Length: 2\r\n\r\n{"}) {
    EXPECT_TRUE(Client(*listener, start).read_until_closed().starts_with("HTTP/1.1 408")) << start;
  }
}

TEST(Listener, DropsAClientThatNeverReads) {
  Flood flood;
  const auto listener = HttpListener::start("127.0.0.1", 0, flood, {.stall = kBrief});
  const Client client(*listener, kRequest);
  EXPECT_EQ(flood.ended.get_future().wait_for(std::chrono::minutes(1)), std::future_status::ready);
}

TEST(Listener, LeavesNoSourceBehind) {
  Flood flood;
  auto listener = HttpListener::start("127.0.0.1", 0, flood);
  const Client client(*listener, kRequest);
  flood.started.get_future().wait();
  listener.reset();
  EXPECT_EQ(flood.ended.get_future().wait_for(std::chrono::seconds(0)), std::future_status::ready);
}

// A turn serves every live stream, so with many of them it is long.
TEST(Listener, AcceptsAllWaitingConnectionsInOneTurn) {
  TurnCounter counter;
  const auto listener = HttpListener::start("127.0.0.1", 0, counter);
  const Client stream(*listener, "GET /turns HTTP/1.1\r\n\r\n");
  counter.stopped.get_future().wait();
  std::deque<Client> clients;
  while (clients.size() < 100) {
    clients.emplace_back(*listener, "GET / HTTP/1.0\r\n\r\n");
  }
  counter.may_go_on.set_value();
  for (const Client& client : clients) {
    EXPECT_TRUE(client.read_until_closed().starts_with("HTTP/1.1 200"));
  }
  EXPECT_LT(counter.turn_of_last_request, 10);
}

TEST(Router, AnswersUnavailableUntilTheModelIsLoaded) {
  const ServerOptions options;
  Router router(options);
  EXPECT_EQ(router.screen({.method = "GET", .path = "/health"})->status, 503);
  EXPECT_EQ(router.screen({.method = "POST", .path = "/generate"})->status, 503);
}

TEST(Access, LetsARemoteClientAdministerOnlyWithAKey) {
  const HttpRequest remote{.headers = {{"authorization", "bearer secret"}}};
  EXPECT_FALSE(check_access(Access::kUser, remote, {}));
  EXPECT_EQ(check_access(Access::kAdmin, remote, {})->status, 403);
  EXPECT_FALSE(check_access(Access::kAdmin, remote, {.api_key = "secret"}));
  EXPECT_FALSE(check_access(Access::kAdmin, remote, {.admin_api_key = "secret"}));
}

TEST(Inbox, FoldsWhatIsNotTakenAndWakesOnce) {
  int wakes = 0;
  Inbox inbox(2, /*interval_tokens=*/1, [&] { ++wakes; });
  inbox.put(1, {.tokens = {5}, .text = "a"});
  inbox.put(0, {.tokens = {6}, .text = "b", .finish = Finish{}});
  inbox.put(1, {.tokens = {7}, .text = "c"});
  EXPECT_EQ(wakes, 1);

  Inbox::Delivery delivery;
  inbox.take(delivery);
  EXPECT_EQ(delivery.indexes, (std::vector{1, 0}));
  EXPECT_EQ(delivery.chunks[0].text, "ac");
  EXPECT_FALSE(delivery.is_last);

  EXPECT_TRUE(inbox.close());
  inbox.put(1, {.finish = Finish{}});
  EXPECT_EQ(wakes, 1);
}

TEST(Inbox, HoldsAWholeReplyUntilEveryChoiceHasEnded) {
  int wakes = 0;
  Inbox inbox(2, /*interval_tokens=*/0, [&] { ++wakes; });
  inbox.put(1, {.tokens = {5}, .finish = Finish{}});
  inbox.put(0, {.tokens = {6}});
  EXPECT_EQ(wakes, 0);
  inbox.put(0, {.tokens = {7}, .finish = Finish{}});
  EXPECT_EQ(wakes, 1);

  Inbox::Delivery delivery;
  inbox.take(delivery);
  EXPECT_EQ(delivery.indexes, (std::vector{0, 1}));
  EXPECT_EQ(delivery.chunks[0].tokens, (std::vector{6, 7}));
  EXPECT_TRUE(delivery.is_last);
}

}  // namespace
}  // namespace sapwood
