#include "fuzz/mutator.h"

#include <algorithm>
#include <cctype>

namespace sapwood::fuzz {
namespace {

constexpr size_t kMaxWordBytes = 64;  // libFuzzer's limit

constexpr std::string_view kEdgeValues = R"([
  null, true, false, 0, 1, 2, -1, -2, 255, 256, 2147483647, 2147483648, -2147483648, 4294967296,
  4611686018427387904, 9223372036854775807, -9223372036854775808, 0.5, 1.0, -0.0, 1e-320, 1e-40,
  1e39, 1e308, -1e308, "", " ", "\u0000", "\n", "é🦜", "{}", "[", [], [[]], [null], [""], [0], [{}],
  {}, {"": null}])";

}  // namespace

Mutator::Mutator(const Target& target, ByteMutator mutate_bytes)
    : mutate_bytes_(mutate_bytes),
      words_(target.words != nullptr ? target.words() : Texts()),
      edge_values_(Json::parse(kEdgeValues)->as_array()) {
  for (const std::string& seed : target.seeds()) {
    if (Result<Json> document = Json::parse(seed)) {
      learn(*std::move(document));
    }
  }
  std::erase_if(words_,
                [](const auto& word) { return word.empty() || word.size() > kMaxWordBytes; });
  std::ranges::sort(words_);
  words_.erase(std::unique(words_.begin(), words_.end()), words_.end());
  SAPWOOD_CHECK(!words_.empty());
}

void Mutator::list_places(Place place, std::vector<Place>& places) {
  places.push_back(place);
  if (place.value->is_array()) {
    for (Json& item : place.value->as_array()) {
      list_places({&item, place.key}, places);
    }
  } else if (place.value->is_object()) {
    for (auto& [key, value] : place.value->as_object()) {
      list_places({&value, key}, places);
    }
  }
}

void Mutator::learn(Json seed) {
  std::vector<Place> places;
  list_places({&seed, ""}, places);
  for (const auto& [value, key] : places) {
    values_[std::string(key)].push_back(*value);
    words_.emplace_back(value->is_string() ? value->as_string() : key);
    for (size_t index = 0; value->is_object() && index < value->as_object().size(); ++index) {
      const Json::Member& member = all_members_.emplace_back(value->as_object()[index]);
      members_[std::string(key)].push_back(member);
      words_.push_back(member.first);
    }
  }
}

std::string Mutator::mutate(std::string input, size_t max_bytes, unsigned seed) {
  random_.seed(seed);
  Result<Json> document = all_members_.empty() || below(8) == 0 ? Error{} : Json::parse(input);
  if (document) {
    std::vector<Place> places;
    list_places({&*document, ""}, places);
    mutate_value(any_of(places));
    input = document->dump();
  } else if (below(2) == 0) {
    replace_word(input);
  } else {
    mutate_bytes_(input, max_bytes);
  }
  input.resize(std::min(input.size(), max_bytes));
  return input;
}

void Mutator::mutate_value(Place place) {
  Json& value = *place.value;
  const auto alike = values_.find(place.key);
  const size_t way = below(8);
  if (way < 2 && alike != values_.end()) {
    value = any_of(alike->second);
  } else if (way == 2) {
    value = below(2) == 0 ? Json::array({value}) : any_of(all_members_).second;
  } else if (way > 3 && (value.is_array() || value.is_object())) {
    mutate_container(place);
  } else if (way > 3 && value.is_string()) {
    std::string text = value.as_string();
    way == 4 ? replace_word(text) : mutate_bytes_(text, text.size() + kMaxWordBytes);
    value = std::move(text);
  } else {
    value = way > 5 ? Json(below(300)) : any_of(edge_values_);
  }
}

void Mutator::mutate_container(Place place) {
  const auto drops_one = [&](auto& items) {
    const bool drops = !items.empty() && below(3) == 0;
    if (drops) {
      items.erase(items.begin() + below(items.size()));
    }
    return drops;
  };
  Json& value = *place.value;
  if (value.is_object() && !drops_one(value.as_object())) {
    const auto alike = members_.find(place.key);
    const bool is_alike = alike != members_.end() && below(3) != 0;
    const auto& [key, member] = any_of(is_alike ? alike->second : all_members_);
    value.set(key, member);
  } else if (value.is_array() && !drops_one(value.as_array())) {
    Json::Array& items = value.as_array();
    const auto alike = values_.find(place.key);
    Json item = any_of(!items.empty() && below(2) == 0 ? items
                       : alike != values_.end()        ? alike->second
                                                       : edge_values_);
    items.insert(items.begin() + below(items.size() + 1), std::move(item));
  }
}

void Mutator::replace_word(std::string& text) {
  const auto is_letter = [](unsigned char byte) { return std::isalnum(byte) != 0 || byte == '_'; };
  size_t begin = below(text.size() + 1);
  size_t end = begin;
  for (; begin > 0 && is_letter(text[begin - 1]); --begin) {
  }
  for (; end < text.size() && is_letter(text[end]); ++end) {
  }
  text.replace(begin, end - begin, any_of(words_));
}

}  // namespace sapwood::fuzz
