// The link between ranks that can reach each other's memory: threads of a process, on one GPU or on
// peers. In each call the members meet, run a kernel on each other's tensors, and meet again.
//
// To meet, a member records an event and hands it to the others' threads, whose streams wait for
// it. So a GPU only ever waits for work that is already queued, and no kernel spins. Ranks on one
// GPU could otherwise deadlock whenever the driver loads a kernel, frees memory, gives two streams
// one hardware queue, or finds the multiprocessors full. The price is that threads cannot meet
// within a graph, so a capture is cut at every call.
#include <list>
#include <mutex>
#include <numeric>
#include <vector>

#include "backend/cuda/kernels/collective.h"
#include "backend/cuda/links.h"
#include "backend/cuda/team_comm.h"
#include "base/error.h"

namespace sapwood::cuda {
namespace {

// What a member tells another when they meet.
struct Note {
  Tensor source{};
  Tensor target{};
  const int32_t* filled = nullptr;
  cudaEvent_t event = nullptr;

  Tensor message() { return Tensor::dense(this, DType::kU8, 1, sizeof(Note)); }
};

using Notes = std::vector<Note>;   // by member
using Members = std::vector<int>;  // some of them

// A member that is slow to wait for one may find it recorded again, and so waits for later work.
struct Events {
  Team team;
  Event ready = make_event();
  Event done = make_event();
};

class PeerLink final : public CudaLink {
 public:
  explicit PeerLink(const LinkEnd& end) : end_(end) {}

  std::unique_ptr<Comm> make_comm(Sequencer& sequencer) override;

  // They are here, since others may still wait for them when a back end has gone.
  const Events& events_of(Team team) {
    const std::scoped_lock lock(mutex_);
    const auto known = std::ranges::find(events_, team, &Events::team);
    select_gpu(end_.gpu);
    return known != events_.end() ? *known : events_.emplace_back(Events{team});
  }

 private:
  LinkEnd end_;
  std::mutex mutex_;  // of the next
  std::list<Events> events_;
};

Members with_message(std::span<const Tensor> messages) {
  Members members;
  for (int member = 0; member < std::ssize(messages); ++member) {
    if (messages[member].bytes() > 0) {
      members.push_back(member);
    }
  }
  return members;
}

class PeerComm final : public TeamComm<PeerComm, PeerLink> {
 public:
  PeerComm(PeerLink& link, const Membership& member)
      : TeamComm(link, member), events_(link.events_of(team_)), all_(team_.size) {
    std::iota(all_.begin(), all_.end(), 0);
  }

  // Each member sums some columns, and writes them to all.
  void all_reduce(Tensor partial, Tensor output, bool accumulate) override {
    together(Notes(team_.size, {partial, output}), all_, all_, [=, this](const Notes& heard) {
      const Tensor sums = share_of(own_, output);
      std::vector<Tensor> terms;
      std::vector<TensorCopy> copies;
      for (const int member : all_) {
        check_alike(heard[member].source, output);
        terms.push_back(share_of(own_, heard[member].source));
        if (member != own_) {
          copies.push_back({sums, share_of(own_, heard[member].target)});
        }
      }
      sum_tensors(sequencer_.queue(), terms, sums, accumulate);
      copy_tensors(sequencer_.queue(), copies);
    });
  }

  void all_gather(Tensor whole, int unit) override {
    together(Notes(team_.size, {whole}), all_, all_, [=, this](const Notes& heard) {
      std::vector<TensorCopy> copies;
      for (const int member : all_) {
        check_alike(heard[member].source, whole);
        const Tensor target = columns_of(member, whole, unit);
        // With fewer units than members, a neighbour may have the same columns as this one.
        if (target.data != columns_of(own_, whole, unit).data) {
          copies.push_back({columns_of(member, heard[member].source, unit), target});
        }
      }
      copy_tensors(sequencer_.queue(), copies);
    });
  }

  void exchange(std::span<const Tensor> sent, std::span<const Tensor> received) override {
    exchange_filled(sent, received, nullptr);
  }

  void exchange_filled(std::span<const Tensor> sent, std::span<const Tensor> received,
                       const int32_t* filled) override {
    const Members receivers = with_message(sent);
    const Members senders = with_message(received);
    Notes told(team_.size);
    for (const int member : receivers) {
      told[member] = {.source = sent[member],
                      .filled = filled != nullptr ? filled + member : nullptr};
    }
    const std::vector<Tensor> rooms(received.begin(), received.end());
    together(told, receivers, senders, [this, senders, rooms](const Notes& heard) {
      std::vector<TensorCopy> copies;
      for (const int member : senders) {
        Tensor target = heard[member].source;
        SAPWOOD_CHECK(target.bytes() == rooms[member].bytes());  // as NCCL needs it
        target.data = rooms[member].data;
        copies.push_back({heard[member].source, target, heard[member].filled});
      }
      copy_tensors(sequencer_.queue(), copies);
    });
  }

 private:
  static void check_alike(const Tensor& theirs, const Tensor& ours) {
    SAPWOOD_CHECK(theirs.rows == ours.rows && theirs.columns == ours.columns);
  }

  // Lends tensors to the `borrowers` until they are done, and has `work` use those of `lenders`.
  void together(const Notes& told, const Members& borrowers, const Members& lenders,
                const std::function<void(const Notes&)>& work) {
    if (!borrowers.empty() || !lenders.empty()) {
      sequencer_.between_graphs([=, this] {
        work(meet(events_.ready, told, borrowers, lenders));
        meet(events_.done, Notes(team_.size), lenders, borrowers);
      });
    }
  }

  Notes meet(const Event& event, Notes told, const Members& to, const Members& from) {
    cudaStream_t stream = sequencer_.queue().stream;
    check(cudaEventRecord(event.get(), stream), "signalling other ranks");
    Notes heard(team_.size);
    std::vector<Tensor> sent(team_.size);
    std::vector<Tensor> received(team_.size);
    for (const int member : to) {
      told[member].event = event.get();
      sent[member] = told[member].message();
    }
    for (const int member : from) {
      received[member] = heard[member].message();
    }
    host_.exchange(sent, received);
    for (const int member : from) {
      if (member != own_) {
        check(cudaStreamWaitEvent(stream, heard[member].event), "awaiting another rank");
      }
    }
    return heard;
  }

  const Events& events_;
  Members all_;
};

std::unique_ptr<Comm> PeerLink::make_comm(Sequencer& sequencer) {
  sequencer.allow_cuts();
  return std::make_unique<PeerComm>(*this, Membership::of_replica(sequencer, end_));
}

}  // namespace

std::unique_ptr<Link> make_peer_link(const LinkEnd& end, std::span<const int> gpus) {
  select_gpu(end.gpu);
  for (const int other : gpus) {
    const cudaError_t status =
        other == end.gpu ? cudaSuccess : cudaDeviceEnablePeerAccess(other, 0);
    cudaGetLastError();
    if (status != cudaSuccess && status != cudaErrorPeerAccessAlreadyEnabled) {
      throw StartupError("GPU {} cannot reach GPU {}: {}; pass --gpu-link nccl", end.gpu, other,
                         cudaGetErrorString(status));
    }
  }
  return std::make_unique<PeerLink>(end);
}

}  // namespace sapwood::cuda
