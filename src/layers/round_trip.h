// One dispatch of tokens to the ranks of a stage, and the combination of what those answer. It
// reads and writes host memory. A dry run touches none, and takes each token to as many ranks as
// any token can need.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "layers/parcel.h"
#include "layers/step.h"

namespace sapwood {

// Where the routed experts of a layer are.
struct ExpertHomes {
  std::vector<int> groups;  // for each expert, the expert group that holds it
  int most_groups = 0;      // that the experts of one token can lie in

  // The expert of a place that no token took. No rank holds it.
  int32_t nobody() const { return static_cast<int32_t>(groups.size()); }
};

class RoundTrip {
 public:
  struct Tokens {
    Tensor rows;  // normed, and of the activation type
    Routing routing;
  };

  // `senders` holds the number of tokens that each rank has to send. `dispatch` is not kByStep.
  RoundTrip(Step& step, Dispatch dispatch, const ParcelFormat& format, const ExpertHomes& homes,
            std::vector<int> senders);

  // Returns the tokens that came to this rank.
  Tokens dispatch(const Tokens& own);
  // Room for this rank's answers to them, in float32.
  Tensor answers() const { return answers_; }
  // Adds the answers to this rank's own tokens to their rows, in the order of the ranks.
  void combine(Tensor output);

 private:
  int own_tokens() const { return senders_[step_.mesh().rank]; }
  bool needs(Routing routing, int token, int rank) const;
  void address(Routing routing);
  std::vector<Tensor> pack(const Tokens& own);
  void exchange_counts(Comm& comm);
  void reserve_places();
  Tokens unpack(DType dtype);
  void communicate(const std::function<void(Comm&)>& work) const;

  Step& step_;
  Dispatch dispatch_;
  ParcelFormat format_;
  const ExpertHomes& homes_;
  std::vector<int> senders_;
  int most_parcels_ = 0;  // that this rank may send

  std::vector<int> sent_tokens_;  // for each parcel that leaves
  std::vector<Portion> sent_;     // by rank, of those parcels
  std::vector<Portion> arrived_;  // by rank, of the inbox and the answers
  Tensor inbox_;
  Tensor answers_;
};

}  // namespace sapwood
