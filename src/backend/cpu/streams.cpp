// Hyper-connections. A token is a task.
#include "backend/cpu/recurrence.h"
#include "backend/ref/recurrence.h"

namespace sapwood::cpu {
namespace {

class StreamWeights final : public StreamWeightsOp {
 public:
  StreamWeights(Workers& workers, const StreamWeightsSpec& spec) : workers_(workers), spec_(spec) {}

  std::string kernels() const override { return "scalar Sinkhorn"; }

  void run(Tensor logits, Tensor reading, Tensor writing) const override {
    workers_.for_each_row(logits.rows, int64_t{logits.columns} * spec_.rounds, [&](int token) {
      ref::weigh_streams(spec_, logits.row<float>(token), reading.row<float>(token),
                         writing.row<float>(token));
    });
  }

 private:
  Workers& workers_;
  StreamWeightsSpec spec_;
};

class StreamMix final : public StreamMixOp {
 public:
  StreamMix(Workers& workers, int width) : workers_(workers), width_(width) {}

  std::string kernels() const override { return "mix"; }

  void run(const StreamMixArguments& arguments) const override {
    workers_.for_each_row(arguments.output.rows, arguments.streams.columns, [&](int token) {
      MixTask task{.weights = arguments.weights.row<float>(token),
                   .output = arguments.output.row<float>(token),
                   .output_count = arguments.output.columns / width_,
                   .width = width_};
      for (const Tensor& sources : {arguments.streams, arguments.extra}) {
        for (int first = 0; first < sources.columns; first += width_) {
          task.sources[task.source_count++] = sources.row<float>(token) + first;
        }
      }
      workers_.kernels.recurrence.mix(task);
    });
  }

 private:
  Workers& workers_;
  int width_;
};

}  // namespace

std::unique_ptr<StreamWeightsOp> make_stream_weights(Workers& workers,
                                                     const StreamWeightsSpec& spec) {
  return std::make_unique<StreamWeights>(workers, spec);
}

std::unique_ptr<StreamMixOp> make_stream_mix(Workers& workers, int width) {
  return std::make_unique<StreamMix>(workers, width);
}

}  // namespace sapwood::cpu
