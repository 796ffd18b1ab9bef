// A back end as tests drive it: host values in, host values out, through upload and download only.
#pragma once

#include <span>
#include <vector>

#include "ops/targets.h"

namespace sapwood {

using Floats = std::vector<float>;

// Uniform in [mean - spread, mean + spread], and exact in bfloat16.
Floats noise(uint64_t seed, int64_t count, float spread = 1, float mean = 0);

// Whether each value is within `tolerance` times the sum of its own size and its row's RMS.
testing::AssertionResult all_close(std::span<const float> actual, std::span<const float> expected,
                                   int columns, double tolerance);

class Device {
 public:
  Device(const Target& target, BackendOptions options);

  Backend* operator->() const { return backend_.get(); }

  // Memory that lives as long as the device.
  template <class T>
  T* zeros(int64_t count) {
    return reinterpret_cast<T*>(allocate(count * sizeof(T)));
  }
  template <class T>
  T* put(const std::vector<T>& values) {
    return write(zeros<T>(values.size()), values);
  }

  template <class T>
  T* write(T* target, const std::vector<std::remove_const_t<T>>& values) {
    upload(values.data(), const_cast<std::remove_const_t<T>*>(target), values.size() * sizeof(T));
    return target;
  }
  template <class T>
  std::vector<T> read(const T* source, int64_t count) {
    std::vector<T> values(count);
    download(source, values.data(), count * sizeof(T));
    return values;
  }

  // NaN fills the `gap` after each row, and one more row at the end.
  Tensor put_tensor(std::span<const float> values, DType dtype, int columns, int gap = 0);
  Tensor blank_tensor(DType dtype, int rows, int columns);  // all NaN
  // Also expects that the NaN around the rows is still there.
  Floats read_tensor(Tensor tensor);

 private:
  std::byte* allocate(int64_t bytes);
  void upload(const void* values, void* target, int64_t bytes);
  void download(const void* source, void* values, int64_t bytes);
  void wait();

  std::unique_ptr<Backend> backend_;
  std::vector<Buffer> buffers_;
};

struct Step {
  std::vector<BatchRow> rows;  // single rows first; `first_token` is filled in
  std::vector<PageBinding> bindings;
  std::vector<SampledRow> sampled;
  std::vector<TokenId> tokens;  // empty: zeros
};

// A batch at fixed addresses, with two cache groups and a slot for each row.
class DeviceBatch {
 public:
  static constexpr int kGroups = 2;

  DeviceBatch(Device& device, const BackendOptions& options);

  const Batch& upload(Step step);
  const Batch& operator*() const { return batch_; }
  const Batch* operator->() const { return &batch_; }
  int spare_slot() const { return batch_.state.slots - 1; }

 private:
  Device& device_;
  Batch batch_;
};

}  // namespace sapwood
