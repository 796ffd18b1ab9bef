// One step of the model, as the scheduler asks for it and the executor answers. A plan holds no
// pointers and knows no phases: prefill chunks and decoding differ only in their numbers.
#pragma once

#include <cstdint>
#include <vector>

#include "base/id.h"
#include "step/request.h"

namespace sapwood {

using StepId = Id<struct StepTag, int64_t>;
using SlotId = Id<struct SlotTag>;  // a running sequence's place in the executor
using PageId = Id<struct PageTag>;  // within one cache group and tier
using TransferId = Id<struct TransferTag, int64_t>;

// Sets one entry of a slot's page table before the step runs. Entry i covers the i-th run of
// `page_tokens` positions; in a snapshot group, entry 0 is the live state.
struct PageBinding {
  int32_t group = 0;
  SlotId slot;
  int32_t index = 0;
  PageId page;
};

// Copies every plane of a page.
struct PageCopy {
  int32_t group = 0;
  PageId source;
  PageId target;
};

struct StepRow {
  SlotId slot;
  uint32_t generation = 0;  // of the slot, so that the result of an earlier tenant is dropped

  // The row feeds `token_count` tokens from `StepPlan::tokens`, the first at position `start`.
  // With a count of 0 it feeds the slot's last sampled token at the slot's true length. Only the
  // executor knows those two while a step is in flight, so `start` is then an upper bound.
  int32_t token_count = 0;
  int32_t start = 0;

  // How many of the last fed tokens predict a known prompt token whose logprob is wanted. When the
  // row samples, its very last token predicts the sample instead, and is not among them.
  int32_t scored_count = 0;
  TokenId next_prompt_token = -1;  // what follows the last token, unless the row samples

  bool samples = false;
  bool wants_logprob = false;  // of the sampled tokens
  int32_t top_count = 0;
  Sampling sampling;

  RequestId request{};
  int32_t watched_count = 0;  // from `StepPlan::watched`, to report with each of the row's scores

  // The rest concerns only a row that samples.
  int32_t bias_count = 0;  // from `StepPlan::biases`
  // The executor keeps what penalties need for each slot. A tenant's first sample starts that
  // afresh from its tokens so far, which come from `StepPlan::histories`: prompt, then output.
  int32_t history_count = 0;
  int32_t history_prompt_count = 0;
  bool masked = false;
  bool wants_state = false;

  // Whether the sample comes from logits other than the model's own.
  bool is_adjusted() const {
    return samples && (masked || bias_count > 0 || sampling.penalties.any());
  }
};

// Steps run in the order of their ids. Rows come in any order.
struct StepPlan {
  StepId id;
  std::vector<PageBinding> bindings;
  std::vector<PageCopy> copies_before;  // restore snapshots
  std::vector<StepRow> rows;
  std::vector<TokenId> tokens;         // of all rows, in the order of the rows
  std::vector<PageCopy> copies_after;  // take snapshots

  // Of all rows, in the order of the rows.
  std::vector<TokenId> watched{};
  std::vector<TokenBias> biases{};
  std::vector<TokenId> histories{};

  // Of a tiered cache. Neither the step nor its restores may begin until the backup has run.
  TransferId after_backup{};
  std::vector<PageCopy> restores{};  // host to device; rows of this very step read them
};

struct Candidate {
  TokenId token = 0;
  float logprob = 0;
};

struct TokenScore {
  TokenId token = 0;
  float logprob = 0;
  std::vector<Candidate> top;    // most likely first
  std::vector<float> watched{};  // the logprobs of the request's watched tokens
};

// A token of a tree of drafts. The first is the row's last sample, and parents precede children.
struct DraftedToken {
  TokenId token = 0;
  int32_t parent = -1;
};

struct RowResult {
  SlotId slot;
  uint32_t generation = 0;
  int32_t token_count = 0;         // sampled: 0, 1, or more when a continuing row speculates
  std::vector<TokenScore> prompt;  // `scored_count` of them
  std::vector<TokenScore> output;  // one for each sampled token, if wanted
  std::vector<float> states{};     // [sampled tokens, width], if wanted
  int32_t drafted_tokens = 0;      // accepted or not
};

struct StepResult {
  StepId id;
  std::vector<RowResult> rows;  // in the order of the plan
  std::vector<TokenId> tokens;  // of all rows, in the order of the rows
};

// What an executor can hold; no plan exceeds it.
struct StepLimits {
  int slots = 0;           // running sequences, and so rows in a step
  int step_tokens = 0;     // tokens fed in one step
  int context_tokens = 0;  // positions of one sequence
  int max_advance = 1;     // tokens that a continuing row may cache and sample in one step
  std::vector<int> pages;  // for each cache group
};

}  // namespace sapwood
