// Many HTTP requests at once on one thread, each on a connection of its own.
#pragma once

#include <sys/socket.h>

#include <chrono>
#include <memory>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "base/error.h"
#include "cli/bench/response_reader.h"

namespace sapwood::cli::bench {

struct Url {
  static Result<Url> parse(std::string_view text);

  std::string authority;  // as written: "[::1]:30000"
  std::string host;       // "::1"
  std::string port;
  std::string base_path;  // with no slash at its end
};

// Everything here throws a StartupError if the server or the network fails.
class HttpClient {
 public:
  // Resolves the host, and picks the first of its addresses that accepts a connection.
  HttpClient(const std::string& url, const std::string& api_key);
  ~HttpClient();

  // A GET if the body is empty, and else a POST. No open request may have the same `id`.
  void start(int id, std::string_view path, std::string_view body);

  // Sends and reads what it can, waiting at most until the deadline. Returns the requests whose
  // responses have grown.
  std::vector<int> poll(std::chrono::steady_clock::time_point deadline);

  ResponseReader& response(int id);
  void close(int id);

 private:
  class Descriptor;
  struct Connection;

  void find_address();
  void watch(int operation, int id, uint32_t events);
  void write_request(int id, Connection& connection);
  void read_response(Connection& connection);
  [[noreturn]] void fail(std::string_view reason) const;

  Url url_;
  std::string headers_;
  sockaddr_storage address_{};
  socklen_t address_bytes_ = 0;
  std::unique_ptr<Descriptor> epoll_;
  std::unordered_map<int, std::unique_ptr<Connection>> connections_;
};

}  // namespace sapwood::cli::bench
