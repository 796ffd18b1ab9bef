// Finds the decoding rows that share a prefix, from their page tables alone: two rows that have the
// same page have the same tokens up to its end. One block, with a thread for each row. Bound by
// latency.
#include "backend/cuda/kernels/launch.cuh"
#include "backend/cuda/kernels/primitives.cuh"
#include "backend/cuda/kernels/shared_prefixes.h"

namespace sapwood::cuda {
namespace {

constexpr int kThreads = kMostSharingRows;
constexpr int kNobody = -1;
constexpr int kLeastMembers = 4;
constexpr int kLeastTokens = 256;  // of a prefix, and of a piece
constexpr int kGrainTokens = 64;   // prefixes and pieces are multiples of this
constexpr int kMostPieces = 32;
// Attending to prefixes takes about as long as reading this many positions more.
constexpr int kLeastSavedTokens = 8192;

// The rows that share a prefix. Its leader's thread keeps it.
struct Team {
  int members;
  int tokens;
  int pieces;
  int first_member;
  int first_partial;
};

struct Shared {
  Team teams[kThreads];
  int pages[kThreads];
  int owners[2 * kThreads];  // a hash table of the rows that stand for pages
  int members;               // of all teams, as are the next
  int partials;
  int tiles;
};

// A row's old positions.
struct History {
  __device__ History(const Batch& batch, const PrefixLayout& layout, int row)
      : page_shift(layout.page_shift) {
    if (row < batch.shape.single_rows) {
      pages = batch.state.page_table(layout.group, batch.token_slots[row]);
      tokens = batch.positions[row];
    }
  }

  __device__ int page_before(int position) const { return pages[(position - 1) >> page_shift]; }

  int page_shift;
  const int32_t* pages = nullptr;
  int tokens = 0;
};

// The first row to have asked for this row's page.
__device__ int owner_of(int page, Shared& shared) {
  for (unsigned place = page * 0x9e3779b1U >> 16;; ++place) {
    const int owner = atomicCAS(&shared.owners[place % (2 * kThreads)], kNobody, threadIdx.x);
    if (owner == kNobody || shared.pages[owner] == page) {
      return owner == kNobody ? threadIdx.x : owner;
    }
  }
}

struct Membership {
  int leader = kNobody;
  int rank = 0;
  int tokens = 0;  // known to be shared
};

// A row joins the longest prefix that enough others have too, to within a factor of two.
__device__ Membership join_team(const History& history, Shared& shared) {
  const int longest = block_reduce(history.tokens, Max{});
  Membership own;
  for (int tokens = longest > 0 ? 1 << (31 - __clz(longest)) : 0; tokens >= kLeastTokens;
       tokens /= 2) {
    const bool seeks = own.leader == kNobody && history.tokens >= tokens;
    shared.owners[threadIdx.x] = shared.owners[kThreads + threadIdx.x] = kNobody;
    if (seeks) {
      shared.pages[threadIdx.x] = history.page_before(tokens);
      shared.teams[threadIdx.x] = {.members = 0, .tokens = INT32_MAX};
    }
    __syncthreads();
    const int leader = seeks ? owner_of(shared.pages[threadIdx.x], shared) : kNobody;
    const int rank = seeks ? atomicAdd(&shared.teams[leader].members, 1) : 0;
    __syncthreads();
    if (seeks && shared.teams[leader].members >= kLeastMembers) {
      own = {leader, rank, tokens};
    }
    __syncthreads();
  }
  return own;
}

// How far two histories agree, given that they do for `known` positions.
__device__ int common_tokens(const History& own, const History& other, int known) {
  int low = known / kGrainTokens;
  for (int high = min(own.tokens, other.tokens) / kGrainTokens; low < high;) {
    const int middle = (low + high + 1) / 2;
    if (own.page_before(middle * kGrainTokens) == other.page_before(middle * kGrainTokens)) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return low * kGrainTokens;
}

// The members take turns at listing their team's tiles.
__device__ void list_tiles(const Team& team, int rank, int slot, int tile_rows, Shared& shared,
                           PrefixPlan& plan) {
  const int grains = team.tokens / kGrainTokens;
  for (int tile = rank; tile < team.pieces * ceil_div(team.members, tile_rows);
       tile += team.members) {
    const int piece = tile % team.pieces;
    const int skipped = tile / team.pieces * tile_rows;
    plan.tiles[atomicAdd(&shared.tiles, 1)] = {
        .first_member = team.first_member + skipped,
        .members = min(tile_rows, team.members - skipped),
        .first_partial = team.first_partial + piece * team.members + skipped,
        .slot = slot,
        .first_key = grains * piece / team.pieces * kGrainTokens,
        .end_key = grains * (piece + 1) / team.pieces * kGrainTokens,
    };
  }
}

// Never releases early, and fences at its end, because attention reads the plan before it waits.
__global__ void __launch_bounds__(kThreads)
    plan_prefixes_kernel(const __grid_constant__ Batch batch, PrefixLayout layout,
                         PrefixPlan* plan) {
  __shared__ Shared shared;
  const int row = threadIdx.x;
  if (row == 0) {
    shared.members = shared.partials = shared.tiles = 0;
  }
  const History history(batch, layout, row);
  const auto [leader, rank, known] = join_team(history, shared);
  Team& team = shared.teams[max(leader, 0)];
  if (leader != kNobody) {
    atomicMin(&team.tokens, common_tokens(history, {batch, layout, leader}, known));
  }
  __syncthreads();
  const int tokens = leader != kNobody ? team.tokens : 0;
  const int total_tokens = block_reduce(tokens, Sum{});
  const bool pays = block_reduce(row != leader ? tokens : 0, Sum{}) >= kLeastSavedTokens;
  if (row == leader) {
    const int piece_tokens = max(kLeastTokens, ceil_div(total_tokens, kSparePartials));
    team.pieces = min(kMostPieces, ceil_div(tokens, piece_tokens));
    team.first_member = atomicAdd(&shared.members, team.members);
    team.first_partial = atomicAdd(&shared.partials, team.members * team.pieces);
  }
  __syncthreads();

  await_inputs();
  plan->rows[row] = {};
  if (pays && leader != kNobody) {
    plan->rows[row] = {tokens, team.pieces, team.first_partial + rank, team.members};
    plan->members[team.first_member + rank] = row;
    list_tiles(team, rank, batch.token_slots[leader], layout.tile_rows, shared, *plan);
  }
  __syncthreads();
  if (row == 0) {
    plan->tile_count = shared.tiles;
  }
  __threadfence();
}

}  // namespace

void plan_prefixes(const Queue& queue, const Batch& batch, const PrefixLayout& layout,
                   PrefixPlan* plan) {
  launch(queue, plan_prefixes_kernel, {dim3(1), kThreads}, batch, layout, plan);
}

}  // namespace sapwood::cuda
