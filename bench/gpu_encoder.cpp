// Times an encoder's attention within segments on the GPU, for batches of texts and of images.
#include <cmath>
#include <cstdio>
#include <cstring>
#include <vector>

#include "backend/cuda/backend.h"
#include "ops/workbench.h"

namespace sapwood {
namespace {

struct Workload {
  const char* name;
  int heads;
  int head_size;
  int segments;
  int segment_tokens;
};

constexpr Workload kWorkloads[] = {
    {"MiniLM, sentences", 12, 32, 256, 32},     {"BERT-large, passages", 16, 64, 16, 512},
    {"XLM-R, documents", 16, 64, 2, 8192},      {"SigLIP", 16, 72, 8, 1024},
    {"ViT, windows", 16, 80, 128, 64},          {"ViT, whole image", 16, 80, 1, 8192},
    {"Qwen3-VL, 1344 pixels", 16, 72, 1, 7056}, {"heads of 128", 16, 128, 2, 4096}};

template <class T>
Buffer put(Backend& backend, const std::vector<T>& values) {
  const auto bytes = static_cast<int64_t>(values.size() * sizeof(T));
  const Buffer staging = backend.allocate_staging(bytes);
  Buffer buffer = backend.allocate(bytes);
  std::memcpy(staging.get(), values.data(), bytes);
  backend.upload(staging.get(), buffer.get(), bytes);
  const auto fence = backend.make_fence();
  fence->place();
  fence->wait();
  return buffer;
}

void measure(const Workload& work) {
  const int tokens = work.segments * work.segment_tokens;
  const int width = work.heads * work.head_size;
  const auto backend = cuda::make_backend({.max_rows = 1, .max_tokens = 1, .context_tokens = 16});
  const auto ops = backend->bind_encoder_ops(
      {work.heads, work.head_size, 1 / std::sqrt(static_cast<float>(work.head_size)), tokens});
  backend->finish_loading();

  std::vector<uint16_t> values(size_t{3} * tokens * width);
  WeightSource::from_noise("qkv", {std::ssize(values)}, {1, 0, 1})
      .read_as(DType::kBF16, 0, std::ssize(values), values.data());
  std::vector<int32_t> starts(work.segments + 1);
  for (int segment = 0; segment <= work.segments; ++segment) {
    starts[segment] = segment * work.segment_tokens;
  }
  const Buffer qkv = put(*backend, values);
  const Buffer device_starts = put(*backend, starts);
  const Buffer output = backend->allocate(int64_t{2} * tokens * width);
  const SegmentAttentionArguments arguments{
      {reinterpret_cast<const int32_t*>(device_starts.get()), work.segments},
      Tensor::dense(qkv.get(), DType::kBF16, tokens, 3 * width),
      Tensor::dense(output.get(), DType::kBF16, tokens, width)};
  const double seconds = replay_seconds(*backend, [&] { ops->run(arguments); });
  std::printf("%-22s %3d x %4d tokens, %d heads of %3d %8.1f us %5.0f TFLOP/s\n", work.name,
              work.segments, work.segment_tokens, work.heads, work.head_size, seconds * 1e6,
              4.0 * tokens * work.segment_tokens * width / seconds / 1e12);
}

}  // namespace
}  // namespace sapwood

int main() {
  if (const sapwood::Status usable = sapwood::cuda::probe(0); !usable) {
    std::fprintf(stderr, "%s\n", usable.error().message.c_str());
    return 1;
  }
  for (const auto& work : sapwood::kWorkloads) {
    sapwood::measure(work);
  }
}
