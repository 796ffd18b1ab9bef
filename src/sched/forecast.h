// Admission's guess at how many more pages a batch will need. A wrong guess costs time, as an idle
// slot or a retraction, and never changes a result.
#pragma once

#include <cstdint>
#include <vector>

#include "format/cache_layout.h"
#include "sched/sequence.h"
#include "step/progress.h"

namespace sapwood {

// Learns how much of its allowance a request will use.
class GrowthEstimate {
 public:
  explicit GrowthEstimate(float conservativeness) : conservativeness_(conservativeness) {}

  int growth_tokens(const Sequence& sequence) const;

  void on_queue(int waiting, int running);
  void on_step();
  void on_retraction();
  void on_finish(FinishReason reason, int output_tokens);

 private:
  float conservativeness_;
  float share_ = 1;            // of the growth that counts
  float caution_ = 1;          // rises with each retraction, and fades
  float usual_output_ = 1024;  // a generous length for an output that its limit does not cut short
};

// One sequence's use of pages, now and as expected.
struct Demand {
  int confirmed_tokens = 0;
  int known_tokens = 0;
  int growth_tokens = 0;
  int hit_pages = 0;  // presumed shared, so that its end does not free them
  int covered_pages = 0;
};

class Forecast {
 public:
  // Rows are planned up to `lookahead_tokens` past what is confirmed.
  Forecast(int page_tokens, int lookahead_tokens)
      : page_tokens_(page_tokens), lookahead_tokens_(lookahead_tokens) {}

  void add(const Demand& demand) { insert(demand); }

  // Whether, with one sequence more, a group will at no time need more than `spare_pages` beyond
  // those held now.
  bool has_room_for(const Demand& newcomer, const Retention& retention, int spare_pages);

 private:
  std::vector<Demand>::iterator insert(const Demand& demand);
  int growth_pages(const Demand& demand, const Retention& retention) const;
  int64_t peak_growth_pages(const Retention& retention) const;

  int page_tokens_;
  int lookahead_tokens_;
  std::vector<Demand> demands_;
  bool sorted_ = false;  // the one that will end last comes first
};

}  // namespace sapwood
