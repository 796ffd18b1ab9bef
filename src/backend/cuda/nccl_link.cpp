// The link between ranks with a GPU each, in one process or in several. Its calls lie within
// graphs. NCCL moves only dense memory, so a gather passes through scratch, as does a sum in rank
// order.
#include <algorithm>
#include <vector>

#include "backend/cuda/kernels/collective.h"
#include "backend/cuda/nccl_session.h"
#include "backend/cuda/team_comm.h"

namespace sapwood::cuda {
namespace {

bool is_dense(const Tensor& tensor) {
  return tensor.stride == tensor.columns || tensor.rows <= 1;
}

class NcclComm final : public TeamComm<NcclComm, NcclSession> {
 public:
  NcclComm(NcclSession& session, const Membership& member) : TeamComm(session, member) {}

  void all_reduce(Tensor partial, Tensor output, bool accumulate) override {
    SAPWOOD_CHECK(is_dense(partial));
    if (team_.size > 1 && link_.sums(team_)) {
      link_.sum(partial, partial, sequencer_.queue().stream);
    } else if (team_.size > 1) {
      const int64_t floats = int64_t{partial.rows} * partial.columns;
      const int most = slot_floats() * team_.size;
      for (int64_t first = 0; first < floats; first += most) {
        const auto count = static_cast<int>(std::min<int64_t>(most, floats - first));
        sum_in_order(Tensor::dense(partial.row<float>(0) + first, DType::kF32, 1, count));
      }
    }
    sum_tensors(sequencer_.queue(), {&partial, 1}, output, accumulate);
  }

  void all_gather(Tensor whole, int unit) override {
    int widest = 1;
    for (int member = 0; member < team_.size; ++member) {
      widest = std::max(widest, columns_of(member, whole, unit).columns);
    }
    const int most_rows = slot_floats() / widest;
    SAPWOOD_CHECK(most_rows > 0);
    for (int first = 0; first < whole.rows; first += most_rows) {
      gather(whole.row_range(first, std::min(most_rows, whole.rows - first)), unit);
    }
  }

  void exchange(std::span<const Tensor> sent, std::span<const Tensor> received) override {
    if (own_ < std::ssize(sent) && sent[own_].bytes() > 0) {
      Tensor target = sent[own_];
      target.data = received[own_].data;
      copy({sent[own_], target});
    }
    send_and_receive(sent, received);
  }

 private:
  int slot_floats() const {
    return link_.scratch().columns / team_.size / kLineFloats * kLineFloats;
  }

  // A member's part of the scratch, in the shape of `like`.
  Tensor slot(int member, const Tensor& like) const {
    return Tensor::dense(link_.scratch().row<float>(0) + member * slot_floats(), DType::kF32,
                         like.rows, like.columns);
  }

  void copy(const TensorCopy& one) const { copy_tensors(sequencer_.queue(), {&one, 1}); }

  void send_and_receive(std::span<const Tensor> sent, std::span<const Tensor> received) const {
    link_.exchange(team_, sent, received, sequencer_.queue().stream);
  }

  // Each member gets all terms of some values, and hands out their sums.
  void sum_in_order(Tensor values) const {
    const Tensor own = share_of(own_, values);
    std::vector<Tensor> shares(team_.size);
    std::vector<Tensor> terms(team_.size);
    for (int member = 0; member < team_.size; ++member) {
      shares[member] = share_of(member, values);
      terms[member] = slot(member, own);
    }
    copy({own, terms[own_]});
    send_and_receive(shares, terms);
    sum_tensors(sequencer_.queue(), terms, own, /*accumulate=*/false);
    send_and_receive(std::vector(team_.size, own), shares);
  }

  void gather(Tensor whole, int unit) const {
    std::vector<Tensor> slots(team_.size);
    std::vector<TensorCopy> unpacking;
    for (int member = 0; member < team_.size; ++member) {
      const Tensor part = columns_of(member, whole, unit);
      slots[member] = slot(member, part);
      if (member != own_) {
        unpacking.push_back({slots[member], part});
      }
    }
    copy({columns_of(own_, whole, unit), slots[own_]});
    send_and_receive(std::vector(team_.size, slots[own_]), slots);
    copy_tensors(sequencer_.queue(), unpacking);
  }
};

class NcclLink final : public CudaLink {
 public:
  NcclLink(const LinkEnd& end, const NcclOptions& options) : end_(end), session_(end, options) {}

  std::unique_ptr<Comm> make_comm(Sequencer& sequencer) override {
    return std::make_unique<NcclComm>(session_, Membership::of_replica(sequencer, end_));
  }

 private:
  LinkEnd end_;
  NcclSession session_;
};

}  // namespace

std::unique_ptr<Link> make_nccl_link(const LinkEnd& end, const NcclOptions& options) {
  return std::make_unique<NcclLink>(end, options);
}

}  // namespace sapwood::cuda
