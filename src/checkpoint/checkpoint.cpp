#include "checkpoint/checkpoint.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <mutex>
#include <optional>

#include "base/error.h"
#include "format/weight_views.h"

namespace sapwood {
namespace {

// The transpose of a matrix whose columns belong to `parts` parts in turn, one part after another.
// Any row of it needs all of the source, so it is kept until the threads that read it have gone on
// to another. A rank reads only its part, so counting the bytes that were read would not do.
class Transpose : public std::enable_shared_from_this<Transpose> {
 public:
  Transpose(WeightSource source, int parts) : source_(std::move(source)), parts_(parts) {}

  void read(int64_t offset, std::span<std::byte> out) {
    thread_local std::optional<Visit> visit;
    if (!visit || !visit->is_to(*this)) {
      visit.emplace(*this);
    }
    const std::lock_guard lock(mutex_);
    if (bytes_.empty()) {
      bytes_ = element_bytes(source_.dtype) == 2 ? transposed<2>() : transposed<4>();
    }
    std::copy_n(bytes_.begin() + offset, out.size(), out.begin());
  }

 private:
  class Visit {
   public:
    explicit Visit(Transpose& matrix) : matrix_(matrix.weak_from_this()) {
      const std::lock_guard lock(matrix.mutex_);
      ++matrix.visitors_;
    }
    Visit(const Visit&) = delete;
    Visit& operator=(const Visit&) = delete;
    ~Visit() {
      if (const std::shared_ptr<Transpose> matrix = matrix_.lock()) {
        const std::lock_guard lock(matrix->mutex_);
        if (--matrix->visitors_ == 0) {
          matrix->bytes_ = std::vector<std::byte>();
        }
      }
    }

    bool is_to(const Transpose& matrix) const { return matrix_.lock().get() == &matrix; }

   private:
    std::weak_ptr<Transpose> matrix_;
  };

  template <int kValueBytes>
  std::vector<std::byte> transposed() const {
    constexpr int64_t kBandRows = 32;
    const int64_t rows = source_.rows();
    const int64_t columns = source_.columns();
    std::vector<std::byte> result(rows * columns * kValueBytes);
    std::vector<std::byte> band;
    for (int64_t first = 0; first < rows; first += kBandRows) {
      const int64_t count = std::min(kBandRows, rows - first);
      band.resize(count * columns * kValueBytes);
      source_.read(first * columns * kValueBytes, band);
      for (int64_t column = 0; column < columns; ++column) {
        const int64_t target = column % parts_ * (columns / parts_) + column / parts_;
        for (int64_t row = 0; row < count; ++row) {
          std::memcpy(&result[(target * rows + first + row) * kValueBytes],
                      &band[(row * columns + column) * kValueBytes], kValueBytes);
        }
      }
    }
    return result;
  }

  WeightSource source_;
  int parts_;
  std::mutex mutex_;
  std::vector<std::byte> bytes_;
  int visitors_ = 0;
};

}  // namespace

std::vector<int64_t> Checkpoint::integers(const std::string& name, int64_t /*count*/) const {
  throw StartupError("tensor {} is missing: this kind of checkpoint holds no integers", name);
}

std::vector<WeightSource> Checkpoint::transposed_experts(const std::string& name,
                                                         const Shape& shape, int parts) const {
  const int64_t outputs = shape[1];
  const int64_t inputs = shape[2];
  const WeightSource whole = weight(name, {shape[0], inputs, outputs});
  std::vector<WeightSource> matrices;
  for (int64_t expert = 0; expert < shape[0]; ++expert) {
    const auto read =
        [shared = std::make_shared<Transpose>(cut_rows(whole, expert * inputs, inputs), parts)](
            int64_t offset, std::span<std::byte> out) { shared->read(offset, out); };
    // Noise is as good in any order.
    const WeightSource turned = whole.noise
                                    ? cut(whole, {expert * inputs, outputs, 0, inputs})
                                    : WeightSource{name, whole.dtype, {outputs, inputs}, read};
    for (int part = 0; part < parts; ++part) {
      matrices.push_back(cut_rows(turned, part * outputs / parts, outputs / parts));
    }
  }
  return matrices;
}

}  // namespace sapwood
