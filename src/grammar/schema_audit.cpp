// XGrammar builds a schema's grammar from the first of $ref, const, enum, anyOf, oneOf and allOf
// that it has, and drops all beside it. With none of those it follows the types. So the audit asks
// of each keyword whether the grammar, built that way, guarantees it.
#include "grammar/schema_audit.h"

#include <algorithm>
#include <cmath>
#include <span>
#include <string_view>
#include <unordered_set>
#include <vector>

#include "base/json_pointer.h"
#include "grammar/budget.h"

namespace sapwood {
namespace {

enum Types : unsigned {
  kNull = 1,
  kBoolean = 2,
  kInteger = 4,
  kFraction = 8,
  kString = 16,
  kArray = 32,
  kObject = 64,
  kNumber = kInteger | kFraction,
  kAny = 127,
};

enum class Support : uint8_t { kFollowed, kLowerBound, kUpperBound, kDropped };
using enum Support;

struct Keyword {
  std::string_view name;
  unsigned types;  // of the values that it says something about
  Support support;
};

// `format` is absent because it only annotates.
constexpr Keyword kKeywords[] = {
    {"$ref", kAny, kDropped},
    {"const", kAny, kDropped},
    {"enum", kAny, kDropped},
    {"anyOf", kAny, kDropped},
    {"oneOf", kAny, kDropped},
    {"allOf", kAny, kDropped},
    {"type", kAny, kFollowed},
    {"not", kAny, kDropped},
    {"if", kAny, kDropped},
    {"$dynamicRef", kAny, kDropped},
    {"$recursiveRef", kAny, kDropped},
    {"minimum", kNumber, kLowerBound},
    {"exclusiveMinimum", kNumber, kLowerBound},
    {"maximum", kNumber, kUpperBound},
    {"exclusiveMaximum", kNumber, kUpperBound},
    {"multipleOf", kNumber, kFollowed},
    {"minLength", kString, kLowerBound},
    {"maxLength", kString, kUpperBound},
    {"pattern", kString, kFollowed},
    {"items", kArray, kFollowed},
    {"prefixItems", kArray, kFollowed},
    {"unevaluatedItems", kArray, kFollowed},
    {"minItems", kArray, kLowerBound},
    {"maxItems", kArray, kUpperBound},
    {"uniqueItems", kArray, kDropped},
    {"contains", kArray, kDropped},
    {"properties", kObject, kFollowed},
    {"patternProperties", kObject, kFollowed},
    {"additionalProperties", kObject, kFollowed},
    {"unevaluatedProperties", kObject, kFollowed},
    {"propertyNames", kObject, kFollowed},
    {"required", kObject, kFollowed},
    {"minProperties", kObject, kLowerBound},
    {"maxProperties", kObject, kUpperBound},
    {"dependencies", kObject, kDropped},
    {"dependentRequired", kObject, kDropped},
    {"dependentSchemas", kObject, kDropped},
};
constexpr std::span kLeaders = std::span(kKeywords).first<6>();

// Comparisons that one audit may make, and how deep they may follow references.
constexpr int kMaxSteps = 1'000'000;
constexpr int kMaxDepth = 64;

const Keyword* find_keyword(std::string_view name) {
  const Keyword* found = std::ranges::find(kKeywords, name, &Keyword::name);
  return found == std::end(kKeywords) ? nullptr : found;
}

// Empty if the schema follows its types.
std::string_view leader_of(const Json& schema) {
  const auto found = std::ranges::find_if(
      kLeaders, [&](const Keyword& keyword) { return schema.find(keyword.name) != nullptr; });
  return found == kLeaders.end() ? std::string_view() : found->name;
}

std::span<const Json> as_list(const Json& value) {
  return value.is_array() ? std::span(value.as_array()) : std::span(&value, 1);
}

unsigned named_types(const Json& names) {
  constexpr std::pair<const char*, Types> kNames[] = {
      {"null", kNull},     {"boolean", kBoolean}, {"integer", kInteger}, {"number", kNumber},
      {"string", kString}, {"array", kArray},     {"object", kObject}};
  unsigned types = 0;
  for (const auto& [name, type] : kNames) {
    types |= std::ranges::count(as_list(names), Json(name)) > 0 ? type : 0U;
  }
  return types == 0 ? kAny : types;
}

Types type_of(const Json& value) {
  if (value.is_number()) {
    return std::trunc(value.as_number()) == value.as_number() ? kInteger : kFraction;
  }
  return value.is_string()   ? kString
         : value.is_array()  ? kArray
         : value.is_object() ? kObject
         : value.is_bool()   ? kBoolean
                             : kNull;
}

// For a schema with no leader; 0 if its grammar is that of any JSON, whatever else it says.
unsigned followed_types(const Json& schema) {
  const auto has_any = [&](std::initializer_list<std::string_view> names) {
    return std::ranges::any_of(names, [&](auto name) { return schema.find(name) != nullptr; });
  };
  if (has_any({"type"})) {
    return named_types(schema["type"]);
  }
  if (has_any({"properties", "additionalProperties", "unevaluatedProperties"})) {
    return kObject;
  }
  return has_any({"items", "prefixItems", "unevaluatedItems"}) ? kArray : 0U;
}

// Whether the keyword, as it is set, rules out nothing that a grammar could produce.
bool is_idle(const Json& schema, std::string_view name) {
  const Json& value = schema[name];
  if (name == "if") {
    return schema.find("then") == nullptr && schema.find("else") == nullptr;
  }
  if (name == "uniqueItems") {
    return value == Json(false) || schema["maxItems"] == Json(0) || schema["maxItems"] == Json(1);
  }
  if (name == "contains") {
    return schema["minContains"] == Json(0) && schema.find("maxContains") == nullptr;
  }
  if (name == "not" || name == "const") {
    return name == "not" && value == Json(false);
  }
  const bool is_least_count = name.starts_with("min") && name != "minimum" && value == Json(0);
  return is_least_count || value.is_bool() || value == Json::object() || value == Json::array();
}

// A number itself, and else its length.
double measure(const Json& value) {
  if (value.is_string()) {
    const auto starts_character = [](char byte) { return (byte & 0xc0) != 0x80; };
    return static_cast<double>(std::ranges::count_if(value.as_string(), starts_character));
  }
  return value.is_number() ? value.as_number()
                           : static_cast<double>(value.is_array() ? value.as_array().size()
                                                                  : value.as_object().size());
}

// For a value that the schema spells out. Where the test is not a simple one, its author is
// trusted.
bool satisfies(const Json& value, const Keyword& keyword, const Json& demand) {
  if (keyword.name == "type") {
    return (type_of(value) & named_types(demand)) != 0;
  }
  if (keyword.name == "const" || keyword.name == "enum") {
    return keyword.name == "const" ? value == demand
                                   : std::ranges::count(as_list(demand), value) > 0;
  }
  if ((type_of(value) & keyword.types) == 0 || keyword.support == kFollowed) {
    return true;
  }
  if (keyword.support == kDropped || !demand.is_number()) {
    return false;
  }
  const double excess = measure(value) - demand.as_number();
  return excess == 0 ? !keyword.name.starts_with("exclusive")
                     : (excess > 0) == (keyword.support == kLowerBound);
}

// Whether the grammar of an object's schema always writes each of these keys.
bool requires_all(const Json& schema, const Json& keys) {
  std::unordered_set<std::string> required;
  for (const Json& key : as_list(schema["required"])) {
    required.insert(key.dump());
  }
  std::unordered_set<std::string_view> declared;
  if (const Json& properties = schema["properties"]; properties.is_object()) {
    for (const auto& [key, part] : properties.as_object()) {
      declared.insert(key);
    }
  }
  return std::ranges::all_of(as_list(keys), [&](const Json& key) {
    return required.contains(key.dump()) &&
           (!key.is_string() || declared.contains(key.as_string()));
  });
}

class Audit {
 public:
  explicit Audit(const Json& root) : root_(root) {}

