// Times the tokenizer on one thread, in CPU time, for bench/tokenizer.py.
//   bench_tokenize FOLDER TEXT_FILE
#include <cstdio>
#include <ctime>
#include <memory>
#include <string>
#include <vector>

#include "base/text_file.h"
#include "text/tokenizer/tokenizer.h"

namespace {

double cpu_seconds(const auto& work) {
  const std::clock_t start = std::clock();
  work();
  return static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
}

sapwood::Json measure(const char* folder, const std::string& text) {
  using namespace sapwood;
  std::unique_ptr<Tokenizer> tokenizer;
  std::vector<TokenId> tokens;
  const auto encode = [&] { tokens = tokenizer->encode(text, /*add_special_tokens=*/true); };
  Json report = Json::object();
  report.set("load", cpu_seconds([&] { tokenizer = Tokenizer::load(folder); }));
  report.set("encode", cpu_seconds(encode));
  report.set("encode again", cpu_seconds(encode));
  report.set("decode", cpu_seconds([&] { tokenizer->decode(tokens, true); }));
  report.set("ids", Json::array_of(tokens));
  return report;
}

}  // namespace

int main(int count, char** arguments) {
  if (count != 3) {
    std::fputs("usage: bench_tokenize FOLDER TEXT_FILE\n", stderr);
    return 2;
  }
  try {
    std::puts(measure(arguments[1], sapwood::read_text_file(arguments[2])).dump().c_str());
  } catch (const sapwood::StartupError& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
  return 0;
}
