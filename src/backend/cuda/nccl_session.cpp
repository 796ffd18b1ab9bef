#include "backend/cuda/nccl_session.h"

#include <algorithm>
#include <chrono>
#include <utility>
#include <vector>

#include "backend/cuda/device.h"
#include "base/error.h"
#include "base/log.h"

namespace sapwood::cuda {
namespace {

using namespace std::chrono_literals;

constexpr int kScratchFloats = 16 << 20;
constexpr auto kLookInterval = 50ms;
// An abort lets a step end with wrong values, so its clients must have had their error by then.
constexpr auto kAbortDelay = 500ms;

}  // namespace

NcclSession::NcclSession(const LinkEnd& end, NcclOptions options)
    : options_(std::move(options)),
      nccl_(Nccl::open(options_.is_on_one_host)),
      rank_(end.mesh.replica_rank()),
      group_(end.mesh.neighbours(end.mesh.attention_ranks())),
      watch_([this](const std::stop_token& stop) { watch(stop); }) {
  const int64_t free_before = free_bytes(end.gpu);
  void* memory = nullptr;
  check(cudaMalloc(&memory, sizeof(float) * kScratchFloats), "linking ranks");
  scratch_ = {memory, cudaFree};
  join(end);
  connect(end.mesh.replica_ranks());
  is_ready_ = true;
  log_info("rank {} is linked by NCCL {}.{}.{}, which takes {} of GPU {}", rank_,
           nccl_.version / 10000, nccl_.version / 100 % 100, nccl_.version % 100,
           format_bytes(std::max<int64_t>(free_before - free_bytes(end.gpu), 0)), end.gpu);
}

// An orderly end would wait for ranks that end only after this one.
NcclSession::~NcclSession() {
  watch_ = {};
  abort();
}

Tensor NcclSession::scratch() const {
  return Tensor::dense(scratch_.get(), DType::kF32, 1, kScratchFloats);
}

void NcclSession::sum(Tensor terms, Tensor sums, cudaStream_t stream) {
  const std::scoped_lock lock(mutex_);
  require(nccl_.all_reduce(terms.data, sums.data, terms.bytes() / sizeof(float), Nccl::Type::kFloat,
                           Nccl::Reduction::kSum, of_group_, stream),
          "summing");
}

void NcclSession::exchange(Team team, std::span<const Tensor> sent,
                           std::span<const Tensor> received, cudaStream_t stream) {
  const auto post = [&](auto call, std::span<const Tensor> messages) {
    for (int member = 0; member < std::ssize(messages); ++member) {
      const Tensor& message = messages[member];
      if (const int peer = team.rank_at(member); peer != rank_ && message.bytes() > 0) {
        require(call(message.data, message.bytes(), Nccl::Type::kByte, peer, of_replica_, stream),
                "exchanging");
      }
    }
  };
  const std::scoped_lock lock(mutex_);
  require(nccl_.group_start(), "exchanging");
  post(nccl_.send, sent);
  post(nccl_.receive, received);
  require(nccl_.group_end(), "exchanging");
}

void NcclSession::join(const LinkEnd& end) {
  const int ranks = end.mesh.replica_ranks();
  Nccl::UniqueId id{};
  const Tensor message = Tensor::dense(id.data(), DType::kU8, 1, sizeof id);
  if (rank_ == 0) {
    require(nccl_.get_unique_id(&id), "starting");
    std::vector<Tensor> sent(ranks, message);
    sent.front() = {};
    end.host.exchange(sent, {});
  } else {
    end.host.exchange({}, {&message, 1});
  }
  require(nccl_.init_rank(&of_replica_, ranks, id, rank_), "linking ranks");
  if (group_.size == ranks) {
    of_group_ = of_replica_;
  } else if (group_.size > 1) {
    require(nccl_.split(of_replica_, group_.first, rank_, &of_group_, nullptr), "linking ranks");
  }
}

// NCCL connects on first use, and chooses its way by the size of a message.
void NcclSession::connect(int ranks) {
  cudaStream_t stream = cudaStreamPerThread;
  for (int floats = 1 << 4; of_group_ != nullptr && floats <= kScratchFloats; floats <<= 4) {
    const Tensor values = scratch().column_range(0, floats);
    sum(values, values, stream);
  }
  std::vector<Tensor> received(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    received[rank] = scratch().column_range(1 + rank, 1);
  }
  exchange({.size = ranks}, std::vector(ranks, scratch().column_range(0, 1)), received, stream);
  check(cudaStreamSynchronize(stream), "linking ranks");
}

// `fail` does not return, so it gets a thread of its own.
void NcclSession::watch(const std::stop_token& stop) {
  const auto deadline = std::chrono::steady_clock::now() + options_.patience;
  while (!stop.stop_requested() && !options_.is_failing()) {
    std::string reason;
    if (is_ready_) {
      for (Nccl::Communicator* each : {of_replica_, of_group_}) {
        Nccl::Result result{};
        if (each != nullptr && nccl_.get_async_error(each, &result) == Nccl::Result::kSuccess &&
            result != Nccl::Result::kSuccess) {
          reason = explain(result, "running a step");
        }
      }
    } else if (std::chrono::steady_clock::now() > deadline) {
      reason = sapwood::format("NCCL has not linked the ranks in {} s; check NCCL_SOCKET_IFNAME",
                               options_.patience.count());
    }
    if (!reason.empty()) {
      std::thread(options_.fail, reason).detach();
      break;
    }
    std::this_thread::sleep_for(kLookInterval);
  }
  if (!stop.stop_requested() && is_ready_) {
    std::this_thread::sleep_for(kAbortDelay);
    // Never unlocked. If it cannot be had, its holder waits for what only the abort ends.
    static_cast<void>(mutex_.try_lock_for(kLookInterval));
    abort();
  }
}

void NcclSession::abort() {
  if (!is_ready_.exchange(false)) {
    return;
  }
  if (of_group_ != nullptr && of_group_ != of_replica_) {
    nccl_.abort(of_group_);
  }
  nccl_.abort(of_replica_);
}

void NcclSession::require(Nccl::Result result, const char* action) const {
  if (result != Nccl::Result::kSuccess) {
    options_.fail(explain(result, action));
  }
}

std::string NcclSession::explain(Nccl::Result result, const char* action) const {
  return sapwood::format("NCCL failed on rank {} while {}: {}. {}", rank_, action,
                         nccl_.error_string(result), nccl_.last_error(nullptr));
}

}  // namespace sapwood::cuda
