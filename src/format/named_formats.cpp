#include "format/named_formats.h"

#include <algorithm>

#include "base/check.h"

namespace sapwood {
namespace {

using enum Element;

constexpr int kAll = Grid::kAll;
constexpr Grid kPerTensor{kF32, kAll, kAll};
constexpr Grid kPerRow{kF32};
constexpr InputFormat kGgufInputs{kI8, 32};

constexpr WeightFormat gguf(Element code, int zero, Grid scales, Grid super_scales = {}) {
  return {.code = code,
          .zero = zero,
          .scales = scales,
          .super_scales = super_scales,
          .inputs = kGgufInputs};
}

constexpr WeightFormat with_offsets(WeightFormat format) {
  format.offsets = format.scales;
  format.super_offsets = format.super_scales;
  return format;
}

constexpr auto kFormats = std::to_array<NamedFormat>({
    {"fp8", {.code = kE4M3, .scales = kPerTensor, .inputs = {kE4M3}}},
    {"fp8_static", {.code = kE4M3, .scales = kPerTensor, .inputs = {kE4M3, kAll, true}}},
    {"fp8_channel", {.code = kE4M3, .scales = kPerRow, .inputs = {kE4M3}}},
    {"fp8_block", {.code = kE4M3, .scales = {kF32, 128, 128}, .inputs = {kE4M3, 128}}},
    {"fp8_weights", {.code = kE4M3, .scales = kPerRow}},
    {"int8", {.code = kI8, .scales = kPerRow, .inputs = {kI8}}},
    {"int8_block", {.code = kI8, .scales = {kF32, 128, 128}, .inputs = {kI8, 128}}},
    {"int8_weights", {.code = kI8, .scales = kPerRow}},
    {"awq", {.code = kU4, .scales = {kF16, 128}, .zeros = {kU4, 128}}},
    {"gptq", {.code = kU4, .zero = 8, .scales = {kF16, 128}}},
    {"gptq_8", {.code = kI8, .scales = {kF16, 128}, .zeros = {kI8, 128}}},
    {"w4a16", {.code = kU4, .zero = 8, .scales = {kBF16, 32}}},
    {"w4afp8", {.code = kU4, .zero = 8, .scales = {kF32, 128}, .inputs = {kE4M3, kAll, true}}},
    {"qoq",
     with_offsets({.code = kU4, .scales = {kI8, 128}, .super_scales = {kF16}, .inputs = {kI8}})},
    {"qoq_channel", with_offsets({.code = kU4, .scales = {kF16}, .inputs = {kI8}})},
    {"nvfp4",
     {.code = kE2M1, .scales = {kE4M3, 16}, .super_scales = kPerTensor, .inputs = {kE2M1, 16}}},
    {"mxfp4", {.code = kE2M1, .scales = {kE8M0, 32}, .inputs = {kE4M3, 32}}},
    {"nf4", {.code = kNF4, .scales = {kF32, 64}}},
    {"q8_0", gguf(kI8, 0, {kF16, 32})},
    {"q4_0", gguf(kU4, 8, {kF16, 32})},
    {"q4_1", with_offsets(gguf(kU4, 0, {kF16, 32}))},
    {"q5_0", gguf(kU5, 16, {kF16, 32})},
    {"q5_1", with_offsets(gguf(kU5, 0, {kF16, 32}))},
    {"q2_k", with_offsets(gguf(kU2, 0, {kU4, 16}, {kF16, 256}))},
    {"q3_k", gguf(kU3, 4, {kI6, 16}, {kF16, 256})},
    {"q4_k", with_offsets(gguf(kU4, 0, {kU6, 32}, {kF16, 256}))},
    {"q5_k", with_offsets(gguf(kU5, 0, {kU6, 32}, {kF16, 256}))},
    {"q6_k", gguf(kU6, 32, {kI8, 16}, {kF16, 256})},
    {"iq4_nl", gguf(kIQ4NL, 0, {kF16, 32})},
    {"iq4_xs", gguf(kIQ4NL, 0, {kI6, 32}, {kF16, 256})},
});

}  // namespace

std::span<const NamedFormat> named_formats() {
  return kFormats;
}

const WeightFormat& named_format(std::string_view name) {
  const auto* found = std::ranges::find(kFormats, name, &NamedFormat::name);
  SAPWOOD_CHECK(found != kFormats.end());
  return found->format;
}

}  // namespace sapwood
