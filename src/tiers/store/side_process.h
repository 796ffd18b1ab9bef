// A child process that answers one line of JSON with another. It is how a store that has only a
// Python client is reached.
#pragma once

#include <sys/types.h>

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/json.h"
#include "tiers/store/descriptor.h"

namespace sapwood::store {

class SideProcess {
 public:
  // The child has its end of a socket as descriptor 3, and `descriptors` from 4 on. It must exit
  // when the socket closes, which covers the death of this process.
  static Result<std::unique_ptr<SideProcess>> start(std::vector<std::string> command,
                                                    std::span<const int> descriptors);

  SideProcess(pid_t id, Descriptor socket) : id_(id), socket_(std::move(socket)) {}
  SideProcess(const SideProcess&) = delete;
  SideProcess& operator=(const SideProcess&) = delete;
  // Kills the child and waits, so that it touches no shared memory afterwards.
  ~SideProcess();

  // After an error, the child is of no more use.
  Result<Json> call(const Json& request, std::chrono::milliseconds timeout);

 private:
  pid_t id_;
  Descriptor socket_;
};

}  // namespace sapwood::store
