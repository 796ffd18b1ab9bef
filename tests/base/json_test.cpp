// Parsing, building and writing JSON.
#include "base/json.h"

#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <random>

#include "base/utf8.h"

namespace sapwood {
namespace {

Json random_json(std::mt19937_64& random, int depth) {
  const auto text = [&] {
    std::string made;
    for (uint64_t count = random() % 6; count > 0; --count) {
      append_utf8(made, random() % 2 == 0 ? random() % 0x100 : 0xe000 + random() % 0x20000);
    }
    return made;
  };
  const uint64_t kind = random() % (depth > 0 ? 7 : 5);
  if (kind < 5) {
    const auto number = std::bit_cast<double>(random());
    return Json::Array{nullptr, random() % 2 == 0, static_cast<int64_t>(random()),
                       std::isfinite(number) ? number : 1.0, text()}[kind];
  }
  Json container = kind == 5 ? Json::array() : Json::object();
  for (uint64_t count = random() % 4; count > 0; --count) {
    Json item = random_json(random, depth - 1);
    kind == 5 ? container.push_back(std::move(item)) : container.set(text(), std::move(item));
  }
  return container;
}

TEST(Json, EveryValueSurvivesWritingAndParsing) {
  std::mt19937_64 random(1);
  for (int round = 0; round < 3000; ++round) {
    const Json value = random_json(random, 4);
    const Result<Json> parsed = Json::parse(value.dump());
    ASSERT_TRUE(parsed && *parsed == value) << value.dump();
  }
}

TEST(Json, ARepeatedKeyKeepsItsFirstPlaceAndLastValue) {
  EXPECT_EQ(Json::parse(R"({"b": 1, "a": 2, "b": 3, "c": 4, "a": 5})")->dump(),
            R"({"b":3,"a":5,"c":4})");
}

TEST(Json, IntegersStayApartFromOtherNumbers) {
  EXPECT_EQ(Json::parse("9223372036854775807")->as_integer(), INT64_MAX);
  EXPECT_EQ(Json::parse("-9223372036854775808")->as_integer(), INT64_MIN);
  EXPECT_EQ(Json::parse("9223372036854775808")->kind(), "a number");
  EXPECT_EQ(Json::parse("[1, 1.0, 1e2, true]")->dump(), "[1,1.0,100.0,true]");
}

TEST(Json, OutputIsAlwaysStrict) {
  EXPECT_EQ(Json::array({NAN, INFINITY, -INFINITY}).dump(), "[null,null,null]");
  EXPECT_EQ(Json("a\xff\xe2\x82\"\n\x01").dump(), "\"a\uFFFD\uFFFD\\\"\\n\\u0001\"");
}

TEST(Json, BadTextIsAnErrorThatIsItselfValidText) {
  using namespace std::string_view_literals;
  for (const std::string_view text : {""sv, "{"sv, "[1,]"sv, "1 2"sv, "NaN"sv, "1e999"sv,
                                      "\"\xff\""sv, R"("\ud800")"sv, "{1: 2}"sv, "{}\0junk"sv}) {
    const Result<Json> parsed = Json::parse(text);
    ASSERT_FALSE(parsed) << text;
    EXPECT_TRUE(parsed.error().message.starts_with("invalid JSON: "));
    EXPECT_TRUE(is_valid_utf8(parsed.error().message));
  }
}

TEST(Json, NestingIsLimited) {
  const auto nested = [](int depth) { return std::string(depth, '[') + std::string(depth, ']'); };
  EXPECT_TRUE(Json::parse(nested(Json::kMaxDepth)));
  EXPECT_FALSE(Json::parse(nested(Json::kMaxDepth + 1)));
  EXPECT_FALSE(Json::parse(nested(1'000'000)));
}

TEST(Json, LookupsAcceptAnyValue) {
  Json value = Json::object({{"null", nullptr}, {"list", Json::array({1})}});
  EXPECT_TRUE(value["list"]["x"]["y"].is_null());
  EXPECT_NE(value.find("null"), nullptr);
  value.erase("null");
  EXPECT_EQ(value.find("null"), nullptr);
}

TEST(Json, AValueCanBeAssignedAPartOfItself) {
  Json value = *Json::parse(R"({"a": [{"b": "long enough to live on the heap"}]})");
  value = value["a"];
  value = std::move(value.as_array()[0]);
  EXPECT_EQ(value["b"].as_string(), "long enough to live on the heap");
}

TEST(JsonDeathTest, AskingForTheWrongKindAborts) {
  EXPECT_DEATH(Json(1).as_string(), "broken invariant");
  EXPECT_DEATH(Json::parse("{")->dump(), "broken invariant");
}

}  // namespace
}  // namespace sapwood
