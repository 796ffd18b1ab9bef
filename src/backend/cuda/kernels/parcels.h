// The kernels of ParcelOps, each described by the call of the same name. Widths are multiples of 8.
#pragma once

#include "backend/cuda/kernels/queue.h"
#include "ops/parcels.h"

namespace sapwood::cuda {

void address_parcels(const Queue& queue, const ParcelSpec& spec, const RoutedTokens& tokens,
                     const Addresses& addresses, Tensor outbox);
void pack_parcels(const Queue& queue, const ParcelSpec& spec, const RoutedTokens& tokens,
                  const Addresses& addresses, Tensor outbox);
void unpack_parcels(const Queue& queue, const ParcelFormat& format, Tensor inbox, int room,
                    int32_t* counts, const RoutedTokens& tokens);
void clear_rows(const Queue& queue, Tensor output);
void combine_answers(const Queue& queue, const ParcelSpec& spec, Tensor answers,
                     const Addresses& addresses, Tensor output);

}  // namespace sapwood::cuda
