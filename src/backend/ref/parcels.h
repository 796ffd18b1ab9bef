// The ops for parcels on the host. They only move bytes, so the CPU back end has the same ones.
#pragma once

#include <functional>
#include <memory>

#include "ops/parcels.h"

namespace sapwood::ref {

// Calls `body` for each of `rows` rows, in any order.
using RowLoop = std::function<void(int rows, const std::function<void(int row)>& body)>;

void for_each_row_in_turn(int rows, const std::function<void(int row)>& body);

std::unique_ptr<ParcelOps> make_parcel_ops(const ParcelSpec& spec,
                                           RowLoop for_each_row = for_each_row_in_turn);

}  // namespace sapwood::ref
