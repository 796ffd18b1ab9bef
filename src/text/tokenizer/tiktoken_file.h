// Reads Kimi's tiktoken.model, as the tokenizer.json that it amounts to. The file holds only the
// tokens and their ranks; the rest is in Python beside it, which never runs, and is restated here.
#pragma once

#include <string_view>

#include "text/tokenizer/tokenizer_file.h"

namespace sapwood::tokenization {

// `config` is tokenizer_config.json, which names the special tokens.
TokenizerFile parse_tiktoken_file(std::string_view text, const Json& config);

}  // namespace sapwood::tokenization
