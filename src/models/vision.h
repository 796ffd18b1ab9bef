// The settings that vision towers spell alike.
#pragma once

#include <string_view>
#include <vector>

#include "checkpoint/config.h"
#include "layers/vision_settings.h"
#include "models/families.h"

namespace sapwood {

// `vision_config`, with the keys that it leaves out.
Config read_vision_config(const Config& config, std::initializer_list<Json::Member> defaults);

Nonlinearity read_nonlinearity(const Config& vision);

// Adds the tower to a decoder's blueprint, once it has checked that the two fit.
Blueprint with_vision(Blueprint decoder, const Config& config, VisionSettings vision);

}  // namespace sapwood
