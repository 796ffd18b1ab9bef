// The terms of adapters at each kind of site, against the reference.
#include "ops/low_rank.h"

#include <cstring>
#include <numeric>

#include "ops/device.h"

namespace sapwood {
namespace {

using Kind = LowRankSite::Kind;

constexpr int kAdapters = 3;
constexpr int kMaxRank = 48;
constexpr int kTokens = 75;

struct SiteCase {
  std::string name;
  LowRankSite site;
  bool has_float_sums = false;
  bool gathers = false;
};

// Terms take turns at every rank, 0 included.
std::vector<std::byte> make_image(const LowRankSite& site, DType dtype, int adapter) {
  std::vector<LowRankTerm> terms(site.term(site.members, 0));
  std::vector<std::byte> image(round_up(terms.size() * sizeof(LowRankTerm), 256));
  const auto append = [&](const Floats& values) {
    const int64_t offset = std::ssize(image);
    image.resize(offset + std::ssize(values) * element_bytes(dtype));
    narrow(values, dtype, image.data() + offset);
    return offset;
  };
  for (int index = site.first_term; index < std::ssize(terms); ++index) {
    const int rank = (index + adapter) % 4 * LowRankTerm::kRankStep;
    const int outputs = site.outputs((index - site.first_term) % site.parts);
    const int seed = 100 * index + adapter;
    terms[index] = {append(noise(seed, rank * site.inputs, 0.125F)),
                    append(noise(seed + 10, rank * round_up(outputs, LowRankTerm::kOutputStep))),
                    rank, 0.25F * static_cast<float>(1 + adapter)};
  }
  std::memcpy(image.data(), terms.data(), terms.size() * sizeof(LowRankTerm));
  return image;
}

// The last slot has no adapter.
AdapterBank put_bank(Device& device, const LowRankSite& site) {
  constexpr int64_t kImageBytes = 1 << 20;
  std::vector<std::byte> images;
  for (int adapter = 0; adapter < kAdapters; ++adapter) {
    std::vector<std::byte> image = make_image(site, device->activation_dtype(), adapter);
    SAPWOOD_CHECK(std::ssize(image) <= kImageBytes);
    image.resize(kImageBytes);
    images.insert(images.end(), image.begin(), image.end());
  }
  return {device.put(images), kImageBytes, device.put<int32_t>({2, 0, 1, AdapterBank::kNone})};
}

int32_t* put_indices(Device& device, int count, int limit) {
  std::vector<int32_t> indices(count);
  for (int index = 0; index < count; ++index) {
    indices[index] = (index * index / 3 + index) % limit;
  }
  return device.put(indices);
}

Floats adapt(const SiteCase& given, const Target& target) {
  const LowRankSite& site = given.site;
  Device device(target, {.max_rows = 4, .max_tokens = kTokens, .context_tokens = kTokens});
  const auto op = device->bind_low_rank({{site}, kMaxRank, kAdapters});
  device->finish_loading();

  const DType dtype = device->activation_dtype();
  const int rows = given.gathers ? 20 : kTokens;
  const int inputs = site.first_input(site.visits - 1) + site.inputs;
  const int columns = site.first_sum(site.visits - 1) + site.starts[site.parts];
  const LowRankOperands operands{
      .site = site,
      .input = site.kind == Kind::kTable
                   ? Tensor::dense(put_indices(device, rows, site.inputs), DType::kI32, rows, 1)
                   : device.put_tensor(noise(1, rows * inputs), dtype, inputs, 8),
      .sums = device.put_tensor(noise(2, rows * columns),
                                given.has_float_sums ? DType::kF32 : dtype, columns, 8),
      .gated = device.blank_tensor(dtype, rows, site.outputs(0)),
      .tokens = given.gathers ? put_indices(device, rows, kTokens) : nullptr,
      .routing = {put_indices(device, rows * site.visits, site.members),
                  device.put(noise(3, rows * site.visits))}};
  const Batch batch{.shape = {.tokens = kTokens}, .token_slots = put_indices(device, kTokens, 4)};
  const LowRankArguments arguments{operands, batch, put_bank(device, site)};
  op->begin(batch, arguments.bank);
  op->run(arguments);
  return device.read_tensor(site.gate == Gate::kNone ? operands.sums : operands.gated);
}

LowRankSite make_site(LowRankSite site, int inputs, const std::vector<int>& outputs) {
  site.first_term = 1;
  site.inputs = inputs;
  site.parts = static_cast<int>(outputs.size());
  std::partial_sum(outputs.begin(), outputs.end(), site.starts + 1);
  return site;
}

const std::vector<SiteCase> kSiteCases = {
    {"parts", make_site({}, 1096, {264, 40, 552})},
    {"gated", make_site({.gate = Gate::kSilu}, 72, {296, 296})},
    {"odd_parts", make_site({}, 64, {61, 1, 13})},
    {"head", make_site({}, 64, {1003}), true, true},
    {"table", make_site({.kind = Kind::kTable}, 1501, {72}), true},
    {"heads", make_site({.kind = Kind::kHeads, .members = 3, .visits = 3}, 40, {288})},
    {"experts_up", make_site({.kind = Kind::kExpertsUp, .members = 7, .visits = 3}, 72, {40, 40})},
    {"experts_down", make_site({.kind = Kind::kExpertsDown, .members = 7, .visits = 3}, 40, {264}),
     true},
};

using LowRank = CaseTest<SiteCase>;

TEST_P(LowRank, MatchesTheReference) {
  const Floats actual = adapt(test_case(), target());
  const int columns = static_cast<int>(actual.size()) / (test_case().gathers ? 20 : kTokens);
  EXPECT_TRUE(
      all_close(actual, reference_result(adapt), columns, target().name == "cuda" ? 1e-2 : 1e-5));
}

SAPWOOD_CASES_ON_FAST_TARGETS(LowRank, kSiteCases);

}  // namespace
}  // namespace sapwood
