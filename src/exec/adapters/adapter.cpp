#include "exec/adapters/adapter.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <map>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/sha256.h"

namespace sapwood {
namespace {

constexpr int kAlignmentBytes = 256;

// Terms by their numbers. A module that several parts share has one for each.
using TermsByModule = std::map<std::string_view, std::vector<int>>;

enum class Extent : uint8_t { kWhole, kOwn };

// Places a term for each projection, given its rank, and returns the bytes of the whole image.
int64_t lay_out(const AdapterShape& shape, Extent extent, std::vector<LowRankTerm>& terms) {
  int64_t bytes = round_up(std::ssize(terms) * int64_t{sizeof(LowRankTerm)}, kAlignmentBytes);
  for (size_t index = 0; index < terms.size(); ++index) {
    const Projection& projection = shape.projections[index];
    const int inputs = extent == Extent::kOwn ? projection.own_inputs.count : projection.inputs;
    const int outputs = extent == Extent::kOwn ? projection.own_outputs.count : projection.outputs;
    LowRankTerm& term = terms[index];
    const bool is_held = extent == Extent::kWhole || !projection.is_elsewhere();
    term.rank = is_held ? round_up(term.rank, LowRankTerm::kRankStep) : 0;
    const int64_t rank_bytes = int64_t{term.rank} * element_bytes(shape.dtype);
    term.down_offset = bytes;
    term.up_offset = bytes + round_up(rank_bytes * inputs, kAlignmentBytes);
    bytes = term.up_offset + rank_bytes * round_up(outputs, LowRankTerm::kOutputStep);
  }
  return bytes;
}

// A projection as the module of this name holds it.
Projection seen_from(const std::string& name, Projection projection) {
  Projection::Stacked& stacked = projection.stacked;
  if (name != stacked.module) {
    stacked = {.members = 1};
    return projection;
  }
  projection.module_outputs = stacked.parts * projection.outputs;
  projection.first_row = stacked.part * (stacked.interleaved ? 1 : projection.outputs);
  projection.runs = stacked.interleaved ? projection.outputs : 1;
  return projection;
}

const std::vector<int>& check_module(const std::string& name, const PeftModule& module,
                                     const AdapterShape& shape, const TermsByModule& terms) {
  const auto found = terms.find(name);
  if (found == terms.end()) {
    throw StartupError(
        "it adapts {}, which the model lacks, --lora-target-modules leaves out (as {}), or is not "
        "supported",
        name, targets_of(name).front());
  }
  const Projection projection = seen_from(name, shape.projections[found->second.front()]);
  if (module.down.columns() != projection.module_inputs() ||
      module.up.rows() != projection.module_outputs) {
    throw StartupError("its {} has {} inputs and {} outputs, but the model's has {} and {}", name,
                       module.down.columns(), module.up.rows(), projection.module_inputs(),
                       projection.module_outputs);
  }
  if (module.members != projection.stacked.members) {
    throw StartupError("its {} is for {} experts, but the model has {}", name, module.members,
                       projection.stacked.members);
  }
  if (module.rank() > shape.max_rank) {
    throw StartupError("its {} has rank {}, but --max-lora-rank is {}", name, module.rank(),
                       shape.max_rank);
  }
  return found->second;
}

std::vector<float> transpose(std::span<const float> values, int64_t rows) {
  const int64_t columns = std::ssize(values) / rows;
  std::vector<float> turned(values.size());
  for (int64_t index = 0; index < std::ssize(values); ++index) {
    turned[index % columns * rows + index / columns] = values[index];
  }
  return turned;
}

// The values of a module, which give each of its projections two factors.
struct Factors {
  // [count, rank]
  std::vector<float> rows_of_up(const Projection& projection, int count) const {
    std::vector<float> rows(int64_t{count} * rank);
    float* next = rows.data();
    for (int row = 0; row < count; ++row) {
      const float* values =
          &up[int64_t{projection.module_row(row)} * rank * members + projection.stacked.member];
      for (int index = 0; index < rank; ++index) {
        *next++ = values[index * members];
      }
    }
    return rows;
  }

  void write(const Projection& projection, const LowRankTerm& term, DType dtype,
             std::byte* image) const {
    const size_t count = down.size() / members;
    const std::span own_down = std::span(down).subspan(projection.stacked.member * count, count);
    std::vector<float> rows;
    if (projection.transposed) {
      narrow(transpose(rows_of_up(projection, projection.inputs), projection.inputs), dtype,
             image + term.down_offset);
      rows = transpose(own_down, rank);
    } else {
      narrow(own_down, dtype, image + term.down_offset);
      rows = rows_of_up(projection, projection.outputs);
    }
    const int64_t row_bytes = int64_t{term.rank} * element_bytes(dtype);
    for (int64_t output = 0; output < projection.outputs; ++output) {
      narrow(std::span(rows).subspan(output * rank, rank), dtype,
             image + term.up_offset + output * row_bytes);
    }
  }

