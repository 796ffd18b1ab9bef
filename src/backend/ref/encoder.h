// The reference ops of encoders.
#pragma once

#include <memory>

#include "ops/encoder.h"

namespace sapwood::ref {

std::unique_ptr<EncoderOps> make_encoder_ops(const EncoderSpec& spec);

// These cost so little that the CPU back end uses them too.
void add_table_row(const TableArguments& arguments, int row);
void pool_segment(const PoolingArguments& arguments, int segment);

}  // namespace sapwood::ref
