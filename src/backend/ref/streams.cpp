// The reference for hyper-connections.
#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "backend/ref/recurrence.h"

namespace sapwood::ref {
namespace {

constexpr int kMaxStreams = StreamWeightsSpec::kMaxStreams;
using Square = std::array<double, kMaxStreams * kMaxStreams>;

// Entry k of line l is `matrix[l * line_stride + k * stride]`.
void divide_by_sums(Square& matrix, int size, int line_stride, int stride, double epsilon) {
  for (int line = 0; line < size; ++line) {
    double sum = epsilon;
    for (int index = 0; index < size; ++index) {
      sum += matrix[line * line_stride + index * stride];
    }
    for (int index = 0; index < size; ++index) {
      matrix[line * line_stride + index * stride] /= sum;
    }
  }
}

void balance(const StreamWeightsSpec& spec, Square& carry) {
  const int streams = spec.streams;
  for (int from = 0; from < streams; ++from) {
    double* row = &carry[from * streams];
    const double top = *std::max_element(row, row + streams);
    std::transform(row, row + streams, row, [top](double x) { return std::exp(x - top); });
  }
  divide_by_sums(carry, streams, streams, 1, 0);
  for (double& weight : carry) {
    weight += spec.epsilon;
  }
  for (int round = 0; round < spec.rounds; ++round) {
    if (round > 0) {
      divide_by_sums(carry, streams, streams, 1, spec.epsilon);
    }
    divide_by_sums(carry, streams, 1, streams, spec.epsilon);
  }
}

class StreamWeights final : public StreamWeightsOp {
 public:
  explicit StreamWeights(const StreamWeightsSpec& spec) : spec_(spec) {}

  std::string kernels() const override { return "reference"; }

  void run(Tensor logits, Tensor reading, Tensor writing) const override {
    for (int token = 0; token < logits.rows; ++token) {
      weigh_streams(spec_, logits.row<float>(token), reading.row<float>(token),
                    writing.row<float>(token));
    }
  }

 private:
  StreamWeightsSpec spec_;
};

class StreamMix final : public StreamMixOp {
 public:
  explicit StreamMix(int width) : width_(width) {}

  std::string kernels() const override { return "reference"; }

  void run(const StreamMixArguments& arguments) const override {
    const auto& [weights, streams, extra, output] = arguments;
    for (int token = 0; token < output.rows; ++token) {
      std::vector<float> sources(streams.columns + extra.columns);
      std::copy_n(streams.row<float>(token), streams.columns, sources.data());
      std::copy_n(extra.row<float>(token), extra.columns, sources.data() + streams.columns);
      const int count = static_cast<int>(sources.size()) / width_;
      for (int column = 0; column < output.columns; ++column) {
        double sum = 0;
        for (int source = 0; source < count; ++source) {
          sum += double{weights.row<float>(token)[column / width_ * count + source]} *
                 sources[source * width_ + column % width_];
        }
        output.row<float>(token)[column] = sum;
      }
    }
  }

 private:
  int width_;
};

}  // namespace

void weigh_streams(const StreamWeightsSpec& spec, const float* logits, float* reading,
                   float* writing) {
  const int streams = spec.streams;
  const auto logit = [&](int index) {
    return double{logits[index]} * spec.scales[index] + spec.bases[index];
  };
  Square carry{};
  for (int index = 0; index < streams * streams; ++index) {
    carry[index] = logit(2 * streams + index);
  }
  balance(spec, carry);
  for (int stream = 0; stream < streams; ++stream) {
    reading[stream] = sigmoid(logit(stream)) + spec.epsilon;
    for (int from = 0; from < streams; ++from) {
      *writing++ = carry[from * streams + stream];
    }
    *writing++ = 2 * sigmoid(logit(streams + stream));
  }
}

std::unique_ptr<StreamWeightsOp> make_stream_weights(const StreamWeightsSpec& spec) {
  return std::make_unique<StreamWeights>(spec);
}

std::unique_ptr<StreamMixOp> make_stream_mix(int width) {
  return std::make_unique<StreamMix>(width);
}

}  // namespace sapwood::ref
