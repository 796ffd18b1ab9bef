// The convolution, the scan and the gates of hybrid models, and the mixing of residual streams.
//
// The scan takes one strip of a state, laid out as in recurrence_kernels.h, through a row's tokens.
// Memory bounds its speed for one token, and arithmetic for many, since the strip then stays in the
// cache. The other kernels are passes over one token's floats.
#pragma once

#include <cmath>

#include "backend/cpu/kernels/rows.h"

SAPWOOD_BEGIN_KERNELS

inline void convolve(const RecurrenceSpec& spec, const FilterInputs& inputs, float* output) {
  const int channels = spec.channels();
  for (int index = 0; index < channels; index += kLanes) {
    const int left = channels - index;
    Floats sum = load_first(spec.filter_bias + index, left);
    for (int tap = 0; tap < RecurrenceSpec::kTaps; ++tap) {
      sum = fma(load_first(spec.filter + tap * channels + index, left),
                load_first(inputs[tap] + index, left), sum);
    }
    store_first(output + index, sum * sigmoid(sum), left);
  }
  const int size = spec.key_size;
  for (int head = 0; spec.is_delta() && head < 2 * spec.key_heads; ++head, output += size) {
    const float factor = inverse_rms(output, size, RecurrenceSpec::kLengthEpsilon / size) /
                         (head < spec.key_heads ? size : std::sqrt(size));
    for (int index = 0; index < size; index += kLanes) {
      store_first(output + index, load_first(output + index, size - index) * factor, size - index);
    }
  }
}

inline void floored_decays(const RecurrenceSpec& spec, const float* steps, float* decays) {
  for (int head = 0; head < spec.value_heads; ++head) {
    const int end = (head + 1) * spec.head_steps();
    for (int index = head * spec.head_steps(); index < end; index += kLanes) {
      const int left = end - index;
      const Floats step =
          load_first(steps + index, left) + load_first(spec.step_bias + index, left);
      store_first(decays + index, exp(sigmoid(step * spec.rates[head]) * spec.decay_floor), left);
    }
  }
}

// A token needs the strip twice: to recall, and then to update and answer. One pass does the second
// for a token and the first for the next.
class Scan {
 public:
  static void run(const ScanTask& task) {
    Scan scan(task);
    scan.pass<false, true>(-1);
    for (int token = 0; token + 1 < task.qkv.rows; ++token) {
      scan.pass<true, true>(token);
    }
    scan.pass<true, false>(task.qkv.rows - 1);
  }

 private:
  static constexpr int kVectors = kStripColumns / kLanes;

  explicit Scan(const ScanTask& task) : task_(task), spec_(task.spec) {}

  int columns_left(int vector) const {
    return spec_.value_size - task_.first_column - vector * kLanes;
  }

  // Returns the update of one vector of columns, and starts their output.
  Floats begin_token(int token, int vector, Floats& output) const {
    const float* values =
        task_.qkv.row<float>(token) + spec_.value_column(task_.head) + task_.first_column;
    const Floats value = load_first(values + vector * kLanes, columns_left(vector));
    output = value * spec_.skips[task_.head];
    return (spec_.is_delta() ? value - recalled_[vector] : value) *
           task_.strengths.row<float>(token)[task_.head];
  }

  template <bool kUpdates, bool kRecalls>
  void pass(int token) {
    const int current = kUpdates ? token : 0;
    const int next = kRecalls ? token + 1 : 0;
    const float* query = task_.qkv.row<float>(current) + spec_.query_column(task_.head);
    const float* key = task_.qkv.row<float>(current) + spec_.key_column(task_.head);
    const float* next_key = task_.qkv.row<float>(next) + spec_.key_column(task_.head);
    const float* decay = task_.decays.row<float>(next) + task_.head * spec_.head_steps();
    const int decay_stride = spec_.is_channelwise() ? 1 : 0;

    Floats updates[kVectors] = {};
    Floats outputs[kVectors] = {};
    Floats recalled[kVectors] = {};
    SAPWOOD_UNROLL
    for (int vector = 0; vector < (kUpdates ? kVectors : 0); ++vector) {
      updates[vector] = begin_token(token, vector, outputs[vector]);
    }
    float* cells = task_.strip;
    for (int channel = 0, size = spec_.key_size; channel < size; ++channel, decay += decay_stride) {
      const Floats keys = splat(key[channel]);
      const Floats queries = splat(query[channel]);
      const Floats decays = splat(*decay);
      const Floats next_keys = splat(next_key[channel]);
      SAPWOOD_UNROLL
      for (int vector = 0; vector < kVectors; ++vector, cells += kLanes) {
        Floats state = load(cells);
        if constexpr (kUpdates) {
          state = fma(keys, updates[vector], state);
          outputs[vector] = fma(queries, state, outputs[vector]);
        }
        if constexpr (kRecalls) {
          state *= decays;
          recalled[vector] = fma(next_keys, state, recalled[vector]);
        }
        store(cells, state);
      }
    }
    float* output =
        task_.output.row<float>(current) + task_.head * spec_.value_size + task_.first_column;
    SAPWOOD_UNROLL
    for (int vector = 0; vector < kVectors; ++vector) {
      recalled_[vector] = recalled[vector];
      if constexpr (kUpdates) {
        store_first(output + vector * kLanes, outputs[vector], columns_left(vector));
      }
    }
  }

  const ScanTask& task_;
  const RecurrenceSpec& spec_;
  Floats recalled_[kVectors] = {};
};

inline void apply_gates(OutputGateSpec::Kind kind, float* values, const float* gates, int count) {
  for (int index = 0; index < count; index += kLanes) {
    const int left = count - index;
    const Floats gate = load_first(gates + index, left);
    const Floats open = sigmoid(gate) * (kind == OutputGateSpec::Kind::kSigmoid ? splat(1) : gate);
    store_first(values + index, load_first(values + index, left) * open, left);
  }
}

inline void gate_output(const OutputGateSpec& spec, float* values, const float* gates, int count) {
  const bool gates_first = spec.kind == OutputGateSpec::Kind::kSiluFirst;
  if (gates_first) {
    apply_gates(spec.kind, values, gates, count);
  }
  for (int first = 0; spec.norm && first < count; first += spec.group_size) {
    normalize({spec.norm.scale + first, spec.norm.epsilon}, values + first, spec.group_size,
              values + first, false);
  }
  if (!gates_first) {
    apply_gates(spec.kind, values, gates, count);
  }
}

inline void mix_streams(const MixTask& task) {
  for (int index = 0; index < task.width; index += kLanes) {
    const int left = task.width - index;
    Floats sources[StreamWeightsSpec::kMaxStreams + 1];
    for (int source = 0; source < task.source_count; ++source) {
      sources[source] = load_first(task.sources[source] + index, left);
    }
    const float* weight = task.weights;
    for (int stream = 0; stream < task.output_count; ++stream) {
      Floats sum = {};
      for (int source = 0; source < task.source_count; ++source) {
        sum = fma(sources[source], splat(*weight++), sum);
      }
      store_first(task.output + stream * task.width + index, sum, left);
    }
  }
}

constexpr RecurrenceKernels kRecurrenceKernels = {convolve, floored_decays, Scan::run, gate_output,
                                                  mix_streams};

SAPWOOD_END_KERNELS
