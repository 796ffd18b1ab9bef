#include "backend/cuda/stripes.h"

#include "backend/cuda/kernels/stripes.h"

namespace sapwood::cuda {
namespace {

class Merge : public MergeOp {
 public:
  explicit Merge(Context& context) : context_(context) {}

  std::string kernels() const override { return "one pass"; }

  void run(const DealArguments& arguments) const override {
    deal_stripe(context_.queue(), arguments);
  }

  void run(Tensor partials, Tensor log_totals, Tensor output) const override {
    merge_stripes(context_.queue(), partials, log_totals, output);
  }

 private:
  Context& context_;
};

}  // namespace

std::unique_ptr<MergeOp> bind_merge(Context& context) {
  return std::make_unique<Merge>(context);
}

}  // namespace sapwood::cuda