  Status run() {
    for (visit(root_); !unread_.empty();) {
      const Json& schema = *unread_.back();
      unread_.pop_back();
      Budget::check_time();
      const std::string_view leader = leader_of(schema);
      for (const auto& [name, demand] : schema.as_object()) {
        if (name != leader && !guarantees(schema, schema, name, 0)) {
          return refusal(schema, name);
        }
      }
      visit_parts(schema);
    }
    return Ok{};
  }

 private:
  static Error refusal(const Json& schema, const std::string& name) {
    const std::string_view leader = leader_of(schema);
    const bool is_never_followed = find_keyword(name)->support == kDropped;
    return invalid("the keyword \"{}\" would not be enforced{}", name,
                   !leader.empty()      ? sapwood::format(" beside \"{}\"", leader)
                   : is_never_followed  ? ""
                   : name == "required" ? " for a key that \"properties\" lacks"
                                        : " without a \"type\"");
  }

  void visit(const Json& schema) {
    if (schema.is_object() && seen_.insert(&schema).second) {
      unread_.push_back(&schema);
    }
  }

  void visit_parts(const Json& schema) {
    if (const std::string_view leader = leader_of(schema); !leader.empty()) {
      std::ranges::for_each(branches(schema, leader), [this](const Json& part) { visit(part); });
      return;
    }
    for (const char* name : {"items", "prefixItems", "unevaluatedItems", "additionalProperties",
                             "unevaluatedProperties"}) {
      std::ranges::for_each(as_list(schema[name]), [this](const Json& part) { visit(part); });
    }
    for (const char* name : {"properties", "patternProperties"}) {
      if (schema[name].is_object()) {
        for (const auto& [key, part] : schema[name].as_object()) {
          visit(part);
        }
      }
    }
  }

