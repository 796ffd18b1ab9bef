#include "backend/cuda/parcels.h"

#include <algorithm>

#include "backend/cuda/kernels/parcels.h"
#include "backend/cuda/kernels/rows.h"

namespace sapwood::cuda {
namespace {

class DeviceParcelOps final : public ParcelOps {
 public:
  DeviceParcelOps(Context& context, const ParcelSpec& spec)
      : context_(context),
        spec_(spec),
        staged_counts_(context.device.allocate_pinned(2 * sizeof(int32_t) * spec.ranks())) {}

  std::string kernels() const override { return "address, pack, unpack, combine"; }

  void address(const RoutedTokens& tokens, const Addresses& addresses,
               Tensor outbox) const override {
    address_parcels(context_.queue(), spec_, tokens, addresses, outbox);
  }

  void pack(const RoutedTokens& tokens, const Addresses& addresses, Tensor outbox) const override {
    pack_parcels(context_.queue(), spec_, tokens, addresses, outbox);
  }

  void unpack(Tensor inbox, int room, int32_t* counts, const RoutedTokens& tokens) const override {
    unpack_parcels(context_.queue(), spec_.format, inbox, room, counts, tokens);
  }

  void clear(Tensor output) const override { clear_rows(context_.queue(), output); }

  void combine(Tensor answers, const Addresses& addresses, Tensor output) const override {
    combine_answers(context_.queue(), spec_, answers, addresses, output);
  }

  void read_counts(const int32_t* counts, std::span<int> values) const override {
    SAPWOOD_CHECK(std::ssize(values) <= 2 * spec_.ranks());
    copy_words(context_.queue(), counts, staged_counts_.get(), static_cast<int>(values.size()));
    check(cudaStreamSynchronize(context_.queue().stream), "counting tokens");
    std::copy_n(reinterpret_cast<const int32_t*>(staged_counts_.get()), values.size(),
                values.begin());
  }

 private:
  Context& context_;
  ParcelSpec spec_;
  Buffer staged_counts_;
};

}  // namespace

std::unique_ptr<ParcelOps> bind_parcels(Context& context, const ParcelSpec& spec) {
  return std::make_unique<DeviceParcelOps>(context, spec);
}

}  // namespace sapwood::cuda
