// Reading config.json.
#include "checkpoint/config.h"

#include "support/startup.h"

namespace sapwood {
namespace {

Config parse(std::string_view text) {
  return {*Json::parse(text), "config.json"};
}

TEST(Config, NullCountsAsAbsent) {
  const Config config = parse(R"({"key": null})");
  EXPECT_FALSE(config.has("key"));
  EXPECT_EQ(config.size("key", 7), 7);
  EXPECT_EQ(config.integer("key", -1), -1);
  EXPECT_EQ(config.number("key", 0.5), 0.5);
  EXPECT_TRUE(config.flag("key", true));
  EXPECT_EQ(config.text("key", "silu"), "silu");
  EXPECT_TRUE(config.numbers("key").empty());
  EXPECT_TRUE(config.token_ids("key").empty());
  EXPECT_FALSE(config.section("key").has("factor"));
  EXPECT_TRUE(refuses([&] { config.size("key"); }, {"config.json: key is missing"}));
}

TEST(Config, WholeNumbersMayBeSpelledEitherWay) {
  const Config config = parse(R"({"positions": 4096.0, "theta": 10000, "factors": [1, 2.5]})");
  EXPECT_EQ(config.size("positions"), 4096);
  EXPECT_EQ(config.number("theta"), 10000);
  EXPECT_EQ(config.numbers("factors"), (std::vector{1.0, 2.5}));
}

TEST(Config, ASizeIsPositiveAndFitsAnInt) {
  for (const char* value : {"0", "-4", "2.5", "2147483648", "1e+30", "\"8\"", "true", "[8]"}) {
    const Config config = parse(format(R"({{"heads": {}}})", value));
    EXPECT_TRUE(refuses([&] { config.size("heads", 1); }, {"heads must be", value}));
  }
}

TEST(Config, AMistypedValueIsNamedWithItsSection) {
  const Config config = parse(R"({"rope": {"factor": "8"}, "tied": 1, "kinds": ["a", 3]})");
  EXPECT_TRUE(refuses([&] { config.section("rope").number("factor"); }, {"json: rope: factor"}));
  EXPECT_TRUE(refuses([&] { config.flag("tied", false); }, {"tied", "true or false"}));
  EXPECT_TRUE(refuses([&] { config.texts("kinds"); }, {"kinds", "holds 3"}));
  EXPECT_TRUE(refuses([&] { config.section("kinds"); }, {"kinds must be an object"}));
}

TEST(Config, TokenIdsAreSingleOrListed) {
  const Config config = parse(R"({"one": 0, "many": [5, 7], "none": -1, "text": "</s>"})");
  EXPECT_EQ(config.token_ids("one"), std::vector<TokenId>{0});
  EXPECT_EQ(config.token_ids("many"), (std::vector<TokenId>{5, 7}));
  EXPECT_TRUE(config.token_ids("none").empty());
  EXPECT_TRUE(refuses([&] { config.token_ids("text"); }, {"text must be a token id"}));
}

TEST(Config, OverridesBeatTheTextConfigWhichBeatsTheTop) {
  const TemporaryFolder folder;
  folder.write("config.json",
               R"({"a": 1, "b": 1, "c": 1, "d": 1, "text_config": {"a": null, "b": 2, "c": 2}})");
  const Config config = Config::read(folder.path(), Json::object({{"c", 3}, {"d", nullptr}}));
  EXPECT_EQ(config.size("a"), 1);
  EXPECT_EQ(config.size("b"), 2);
  EXPECT_EQ(config.size("c"), 3);
  EXPECT_FALSE(config.has("d"));
}

TEST(Config, AnUnreadableFileIsNamed) {
  const TemporaryFolder folder;
  const auto read = [&] { Config::read(folder.path()); };
  EXPECT_TRUE(refuses(read, {"config.json", "No such file"}));
  folder.write("config.json", "{\"a\": 1,}");
  EXPECT_TRUE(refuses(read, {"config.json", "invalid JSON"}));
  folder.write("config.json", "[]");
  EXPECT_TRUE(refuses(read, {"config.json must be an object"}));
}

}  // namespace
}  // namespace sapwood
