// One warp for each token. Lane l holds experts l, l + 32 and so on, and each slot is filled by one
// warp-wide maximum. Bound by latency: in a decoding step, memory idles until this has finished.
#include "backend/cuda/kernels/gate.cuh"
#include "backend/cuda/kernels/launch.cuh"
#include "backend/cuda/kernels/moe.h"
#include "backend/cuda/kernels/primitives.cuh"

namespace sapwood::cuda {
namespace {

constexpr int kWarps = 4;
static_assert(RouteSpec::kMaxSlots <= kWarpSize && RouteSpec::kMaxGroups <= kWarpSize);

// Keys order as merits do, NaN being lowest, and leave 0 for what cannot be chosen.
__device__ uint32_t key_of(float merit) {
  const uint32_t bits = __float_as_uint(fmaxf(merit, -INFINITY));
  return bits >> 31 ? ~bits : bits | 0x80000000;
}

// Logits in, scores out. Beyond the last expert, logits are minus infinity.
template <int kOwn>
__device__ void score(RouteSpec::Score kind, float (&values)[kOwn]) {
  if (kind == RouteSpec::Score::kSigmoid) {
    for (float& value : values) {
      value = logistic(value);
    }
    return;
  }
  float top = -INFINITY;
  for (const float value : values) {
    top = fmaxf(top, value);
  }
  top = warp_reduce(top, Max{});
  float total = 0;
  for (float& value : values) {
    value = __expf(value - top);
    total += value;
  }
  total = warp_reduce(total, Sum{});
  for (float& value : values) {
    value = __fdividef(value, total);
  }
}

// A bit for each group that is chosen. Lane g ranks group g, starting in a bank of its own.
__device__ uint32_t best_groups(const RouteSpec& spec, const float* merits) {
  const int lane = lane_index();
  const int size = spec.experts / spec.groups;
  float best = -INFINITY;
  float second = -INFINITY;
  if (lane < spec.groups) {
#pragma unroll 8
    for (int index = 0, member = lane % size; index < size; ++index) {
      const float merit = merits[lane * size + member];
      second = fmaxf(second, fminf(best, merit));
      best = fmaxf(best, merit);
      member = member + 1 == size ? 0 : member + 1;
    }
  }
  const uint32_t key = key_of(spec.group_leaders == 2 ? best + second : best);
  int ahead = 0;
  for (int other = 0; other < spec.groups; ++other) {
    const uint32_t other_key = __shfl_sync(kAllLanes, key, other);
    ahead += other_key > key || (other_key == key && other < lane);
  }
  return __ballot_sync(kAllLanes, lane < spec.groups && ahead < spec.chosen_groups);
}

// Lane s receives the expert with the s-th largest key.
template <int kOwn>
__device__ int choose(uint32_t (&keys)[kOwn], int count) {
  int chosen = 0;
  for (int slot = 0; slot < count; ++slot) {
    uint32_t best_key = 0;
    int best = 0;
#pragma unroll
    for (int own = 0; own < kOwn; ++own) {
      best = keys[own] > best_key ? own * kWarpSize + lane_index() : best;
      best_key = max(best_key, keys[own]);
    }
    const bool leads = best_key == __reduce_max_sync(kAllLanes, best_key);
    const int winner = __reduce_min_sync(kAllLanes, leads ? best : RouteSpec::kMaxExperts);
#pragma unroll
    for (int own = 0; own < kOwn; ++own) {
      keys[own] = own * kWarpSize + lane_index() == winner ? 0 : keys[own];
    }
    chosen = lane_index() == slot ? winner : chosen;
  }
  return chosen;
}

// Lane s brings the s-th chosen expert, and writes slot s.
__device__ void fill_slots(const RouteSpec& spec, int expert, const float* scores,
                           float shared_logit, int token, Routing routing) {
  const int lane = lane_index();
  float weight = lane < spec.chosen ? scores[expert] : 0;
  weight *= spec.renormalize ? spec.scale / (warp_reduce(weight, Sum{}) + 1e-20F) : spec.scale;
  if (lane >= spec.chosen) {
    expert = spec.experts + lane - spec.chosen;
    weight = spec.shared_gate ? logistic(shared_logit) : 1;
  }
  if (lane < spec.slots()) {
    routing.experts[token * spec.slots() + lane] = expert;
    routing.weights[token * spec.slots() + lane] = weight;
  }
}

template <int kOwn>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    route_kernel(RouteSpec spec, Tensor logits, Routing routing) {
  __shared__ float scores[kWarps][kOwn * kWarpSize];
  __shared__ float merits[kWarps][kOwn * kWarpSize];
  const int lane = lane_index();
  const int warp = warp_index();
  const int token = blockIdx.x * kWarps + warp;
  release_successor();
  float biases[kOwn];
#pragma unroll
  for (int own = 0, expert = lane; own < kOwn; ++own, expert += kWarpSize) {
    biases[own] = spec.bias != nullptr && expert < spec.experts ? spec.bias[expert] : 0;
  }
  await_inputs();
  if (token >= logits.rows) {
    return;
  }

  const float* row = static_cast<const float*>(logits.data) + token * logits.stride;
  const float shared_logit = spec.shared_gate ? row[spec.experts] : 0;
  float values[kOwn];
#pragma unroll
  for (int own = 0, expert = lane; own < kOwn; ++own, expert += kWarpSize) {
    values[own] = expert < spec.experts ? row[expert] : -INFINITY;
  }
  score(spec.score, values);
  uint32_t keys[kOwn];
#pragma unroll
  for (int own = 0, expert = lane; own < kOwn; ++own, expert += kWarpSize) {
    scores[warp][expert] = values[own];
    merits[warp][expert] = values[own] + biases[own];
    keys[own] = expert < spec.experts ? key_of(values[own] + biases[own]) : 0;
  }
  __syncwarp();
  if (spec.groups > 1) {
    const uint32_t groups = best_groups(spec, merits[warp]);
#pragma unroll
    for (int own = 0, expert = lane; own < kOwn; ++own, expert += kWarpSize) {
      const bool eligible = keys[own] != 0 && (groups >> expert / (spec.experts / spec.groups) & 1);
      keys[own] = eligible ? keys[own] : 0;
    }
  }

  fill_slots(spec, choose(keys, spec.chosen), scores[warp], shared_logit, token, routing);
}

}  // namespace

void route(const Queue& queue, const RouteSpec& spec, Tensor logits, Routing routing) {
  const int own = ceil_div(spec.experts, kWarpSize);
  const auto kernel = own <= 4    ? route_kernel<4>
                      : own <= 8  ? route_kernel<8>
                      : own <= 16 ? route_kernel<16>
                                  : route_kernel<RouteSpec::kMaxExperts / kWarpSize>;
  launch(queue, kernel, {dim3(ceil_div(logits.rows, kWarps)), kWarps * kWarpSize}, spec, logits,
         routing);
}

}  // namespace sapwood::cuda
