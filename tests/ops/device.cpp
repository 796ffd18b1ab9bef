#include "ops/device.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace sapwood {

Floats noise(uint64_t seed, int64_t count, float spread, float mean) {
  return WeightSource::from_noise("noise", {count}, {mix_bits(seed), mean, spread}).to_floats();
}

testing::AssertionResult all_close(std::span<const float> actual, std::span<const float> expected,
                                   int columns, double tolerance) {
  if (actual.size() != expected.size() || actual.empty()) {
    return testing::AssertionFailure() << actual.size() << " values for " << expected.size();
  }
  int64_t wrong_count = 0;
  std::string examples;
  for (size_t row = 0; row < actual.size() / columns; ++row) {
    const float* got = &actual[row * columns];
    const float* wanted = &expected[row * columns];
    double squares = 0;
    for (int column = 0; column < columns; ++column) {
      squares += wanted[column] * wanted[column];
    }
    const double rms = std::sqrt(squares / columns);
    for (int column = 0; column < columns; ++column) {
      const bool close =
          std::fabs(got[column] - wanted[column]) <= tolerance * (rms + std::fabs(wanted[column]));
      if (!close && wrong_count++ < 4) {
        examples += sapwood::format("\n  row {}, column {}: {} for {} (row RMS {:.3})", row, column,
                                    got[column], wanted[column], rms);
      }
    }
  }
  if (wrong_count > 0) {
    return testing::AssertionFailure()
           << wrong_count << " of " << actual.size() << " values differ:" << examples;
  }
  return testing::AssertionSuccess();
}

Device::Device(const Target& target, BackendOptions options) {
  options.dtype = target.dtype;
  options.max_rows = std::max(options.max_rows, 1);
  options.max_tokens = std::max(options.max_tokens, options.max_rows);
  options.context_tokens = std::max(options.context_tokens, options.page_tokens);
  options.threads = options.threads > 0 ? options.threads : 3;  // divides little evenly
  backend_ = target.make(options);
}

std::byte* Device::allocate(int64_t bytes) {
  return buffers_.emplace_back(backend_->allocate(round_up(std::max<int64_t>(bytes, 4), 4))).get();
}

void Device::upload(const void* values, void* target, int64_t bytes) {
  if (bytes > 0) {
    const Buffer staging = backend_->allocate_staging(round_up(bytes, 4));
    std::memcpy(staging.get(), values, bytes);
    backend_->upload(staging.get(), target, round_up(bytes, 4));
    wait();
  }
}

void Device::download(const void* source, void* values, int64_t bytes) {
  const Buffer staging = backend_->allocate_staging(round_up(bytes, 4));
  backend_->download(source, staging.get(), round_up(bytes, 4));
  wait();
  std::memcpy(values, staging.get(), bytes);
}

void Device::wait() {
  const auto fence = backend_->make_fence();
  fence->place();
  fence->wait();
}

Tensor Device::put_tensor(std::span<const float> values, DType dtype, int columns, int gap) {
  Tensor tensor = {nullptr, dtype, static_cast<int>(values.size() / columns), columns,
                   columns + gap};
  const int64_t row_bytes = tensor.stride * element_bytes(dtype);
  std::vector<uint8_t> bytes((tensor.rows + 1) * row_bytes, 0xff);
  for (int row = 0; row < tensor.rows; ++row) {
    narrow(values.subspan(int64_t{row} * columns, columns), dtype, &bytes[row * row_bytes]);
  }
  tensor.data = put(bytes);
  return tensor;
}

Tensor Device::blank_tensor(DType dtype, int rows, int columns) {
  const std::vector<uint8_t> bytes(int64_t{rows + 1} * columns * element_bytes(dtype), 0xff);
  return Tensor::dense(put(bytes), dtype, rows, columns);
}

Floats Device::read_tensor(Tensor tensor) {
  const int64_t row_bytes = tensor.stride * element_bytes(tensor.dtype);
  const std::vector<uint8_t> bytes = read(tensor.row<uint8_t>(0), (tensor.rows + 1) * row_bytes);
  Floats values(int64_t{tensor.rows} * tensor.columns);
  for (int64_t row = 0; row <= tensor.rows; ++row) {
    const uint8_t* start = &bytes[row * row_bytes];
    const size_t columns = row < tensor.rows ? tensor.columns : 0;
    widen(tensor.dtype, start, {values.data() + row * tensor.columns, columns});
    EXPECT_TRUE(std::all_of(start + columns * element_bytes(tensor.dtype), start + row_bytes,
                            [](uint8_t byte) { return byte == 0xff; }))
        << "a write fell outside the tensor, in row " << row;
  }
  return values;
}

DeviceBatch::DeviceBatch(Device& device, const BackendOptions& options) : device_(device) {
  const int rows = options.max_rows;
  const int tokens = std::max(options.max_tokens, rows);
  SlotState& state = batch_.state;
  state.slots = rows + 1;
  state.table_pages = ceil_div(options.context_tokens, options.page_tokens);
  const int64_t entries = int64_t{kGroups} * state.slots * state.table_pages;
  state.lengths = device.zeros<int32_t>(state.slots);
  state.last_tokens = device.zeros<TokenId>(state.slots);
  state.page_tables = device.zeros<int32_t>(entries);

  batch_.rows = device.zeros<BatchRow>(rows);
  batch_.sampled = device.zeros<SampledRow>(rows);
  batch_.fed_tokens = device.zeros<TokenId>(tokens);
  batch_.binding_count = device.zeros<int32_t>(1);
  batch_.bindings = device.zeros<PageBinding>(entries);

  batch_.tokens = device.zeros<TokenId>(tokens);
  batch_.positions = device.zeros<int32_t>(tokens);
  batch_.token_slots = device.zeros<int32_t>(tokens);
  batch_.row_lengths = device.zeros<int32_t>(rows);
  batch_.sampled_tokens = device.zeros<int32_t>(rows);
}

const Batch& DeviceBatch::upload(Step step) {
  BatchShape& shape = batch_.shape;
  shape = {.sampled_rows = static_cast<int>(step.sampled.size())};
  for (BatchRow& row : step.rows) {
    SAPWOOD_CHECK(row.token_count > 1 || shape.single_rows == shape.rows);
    row.first_token = shape.tokens;
    shape.rows += 1;
    shape.tokens += row.token_count;
    shape.single_rows += row.token_count == 1 ? 1 : 0;
    shape.longest_row = std::max(shape.longest_row, row.token_count);
  }
  step.tokens.resize(shape.tokens);
  device_.write(batch_.rows, step.rows);
  device_.write(batch_.sampled, step.sampled);
  device_.write(batch_.fed_tokens, step.tokens);
  device_.write(batch_.binding_count, {static_cast<int32_t>(step.bindings.size())});
  device_.write(batch_.bindings, step.bindings);
  return batch_;
}

}  // namespace sapwood
