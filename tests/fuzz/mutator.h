// Changes inputs in ways that keep their syntax. Changing bytes alone seldom gets past a parser to
// the code that uses what it has read.
#pragma once

#include <map>
#include <random>

#include "base/json.h"
#include "fuzz/target.h"

namespace sapwood::fuzz {

class Mutator {
 public:
  // Changes a text as bytes, and keeps it within `max_bytes`.
  using ByteMutator = void (*)(std::string& text, size_t max_bytes);

  Mutator(const Target& target, ByteMutator mutate_bytes);

  const Texts& dictionary() const { return words_; }
  std::string mutate(std::string input, size_t max_bytes, unsigned seed);

 private:
  // A value inside a document, and the key that it stands under.
  struct Place {
    Json* value;
    std::string_view key;
  };

  static void list_places(Place place, std::vector<Place>& places);
  void learn(Json seed);
  void mutate_value(Place place);
  void mutate_container(Place place);
  void replace_word(std::string& text);
  size_t below(size_t count) { return random_() % count; }
  const auto& any_of(const auto& list) { return list[below(list.size())]; }

  ByteMutator mutate_bytes_;
  std::minstd_rand random_;
  Texts words_;
  Json::Array edge_values_;
  // What the seeds have under each key, and in the objects under each key.
  std::map<std::string, Json::Array, std::less<>> values_;
  std::map<std::string, Json::Object, std::less<>> members_;
  Json::Object all_members_;
};

}  // namespace sapwood::fuzz
