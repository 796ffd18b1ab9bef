// UTF-8, text files, formatting and log lines.
#include <random>

#include "base/log.h"
#include "base/text_file.h"
#include "base/utf8.h"
#include "support/startup.h"

namespace sapwood {
namespace {

using namespace std::string_view_literals;
using enum Utf8Character::Status;

TEST(Utf8, EveryCharacterRoundTripsAndItsPrefixesAreCutShort) {
  for (char32_t code = 0; code <= 0x10ffff; code = code == 0xd7ff ? 0xe000 : code + 1) {
    std::string text;
    append_utf8(text, code);
    const Utf8Character whole = decode_utf8(text);
    ASSERT_TRUE(whole.status == kValid && whole.code == code && whole.bytes == text.size());
    text.pop_back();
    ASSERT_TRUE(text.empty() || decode_utf8(text).status == kCutShort);
  }
}

TEST(Utf8, EachBadSequenceBecomesOneReplacement) {
  EXPECT_EQ(repair_utf8("\xc0\xaf"), "\uFFFD\uFFFD");                      // overlong
  EXPECT_EQ(repair_utf8("\xe0\x9f\xbf"), "\uFFFD\uFFFD\uFFFD");            // overlong
  EXPECT_EQ(repair_utf8("\xed\xa0\x80"), "\uFFFD\uFFFD\uFFFD");            // a surrogate
  EXPECT_EQ(repair_utf8("\xf4\x90\x80\x80"), "\uFFFD\uFFFD\uFFFD\uFFFD");  // above U+10FFFF
  EXPECT_EQ(repair_utf8("\xf0\x9f\x98!\xe2\x82"), "\uFFFD!\uFFFD");        // cut short
}

TEST(Utf8, RepairChangesExactlyTheInvalidTexts) {
  std::mt19937 random(1);
  for (int round = 0; round < 20000; ++round) {
    std::string text(random() % 6, ' ');
    for (char& byte : text) {
      byte = "a\x80\x9f\xa0\xbf\xc2\xe0\xed\xf0\xf4\xff"[random() % 11];
    }
    const std::string repaired = repair_utf8(text);
    ASSERT_TRUE(is_valid_utf8(repaired));
    ASSERT_EQ(repaired == text, is_valid_utf8(text));
  }
}

TEST(TextFile, EveryWayOfSavingReadsTheSame) {
  for (const std::string_view bytes :
       {"é\n😀"sv, "é\r\n😀"sv, "\xef\xbb\xbfé\r\n😀"sv, "\xff\xfe\xe9\0\r\0\n\0\x3d\xd8\x00\xde"sv,
        "\xfe\xff\0\xe9\0\r\0\n\xd8\x3d\xde\x00"sv}) {
    EXPECT_EQ(clean_text(bytes), "é\n😀");
  }
  EXPECT_EQ(clean_text("a\rb\r"), "a\rb\r");
  EXPECT_EQ(clean_text("\xff\xfe\x3d\xd8!\0"sv), "\uFFFD!");
}

TEST(TextFile, ReadsFilesOfAnyLength) {
  const TemporaryFolder folder;
  for (const size_t length : {0, 1, 65536, 200'000}) {
    EXPECT_EQ(read_text_file(folder.write("text", std::string(length, 'x'))).size(), length);
  }
}

TEST(TextFile, AFailureNamesTheFileAndTheCause) {
  const TemporaryFolder folder;
  EXPECT_TRUE(refuses([&] { read_text_file(folder.path() / "gone"); }, {"gone", "No such file"}));
  EXPECT_TRUE(refuses([&] { read_text_file(folder.path()); }, {"Is a directory"}));
  EXPECT_TRUE(
      refuses([&] { read_json_file(folder.write("a.json", "{\n]")); }, {"a.json", "line 2"}));
}

TEST(Strings, BytesGetTheLargestUnitThatFits) {
  EXPECT_EQ(format_bytes(1023), "1023 B");
  EXPECT_EQ(format_bytes(1024), "1.00 KiB");
  EXPECT_EQ(format_bytes(int64_t{3} << 29), "1.50 GiB");
  EXPECT_EQ(format_bytes(int64_t{1} << 50), "1024.00 TiB");
}

TEST(Log, UsersTextStaysOnOneLineAndLowLevelsAreDropped) {
  testing::internal::CaptureStderr();
  log_debug("hidden");
  log_warning("model {}", "a\n\x1b[2J");
  const std::string written = testing::internal::GetCapturedStderr();
  EXPECT_EQ(written.substr(written.find(']')), "] warning: model a\\x0a\\x1b[2J\n");
}

}  // namespace
}  // namespace sapwood
