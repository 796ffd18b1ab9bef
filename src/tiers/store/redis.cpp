// The back end for Redis and Valkey: one string for each page, in pipelines over a few connections.
// hiredis connects and parses. Commands are sent from here, straight out of the pages.
#include <hiredis/hiredis.h>
#include <poll.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <functional>
#include <mutex>

#include "tiers/store/descriptor.h"
#include "tiers/store/medium.h"
#include "tiers/store/page_format.h"
#include "tiers/store/runs.h"

namespace sapwood::store {
namespace {

// The size of a pipeline, which bounds what the server must buffer for us.
constexpr int64_t kRunBytes = 2 << 20;
constexpr int64_t kRunCommands = 512;

struct RedisOptions {
  std::string host;
  int port = 0;
  std::string socket_path;
  std::string username;
  std::string password;
  int database = 0;
  std::string key_prefix;
  int ttl_seconds = 0;
  int connections = 0;
  std::chrono::milliseconds timeout{};
};

std::string_view text_of(const redisReply& reply) {
  return {reply.str, reply.len};
}

// Commands in the server's protocol, as ranges to send.
class Pipeline {
 public:
  // `value`, if there is one, is the command's third word.
  void add(const std::vector<std::string>& words, const StorePage* value = nullptr) {
    std::string text = sapwood::format("*{}\r\n", words.size() + (value != nullptr));
    for (size_t index = 0; index < words.size(); ++index) {
      text += sapwood::format("${}\r\n{}\r\n", words[index].size(), words[index]);
      if (index == 1 && value != nullptr) {
        append(sapwood::format("{}${}\r\n", text, value->bytes()));
        ranges_.insert(ranges_.end(), value->ranges.begin(), value->ranges.end());
        text = "\r\n";
      }
    }
    append(std::move(text));
    ++commands_;
  }

  size_t commands() const { return commands_; }
  Ranges ranges() const { return ranges_; }

 private:
  void append(std::string text) {
    ranges_.push_back(std::as_writable_bytes(std::span(texts_.emplace_back(std::move(text)))));
  }

  std::deque<std::string> texts_;  // which never moves them
  std::vector<std::span<std::byte>> ranges_;
  size_t commands_ = 0;
};

using ReplySink = std::function<void(size_t command, const redisReply& reply)>;

class Connection {
 public:
  static Result<Connection> open(const RedisOptions& options) {
    const timeval timeout{.tv_sec = options.timeout.count() / 1000,
                          .tv_usec = options.timeout.count() % 1000 * 1000};
    Connection connection(options.socket_path.empty()
                              ? redisConnectWithTimeout(options.host.c_str(), options.port, timeout)
                              : redisConnectUnixWithTimeout(options.socket_path.c_str(), timeout));
    if (connection.context_->err != 0) {
      return Error{connection.context_->errstr};
    }
    Pipeline greeting;
    if (!options.username.empty()) {
      greeting.add({"AUTH", options.username, options.password});
    } else if (!options.password.empty()) {
      greeting.add({"AUTH", options.password});
    }
    if (options.database != 0) {
      greeting.add({"SELECT", std::to_string(options.database)});
    }
    greeting.add({"PING"});
    std::string refusal;
    const Status status =
        connection.run(greeting, options.timeout, [&refusal](size_t, const redisReply& reply) {
          if (reply.type == REDIS_REPLY_ERROR && refusal.empty()) {
            refusal = text_of(reply);
          }
        });
    if (!status || !refusal.empty()) {
      return refusal.empty() ? status.error() : Error{refusal};
    }
    return connection;
  }

  // An idle connection has something to read only if the server has closed it.
  bool is_closed() const {
    pollfd entry{.fd = context_->fd, .events = POLLIN};
    return poll(&entry, 1, 0) != 0;
  }

