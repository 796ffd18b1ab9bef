// Llama's block, which many other families use with settings of their own.
#pragma once

#include "models/dense.h"

namespace sapwood {

Blueprint llama_blueprint(const DenseSettings& settings);

}  // namespace sapwood