  std::vector<float> down;
  std::vector<float> up;
  int rank = 0;
  int members = 0;
};

std::vector<float> read_finite(const WeightSource& factor) {
  std::vector<float> values = factor.to_floats();
  if (!std::ranges::all_of(values, [](float value) { return std::isfinite(value); })) {
    throw StartupError("tensor {} holds a value that is not finite", factor.name);
  }
  return values;
}

// This is part of the stored format, since pages in a store are keyed by it.
Digest extend_hash(const Digest& hash, const std::string& name, const PeftModule& module,
                   std::span<const float> down, std::span<const float> up) {
  const std::string heading =
      format("{} {} {:08x}\n", name, module.rank(), std::bit_cast<uint32_t>(module.scale));
  return sha256({std::as_bytes(std::span(hash)), std::as_bytes(std::span(heading)),
                 std::as_bytes(down), std::as_bytes(up)});
}

}  // namespace

bool AdapterShape::is_divided() const {
  return std::ranges::any_of(projections, [](const Projection& each) {
    return each.own_inputs.count < each.inputs || each.own_outputs.count < each.outputs;
  });
}

std::vector<std::byte> AdapterShape::own_part_of(std::span<const std::byte> image,
                                                 std::span<const int> terms) const {
  std::vector<LowRankTerm> whole(projections.size());
  const size_t table_bytes = whole.size() * sizeof(LowRankTerm);
  for (size_t index = 0; index < whole.size(); ++index) {
    std::memcpy(&whole[index], &image[terms[index] * sizeof(LowRankTerm)], sizeof(LowRankTerm));
  }
  std::vector<LowRankTerm> own = whole;
  std::vector<std::byte> part(lay_out(*this, Extent::kOwn, own));
  std::memcpy(part.data(), own.data(), table_bytes);

  const int64_t value_bytes = element_bytes(dtype);
  const auto copy = [&](int64_t source, int64_t first, int64_t count, int64_t target) {
    std::ranges::copy(image.subspan(source + first * value_bytes, count * value_bytes),
                      part.begin() + target);
  };
  for (size_t index = 0; index < projections.size(); ++index) {
    const Projection& projection = projections[index];
    const auto [first_input, inputs] = projection.own_inputs;
    const int64_t rank = own[index].rank;
    for (int64_t row = 0; row < rank; ++row) {
      copy(whole[index].down_offset, row * projection.inputs + first_input, inputs,
           own[index].down_offset + row * inputs * value_bytes);
    }
    copy(whole[index].up_offset, projection.own_outputs.first * rank,
         projection.own_outputs.count * rank, own[index].up_offset);
  }
  return part;
}

int64_t AdapterShape::largest_image_bytes() const {
  std::vector<LowRankTerm> terms(projections.size(), {.rank = max_rank});
  return lay_out(*this, Extent::kOwn, terms);
}

std::vector<int> AdapterShape::terms_in(const AdapterShape& whole) const {
  const auto undivided = [](Projection projection) {
    projection.own_inputs = projection.own_outputs = {};
    return projection;
  };
  std::vector<int> terms;
  auto next = whole.projections.begin();
  for (const Projection& own : projections) {
    next = std::ranges::find(next, whole.projections.end(), undivided(own), undivided);
    if (next == whole.projections.end()) {
      throw StartupError("stages cannot adapt {}, which the config does not foretell", own.module);
    }
    terms.push_back(static_cast<int>(next++ - whole.projections.begin()));
  }
  return terms;
}

Adapter::Adapter(const PeftAdapter& modules, const AdapterShape& shape, bool is_pinned)
    : identity("lora1:"), pinned(is_pinned) {
  std::vector<LowRankTerm> terms(shape.projections.size());
  TermsByModule terms_of;
  for (int index = 0; index < std::ssize(terms); ++index) {
    terms_of[shape.projections[index].module].push_back(index);
    terms_of[shape.projections[index].stacked.module].push_back(index);
  }
  for (const auto& [name, module] : modules) {
    for (const int index : check_module(name, module, shape, terms_of)) {
      const Projection& projection = shape.projections[index];
      if (terms[index].rank > 0) {
        throw StartupError("it adapts {} twice", projection.module);
      }
      terms[index] = {.rank = module.rank(), .scale = module.scale * projection.scale};
    }
  }
  image.resize(lay_out(shape, Extent::kWhole, terms));
  std::memcpy(image.data(), terms.data(), terms.size() * sizeof(LowRankTerm));

  Digest hash{};
  for (const auto& [name, module] : modules) {
    const Factors factors{read_finite(module.down), read_finite(module.up), module.rank(),
                          module.members};
    hash = extend_hash(hash, name, module, factors.down, factors.up);
    for (const int index : terms_of[name]) {
      factors.write(seen_from(name, shape.projections[index]), terms[index], shape.dtype,
                    image.data());
    }
  }
  for (const uint8_t byte : hash) {
    identity += format("{:02x}", byte);
  }
}

}  // namespace sapwood
