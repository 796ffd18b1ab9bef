// The alphabet of byte-level vocabularies, which spells each byte as one printable character.
#pragma once

#include <string>

#include "text/tokenizer/words.h"

namespace sapwood::tokenization {

// Replaces the bytes of every word by their characters.
void spell_bytes(Words& words);

// The reverse, in place. A spelling with a character outside the alphabet stays as it is.
void read_spelled_bytes(std::string& spelling);

}  // namespace sapwood::tokenization