  // After a failure, the connection is of no more use.
  Status run(const Pipeline& pipeline, std::chrono::milliseconds timeout, const ReplySink& sink) {
    const Deadline deadline = Clock::now() + timeout;
    if (!send_all(context_->fd, pipeline.ranges(), deadline)) {
      return Error{last_error()};
    }
    for (size_t command = 0; command < pipeline.commands();) {
      void* reply = nullptr;
      if (redisGetReplyFromReader(context_.get(), &reply) != REDIS_OK) {
        return Error{context_->errstr};
      }
      if (reply != nullptr) {
        sink(command++, *static_cast<const redisReply*>(reply));
        freeReplyObject(reply);
        continue;
      }
      const std::span<char> bytes = receive_some(context_->fd, buffer_, deadline);
      if (bytes.empty()) {
        return Error{last_error()};
      }
      redisReaderFeed(context_->reader, bytes.data(), bytes.size());
    }
    return Ok{};
  }

 private:
  explicit Connection(redisContext* context) : context_(context, redisFree), buffer_(256 << 10) {
    SAPWOOD_CHECK(context != nullptr);
    if (context->reader != nullptr) {
      context->reader->maxbuf = 0;  // keeps its buffer from one page to the next
    }
  }

  std::unique_ptr<redisContext, void (*)(redisContext*)> context_;
  std::vector<char> buffer_;
};

class RedisMedium final : public Medium {
 public:
  explicit RedisMedium(RedisOptions options)
      : options_(std::move(options)), prefix_(options_.key_prefix + format_name() + ':') {
    Result<Connection> first = Connection::open(options_);
    if (!first) {
      throw StartupError("{}", failure(first.error().message).message);
    }
    idle_.push_back(*std::move(first));
  }

  void find(std::span<const StoreKey> keys, std::span<Outcome> outcomes) override {
    run_batch(
        keys.size(), kRunCommands,
        [&](Pipeline& pipeline, size_t index) { pipeline.add({"EXISTS", name(keys[index])}); },
        [&](size_t index, const redisReply& reply) {
          if (reply.type == REDIS_REPLY_INTEGER && reply.integer == 1) {
            outcomes[index] = Outcome::kDone;
          }
        });
  }

  void read(std::span<const StorePage> pages, std::span<Outcome> outcomes) override {
    run_batch(
        pages.size(), run_length(pages, kRunBytes, kRunCommands),
        [&](Pipeline& pipeline, size_t index) { pipeline.add({"GET", name(pages[index].key)}); },
        [&](size_t index, const redisReply& reply) {
          outcomes[index] = place(reply, pages[index]);
        });
  }

  void write(std::span<const StorePage> pages, std::span<Outcome> outcomes) override {
    run_batch(
        pages.size(), run_length(pages, kRunBytes, kRunCommands),
        [&](Pipeline& pipeline, size_t index) {
          std::vector<std::string> words{"SET", name(pages[index].key)};
          if (options_.ttl_seconds > 0) {
            words.insert(words.end(), {"EX", std::to_string(options_.ttl_seconds)});
          }
          pipeline.add(words, &pages[index]);
        },
        [&](size_t index, const redisReply& reply) {
          if (reply.type == REDIS_REPLY_STATUS) {
            outcomes[index] = Outcome::kDone;
          }
        });
  }

  void erase(std::span<const StoreKey> keys) override {
    run_batch(
        keys.size(), kRunCommands,
        [&](Pipeline& pipeline, size_t index) { pipeline.add({"UNLINK", name(keys[index])}); },
        [](size_t, const redisReply&) {});
  }

  Status clear() override {
    std::string cursor = "0";
    do {
      std::vector<std::string> removal{"UNLINK"};
      Status status =
          run_one({"SCAN", cursor, "MATCH", prefix_ + '*', "COUNT", "1000"},
                  [&](const redisReply& reply) { return read_scan(reply, cursor, removal); });
      if (status && removal.size() > 1) {
        status = run_one(removal,
                         [](const redisReply& reply) { return reply.type == REDIS_REPLY_INTEGER; });
      }
      if (!status) {
        return status;
      }
    } while (cursor != "0");
    return Ok{};
  }

 private:
  static Outcome place(const redisReply& reply, const StorePage& page) {
    if (reply.type != REDIS_REPLY_STRING) {
      const bool other_type =
          reply.type == REDIS_REPLY_ERROR && text_of(reply).starts_with("WRONGTYPE");
      return other_type ? Outcome::kDamaged : Outcome::kMissed;
    }
    if (reply.len != page.bytes()) {
      return Outcome::kDamaged;
    }
    const char* source = reply.str;
    for (const std::span<std::byte> range : page.ranges) {
      std::memcpy(range.data(), source, range.size());
      source += range.size();
    }
    return Outcome::kDone;
  }

