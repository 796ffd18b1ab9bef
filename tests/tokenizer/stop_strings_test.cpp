// Stop strings, against a search of the whole text.
#include "text/tokenizer/stop_strings.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

namespace sapwood {
namespace {

TEST(StopStrings, HoldsOnlyWhatMayBecomeAStop) {
  StopStrings stops({"", "</end>"}, /*keep_match=*/false);
  EXPECT_EQ(stops.push("a </e"), "a ");
  EXPECT_EQ(stops.push("m><"), "</em>");
  EXPECT_EQ(stops.finish(), "<");
  EXPECT_EQ(stops.match(), std::nullopt);
}

TEST(StopStrings, AMatchWaitsOnlyForAStopThatBeganEarlier) {
  StopStrings same_start({"\nUser:", "\n"}, /*keep_match=*/false);
  EXPECT_EQ(same_start.push("a\n"), "a");
  EXPECT_EQ(same_start.match(), "\n");
  EXPECT_EQ(same_start.push("b") + same_start.finish(), "");

  StopStrings nested({"b", "abc"}, /*keep_match=*/false);
  EXPECT_EQ(nested.push("ab"), "");
  EXPECT_EQ(nested.match(), std::nullopt);
  EXPECT_EQ(nested.push("x"), "a");
  EXPECT_EQ(nested.match(), "b");
}

TEST(StopStrings, TheEarliestMatchWinsHoweverTheTextIsSplit) {
  std::mt19937 random(1);
  const auto draw = [&](size_t length) {
    std::string text;
    std::generate_n(std::back_inserter(text), length, [&] { return "aabc"[random() % 4]; });
    return text;
  };
  for (int round = 0; round < 20000; ++round) {
    const std::vector strings = {draw(2 + random() % 3), draw(3 + random() % 4), draw(5)};
    const std::string text = draw(24);
    const bool keep_match = round % 2 == 0;
    std::pair<size_t, std::optional<std::string>> first = {text.size(), std::nullopt};
    for (const std::string& stop : strings) {
      first = std::min(first, {text.find(stop), stop});
    }
    const size_t kept = first.first + (keep_match ? first.second.value_or("").size() : 0);

    StopStrings stops(strings, keep_match);
    std::string released;
    for (size_t offset = 0; offset < text.size();) {
      const size_t length = random() % 6;
      released += stops.push(text.substr(offset, length));
      offset += length;
    }
    ASSERT_EQ(released + stops.finish(), text.substr(0, kept)) << round;
    ASSERT_EQ(stops.match(), first.second) << round;
  }
}

}  // namespace
}  // namespace sapwood
