// One rank's NCCL communicators, and the watch on them. One spans the replica and carries all
// messages. Sums use that of the rank's attention group, which may be the same.
#pragma once

#include <atomic>
#include <mutex>
#include <span>
#include <thread>

#include "backend/cuda/links.h"
#include "backend/cuda/nccl.h"

namespace sapwood::cuda {

// Any failure ends the server, through NcclOptions::fail.
class NcclSession {
 public:
  // Makes every connection, so that NCCL has its memory before the cache takes what is left.
  NcclSession(const LinkEnd& end, NcclOptions options);
  NcclSession(const NcclSession&) = delete;
  NcclSession& operator=(const NcclSession&) = delete;
  ~NcclSession();

  // One row of float32 on the GPU, for the caller to use.
  Tensor scratch() const;

  // Whether `sum` serves this team. NCCL's order of terms depends on the size of a message.
  bool sums(Team team) const { return team == group_ && !options_.deterministic; }
  void sum(Tensor terms, Tensor sums, cudaStream_t stream);  // both dense

  // As Comm::exchange, but with no message to itself.
  void exchange(Team team, std::span<const Tensor> sent, std::span<const Tensor> received,
                cudaStream_t stream);

 private:
  void join(const LinkEnd& end);
  void connect(int ranks);
  void watch(const std::stop_token& stop);
  void abort();
  void require(Nccl::Result result, const char* action) const;
  std::string explain(Nccl::Result result, const char* action) const;

  const NcclOptions options_;
  const Nccl& nccl_;
  const int rank_;
  const Team group_;
  std::shared_ptr<void> scratch_;
  Nccl::Communicator* of_replica_ = nullptr;
  Nccl::Communicator* of_group_ = nullptr;  // null if the group is this rank alone
  std::timed_mutex mutex_;                  // held while either is in use
  std::atomic<bool> is_ready_ = false;
  std::jthread watch_;
};

}  // namespace sapwood::cuda
