// The flag parser, on the real table of `sapwood serve`.
#include <gtest/gtest.h>

#include <set>

#include "cli/commands.h"
#include "cli/foreign_flags.h"
#include "cli/parser.h"

namespace sapwood::cli {
namespace {

class Flags : public testing::Test {
 protected:
  Result<ParsedArguments> parse(std::string_view line) {
    return parse_arguments(split_words(line), groups);
  }

  std::string refusal(std::string_view line) {
    const Result<ParsedArguments> parsed = parse(line);
    return parsed ? "accepted" : parsed.error().message;
  }

  Settings settings;
  std::vector<FlagGroup> groups = commands().front().bind_flags(settings);
};

TEST_F(Flags, ValuesComeAfterASpaceOrAnEqualsSignAndTheLastWins) {
  const auto parsed = parse(
      "some/model --port 1 --port=2 --chunked-prefill-size -1 --served-model-name=a=b "
      R"(--disable-radix-cache --json-model-override-args {"n":3} --schedule-policy lpm)");
  ASSERT_TRUE(parsed);
  EXPECT_EQ(parsed->positionals, std::vector<std::string>{"some/model"});
  EXPECT_EQ(settings.server.port, 2);
  EXPECT_EQ(settings.server.served_model_name, "a=b");
  EXPECT_EQ(settings.engine.chunk_tokens, -1);
  EXPECT_TRUE(settings.engine.disable_prefix_cache);
  EXPECT_EQ(settings.engine.config_overrides["n"].as_integer(), 3);
  EXPECT_EQ(settings.engine.policy, SchedulePolicy::kLongestPrefix);
}

TEST_F(Flags, OldAndNewSpellingsAndUniquePrefixesWork) {
  ASSERT_TRUE(parse("--model m --cuda-graph-max-bs 8 --mem-frac 0.5 --dtype half --tp 1 --dp 1"));
  EXPECT_EQ(settings.engine.source.model_path, "m");
  EXPECT_EQ(settings.engine.max_graph_rows, 8);
  EXPECT_EQ(settings.engine.memory_fraction, 0.5);
  EXPECT_EQ(settings.engine.precision, Precision::kFloat16);
  ASSERT_TRUE(parse("--cuda-graph-max-bs-decode 16 --disable-decode-cuda-graph"));
  EXPECT_EQ(settings.engine.max_graph_rows, 16);
  EXPECT_TRUE(settings.engine.disable_graphs);
}

TEST_F(Flags, ALaunchLineForAnAgentModelParses) {
  const auto parsed = parse(
      "--kv-cache-dtype fp8_e4m3 --cpu-offload-gb 1.5 --tool-call-parser glm47 --reasoning-parser "
      "glm45 --grammar-backend xgrammar --enable-response-store --enable-priority-scheduling");
  ASSERT_TRUE(parsed);
  EXPECT_EQ(parsed->notices.size(), 3);
  EXPECT_EQ(settings.engine.cache_type, CacheType::kFp8);
  EXPECT_EQ(settings.engine.offload_gib, 1.5);
  EXPECT_EQ(settings.server.tool_call_parser, "glm47");
  EXPECT_EQ(settings.server.reasoning_parser, "glm45");
}

TEST_F(Flags, EachMistakeIsNamed) {
  const std::vector<std::pair<std::string_view, std::string_view>> mistakes{
      {"--page-sise 16", "unknown flag --page-sise; did you mean --page-size?"},
      {"--model_path m", "unknown flag --model_path; did you mean --model-path?"},
      {"--api-kay=secret", "unknown flag --api-kay; did you mean --api-key?"},
      {"--schedule 1",
       "--schedule is ambiguous: it could be --schedule-policy, --schedule-conserv"},
      {"--port", "--port needs a value"},
      {"--host --port 1", "--host needs a value"},
      {"--port 80x", "--port must be an integer from 0 to 65535, not '80x'"},
      {"--port 65536", "--port must be an integer from 0 to 65535, not '65536'"},
      {"--context-length 99999999999999999999", "--context-length must be an integer from 1 to"},
      {"--mem-fraction-static nan", "--mem-fraction-static must be a number from"},
      {"--device tpu", "--device must be one of auto, cuda, cpu, ref, not 'tpu'"},
      {"--log-requests=false", "--log-requests takes no value"},
      {"--api-key=", "--api-key must not be empty"},
      {"--json-model-override-args [1]", "--json-model-override-args must be a JSON object, not"},
      {"--radix-ev lfu", "--radix-eviction-policy lfu is refused: another eviction order is not"},
      {"--kv-cache-dtype=fp4_e2m1",
       "--kv-cache-dtype must be one of auto, bfloat16, fp8_e4m3, fp8_e5m2, not 'fp4_e2m1'"},
      {"--cpu-offload-gb -1", "--cpu-offload-gb must be a number from 0"},
      {"--torchao-config int8wo", "--torchao-config is refused"},
      {"--speculative-token-map x", "--speculative-token-map is refused"},
      {"--hicache-ratio 0", "--hicache-ratio must be a number from"},
      {"--disaggregation-ib-device mlx5_0", "--disaggregation-ib-device is refused"},
  };
  for (const auto& [line, message] : mistakes) {
    EXPECT_EQ(refusal(line).substr(0, message.size()), message);
  }
}

TEST_F(Flags, ChoicesAmongSglangsImplementationsGetANoticeEach) {
  const auto parsed = parse(
      "--attention-backend fa3 --enable-torch-compile model --cuda-graph-bs 1 2 4 --port 9 "
      "--disaggregation-mode null");
  ASSERT_TRUE(parsed);
  ASSERT_EQ(parsed->notices.size(), 3);
  EXPECT_TRUE(parsed->notices[0].starts_with("--attention-backend has no effect"));
  EXPECT_EQ(parsed->positionals, std::vector<std::string>{"model"});
  EXPECT_EQ(settings.server.port, 9);
}

TEST_F(Flags, ServerInfoHasEveryFlagButTheKeys) {
  ASSERT_TRUE(parse("--api-key secret1 --admin-api-key secret2 --dtype bf16 --page-size 64"));
  const Json values = flag_values(groups);
  EXPECT_EQ(values["page_size"], Json(64));
  EXPECT_EQ(values["dtype"], Json("bfloat16"));
  EXPECT_EQ(values["disable_radix_cache"], Json(false));
  EXPECT_EQ(*values.find("max_total_tokens"), Json());
  EXPECT_EQ(values.dump().find("secret"), std::string::npos);
}

TEST(FlagTables, NoCommandHasANameTwice) {
  for (const Command& command : commands()) {
    std::set<std::string_view> seen;
    const auto add = [&](const auto& rows) {
      for (const auto& row : rows) {
        for (const std::string_view name : split_words(row.names)) {
          EXPECT_TRUE(seen.insert(name).second) << command.name << " --" << name;
        }
      }
    };
    Settings settings;
    for (const FlagGroup& group : command.bind_flags(settings)) {
      add(group.flags);
    }
    add(ignored_flags());
    add(refused_flags());
  }
}

}  // namespace
}  // namespace sapwood::cli