  static bool read_scan(const redisReply& reply, std::string& cursor,
                        std::vector<std::string>& names) {
    if (reply.type != REDIS_REPLY_ARRAY || reply.elements != 2) {
      return false;
    }
    cursor = text_of(*reply.element[0]);
    for (const redisReply* item :
         std::span(reply.element[1]->element, reply.element[1]->elements)) {
      names.emplace_back(text_of(*item));
    }
    return true;
  }

  std::string name(const StoreKey& key) const { return prefix_ + name_of(key); }

  Error failure(std::string_view reason) const {
    const std::string address = options_.socket_path.empty()
                                    ? sapwood::format("{}:{}", options_.host, options_.port)
                                    : options_.socket_path;
    return {.message = sapwood::format("the server at {}: {}", address, reason),
            .kind = ErrorKind::kUnavailable};
  }

  Result<Connection> take_connection() {
    for (const std::scoped_lock lock(mutex_); !idle_.empty();) {
      Connection connection = std::move(idle_.back());
      idle_.pop_back();
      if (!connection.is_closed()) {
        return connection;
      }
    }
    return Connection::open(options_);
  }

  Status run(const Pipeline& pipeline, const ReplySink& sink) {
    Result<Connection> connection = take_connection();
    const Status status =
        connection ? connection->run(pipeline, options_.timeout, sink) : connection.error();
    if (!status) {
      backoff_.failed();
      return failure(status.error().message);
    }
    backoff_.succeeded();
    const std::scoped_lock lock(mutex_);
    idle_.push_back(*std::move(connection));
    return Ok{};
  }

  Status run_one(const std::vector<std::string>& words,
                 const std::function<bool(const redisReply&)>& accept) {
    Pipeline pipeline;
    pipeline.add(words);
    Status answer = Ok{};
    const Status status = run(pipeline, [&](size_t, const redisReply& reply) {
      if (!accept(reply)) {
        answer = failure(sapwood::format("{} failed: {}", words.front(), text_of(reply)));
      }
    });
    return status ? answer : status;
  }

  // One command for each of `total` items.
  void run_batch(size_t total, size_t length, const std::function<void(Pipeline&, size_t)>& add,
                 const ReplySink& sink) {
    for_each_run(total, length, options_.connections, [&](size_t first, size_t count) {
      if (backoff_.paused()) {
        return;
      }
      Pipeline pipeline;
      for (size_t index = first; index < first + count; ++index) {
        add(pipeline, index);
      }
      const Status status = run(pipeline, [&](size_t command, const redisReply& reply) {
        if (reply.type == REDIS_REPLY_ERROR) {
          trouble_.report(failure(text_of(reply)).message);
        }
        sink(first + command, reply);
      });
      if (!status) {
        trouble_.report(status.error().message);
      }
    });
  }

  RedisOptions options_;
  std::string prefix_;
  std::mutex mutex_;
  std::vector<Connection> idle_;
  Backoff backoff_;
  TroubleLog trouble_;
};

}  // namespace

std::unique_ptr<Medium> open_redis(Settings& settings, const SharedMemory&) {
  RedisOptions options{.host = settings.text("host", "127.0.0.1"),
                       .port = settings.integer("port", 6379, 1, 65535),
                       .socket_path = settings.text("socket_path", ""),
                       .username = settings.text("username", ""),
                       .password = settings.text("password", ""),
                       .database = settings.integer("db", 0, 0, 1 << 30),
                       .key_prefix = settings.text("key_prefix", ""),
                       .ttl_seconds = settings.integer("ttl", 0, 0, 1 << 30),
                       .connections = settings.integer("connections", 4, 1, 64),
                       .timeout = settings.seconds("timeout", 2)};
  settings.finish();
  if (options.key_prefix.find_first_of("*?[]\\") != std::string::npos) {
    throw StartupError("key_prefix may not hold any of * ? [ ] \\");
  }
  return std::make_unique<RedisMedium>(std::move(options));
}

}  // namespace sapwood::store
