#include "cli/bench/http_client.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/epoll.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <span>

namespace sapwood::cli::bench {
namespace {

// Every open stream is a file descriptor, and the usual soft limit is only 1,024.
void raise_open_file_limit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) == 0) {
    limit.rlim_cur = limit.rlim_max;
    setrlimit(RLIMIT_NOFILE, &limit);
  }
}

}  // namespace

Result<Url> Url::parse(std::string_view text) {
  constexpr std::string_view kScheme = "http://";
  if (text.starts_with(kScheme)) {
    text.remove_prefix(kScheme.size());
  } else if (text.find("://") != std::string_view::npos) {
    return invalid("only http:// is supported");
  }
  while (text.ends_with('/')) {
    text.remove_suffix(1);
  }
  const std::string_view authority = text.substr(0, text.find('/'));
  const size_t colon = authority.ends_with(']') ? std::string_view::npos : authority.rfind(':');
  std::string_view host = authority.substr(0, colon);
  if (host.starts_with('[') && host.ends_with(']')) {
    host = host.substr(1, host.size() - 2);
  }
  if (host.empty()) {
    return invalid("it names no host");
  }
  return Url{
      .authority = std::string(authority),
      .host = std::string(host),
      .port = std::string(colon == std::string_view::npos ? "80" : authority.substr(colon + 1)),
      .base_path = std::string(text.substr(authority.size()))};
}

class HttpClient::Descriptor {
 public:
  explicit Descriptor(int number) : number_(number) {
    if (number < 0) {
      throw StartupError("cannot open a socket: {}", std::strerror(errno));
    }
  }
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() { ::close(number_); }

  int number() const { return number_; }

 private:
  int number_;
};

struct HttpClient::Connection {
  explicit Connection(int family) : socket(::socket(family, SOCK_STREAM | SOCK_NONBLOCK, 0)) {}

  Descriptor socket;
  std::string unsent;
  ResponseReader response;
};

HttpClient::HttpClient(const std::string& url, const std::string& api_key)
    : epoll_(std::make_unique<Descriptor>(epoll_create1(0))) {
  const Result<Url> parsed = Url::parse(url);
  if (!parsed) {
    throw StartupError("--url {}: {}", url, parsed.error().message);
  }
  url_ = *parsed;
  headers_ = sapwood::format("Host: {}\r\nConnection: close\r\nContent-Type: application/json\r\n",
                             url_.authority);
  if (!api_key.empty()) {
    headers_ += sapwood::format("Authorization: Bearer {}\r\n", api_key);
  }
  raise_open_file_limit();
  find_address();
}

HttpClient::~HttpClient() = default;

void HttpClient::find_address() {
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  if (const int code = getaddrinfo(url_.host.c_str(), url_.port.c_str(), &hints, &first)) {
    fail(gai_strerror(code));
  }
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(first, freeaddrinfo);
  int failure = 0;
  for (const addrinfo* entry = first; entry != nullptr; entry = entry->ai_next) {
    const Descriptor trial(socket(entry->ai_family, SOCK_STREAM, 0));
    if (connect(trial.number(), entry->ai_addr, entry->ai_addrlen) == 0) {
      std::memcpy(&address_, entry->ai_addr, entry->ai_addrlen);
      address_bytes_ = entry->ai_addrlen;
      return;
    }
    failure = errno;
  }
  fail(std::strerror(failure));
}

void HttpClient::start(int id, std::string_view path, std::string_view body) {
  Connection& connection = *(connections_[id] = std::make_unique<Connection>(address_.ss_family));
  connection.unsent = sapwood::format("{} {}{} HTTP/1.1\r\n{}Content-Length: {}\r\n\r\n{}",
                                      body.empty() ? "GET" : "POST", url_.base_path, path, headers_,
                                      body.size(), body);
  const int socket = connection.socket.number();
  const int on = 1;
  setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
  if (connect(socket, reinterpret_cast<const sockaddr*>(&address_), address_bytes_) != 0 &&
      errno != EINPROGRESS) {
    fail(std::strerror(errno));
  }
  watch(EPOLL_CTL_ADD, id, EPOLLOUT);
  write_request(id, connection);  // a loopback connection is ready at once
}

std::vector<int> HttpClient::poll(std::chrono::steady_clock::time_point deadline) {
  const auto wait =
      std::chrono::ceil<std::chrono::milliseconds>(deadline - std::chrono::steady_clock::now());
  const auto wait_ms = static_cast<int>(std::clamp<int64_t>(wait.count(), 0, 60'000));
  std::array<epoll_event, 256> events;
  const int count = epoll_wait(epoll_->number(), events.data(), events.size(), wait_ms);
  std::vector<int> grown;
  for (const epoll_event& event : std::span(events).first(std::max(count, 0))) {
    const auto id = static_cast<int>(event.data.u32);
    Connection& connection = *connections_.at(id);
    if (connection.unsent.empty()) {
      read_response(connection);
      grown.push_back(id);
    } else {
      write_request(id, connection);
    }
  }
  return grown;
}

ResponseReader& HttpClient::response(int id) {
  return connections_.at(id)->response;
}

void HttpClient::close(int id) {
  connections_.erase(id);
}

void HttpClient::watch(int operation, int id, uint32_t events) {
  epoll_event event{.events = events, .data = {.u32 = static_cast<uint32_t>(id)}};
  if (epoll_ctl(epoll_->number(), operation, connections_.at(id)->socket.number(), &event) != 0) {
    fail(std::strerror(errno));
  }
}

void HttpClient::write_request(int id, Connection& connection) {
  std::string& unsent = connection.unsent;
  const ssize_t sent = send(connection.socket.number(), unsent.data(), unsent.size(), MSG_NOSIGNAL);
  if (sent < 0 && errno != EAGAIN) {
    fail(std::strerror(errno));
  }
  unsent.erase(0, std::max<ssize_t>(sent, 0));
  if (unsent.empty()) {
    watch(EPOLL_CTL_MOD, id, EPOLLIN);
  }
}

void HttpClient::read_response(Connection& connection) {
  std::array<char, 1 << 16> block;
  const ssize_t bytes = recv(connection.socket.number(), block.data(), block.size(), 0);
  if (bytes < 0) {
    if (errno != EAGAIN) {
      fail(std::strerror(errno));
    }
    return;
  }
  const Status status = bytes == 0 ? connection.response.feed_end()
                                   : connection.response.feed({block.data(), block.data() + bytes});
  if (!status) {
    fail(status.error().message);
  }
}

void HttpClient::fail(std::string_view reason) const {
  throw StartupError("http://{}: {}", url_.authority, reason);
}

}  // namespace sapwood::cli::bench
