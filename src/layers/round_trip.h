// One dispatch of tokens to the ranks of a stage, and the combination of what those answer. A dry
// run takes each token to as many ranks as any token can need.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "layers/step.h"
#include "ops/parcels.h"

namespace sapwood {

// What all trips of a sublayer share.
struct Waybill {
  ParcelSpec spec;
  int most_groups = 1;  // that the experts of one token can lie in
  std::unique_ptr<ParcelOps> ops{};
};

class RoundTrip {
 public:
  // `senders` holds the number of tokens that each rank has to send, and `longest` is no less than
  // any of them. `dispatch` is not kByStep.
  RoundTrip(Step& step, const Waybill& waybill, Dispatch dispatch, std::vector<int> senders,
            int longest);

  // Returns the tokens that came to this rank. Only with exact counts does the host wait for them.
  RoutedTokens dispatch(const RoutedTokens& own);
  // Room for this rank's answers to them, in float32.
  Tensor answers() const { return answers_; }
  // Adds the answers to this rank's own tokens to their rows, in the order of the ranks.
  void combine(Tensor output);

 private:
  int own_tokens() const { return senders_[step_.mesh().rank]; }
  Tensor allocate_parcels(int count) const;
  std::vector<Tensor> messages_in(Tensor outbox) const;
  void exchange_counts(Comm& comm);
  void exchange(Comm& comm, const std::vector<Tensor>& sent, const std::vector<Tensor>& received,
                const int32_t* counts) const;
  void communicate(const std::function<void(Comm&)>& work) const;

  Step& step_;
  const Waybill& waybill_;
  const ParcelSpec& spec_;
  Dispatch dispatch_;
  std::vector<int> senders_;
  // The most that any kind of dispatch needs, so that one dry run measures them all.
  int outbox_rows_ = 0;
  int inbox_rows_ = 0;

  Addresses addresses_;
  int32_t* arrived_counts_ = nullptr;  // [ranks] right after the addresses' counts
  std::vector<int> leaving_;           // by rank, the rows of the message to it
  std::vector<int> coming_;            // and of that from it
  Tensor arrived_rows_;                // whose memory the answers may take once they are complete
  Tensor answers_;
};

}  // namespace sapwood