  // The schemas that a leader stands for.
  std::span<const Json> branches(const Json& schema, std::string_view leader) const {
    if (leader != "$ref") {
      return leader.ends_with("Of") ? as_list(schema[leader]) : std::span<const Json>();
    }
    const Json& reference = schema[leader];
    return {reference.is_string() ? &follow_reference(root_, reference.as_string()) : &root_, 1};
  }

  // Whether all that the grammar of `schema` produces meets the keyword `name` of `demander`.
  bool guarantees(const Json& schema, const Json& demander, std::string_view name, int depth) {
    const Keyword* keyword = find_keyword(name);
    if (keyword == nullptr || is_idle(demander, name)) {
      return true;
    }
    Budget::check_time();
    if (++steps_ > kMaxSteps || depth > kMaxDepth) {
      return false;
    }
    const Json& demand = demander[name];
    const std::string_view leader = leader_of(schema);
    if (leader == name && schema[name] == demand) {
      return true;
    }
    if (leader == "const" || leader == "enum") {
      const auto values =
          leader == "const" ? std::span(&schema[leader], 1) : as_list(schema[leader]);
      return std::ranges::all_of(values, [&](const Json& value) {
        Budget::check_time();
        return satisfies(value, *keyword, demand);
      });
    }
    if (leader.empty()) {
      return follows(schema, *keyword, demand, depth);
    }
    return std::ranges::all_of(branches(schema, leader), [&](const Json& branch) {
      return guarantees(branch, demander, name, depth + 1);
    });
  }

  // The same, for a schema with no leader.
  bool follows(const Json& schema, const Keyword& keyword, const Json& demand, int depth) {
    const unsigned types = followed_types(schema);
    if (keyword.name == "type") {
      return ((types == 0 ? kAny : types) & ~named_types(demand)) == 0;
    }
    if (types == 0 || (types & keyword.types) == 0) {
      return types != 0;
    }
    const Json& own = schema[keyword.name];
    if (keyword.name == "required") {
      return requires_all(schema, demand);
    }
    if (keyword.support == kDropped || own == demand) {
      return keyword.support != kDropped;
    }
    if (keyword.name == "properties" && own.is_object() && demand.is_object()) {
      return std::ranges::all_of(own.as_object(), [&](const Json::Member& property) {
        Budget::check_time();
        return guarantees_all(property.second, demand[property.first], depth + 1);
      });
    }
    if (keyword.name == "items") {
      return guarantees_all(own, demand, depth + 1);
    }
    return keyword.support != kFollowed && own.is_number() && demand.is_number() &&
           (own.as_number() > demand.as_number()) == (keyword.support == kLowerBound);
  }

  bool guarantees_all(const Json& schema, const Json& demander, int depth) {
    return !demander.is_object() ||
           std::ranges::all_of(demander.as_object(), [&](const Json::Member& member) {
             return guarantees(schema, demander, member.first, depth);
           });
  }

  const Json& root_;
  std::unordered_set<const Json*> seen_;
  std::vector<const Json*> unread_;
  int steps_ = 0;
};

}  // namespace

Status audit_schema(const Json& schema) {
  return Audit(schema).run();
}

}  // namespace sapwood
