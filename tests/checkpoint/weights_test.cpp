// Weights from safetensors files, sound and damaged, and from noise.
#include <sys/stat.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <thread>

#include "base/json.h"
#include "checkpoint/checkpoint.h"
#include "support/startup.h"

namespace sapwood {
namespace {

using Floats = std::vector<float>;

template <class T>
std::string bytes_of(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

std::string with_header(const std::string& header, const std::string& data) {
  return bytes_of(std::vector<uint64_t>{header.size()}) + header + data;
}

struct Entry {
  std::string name;
  std::string type;
  Shape shape;
  std::string data;
};

Entry floats(std::string name, const Floats& values) {
  return {std::move(name), "F32", {std::ssize(values)}, bytes_of(values)};
}

std::string serialize(const std::vector<Entry>& entries) {
  Json header = Json::object({{"__metadata__", Json::object({{"format", "pt"}})}});
  std::string data;
  for (const Entry& entry : entries) {
    const Json offsets = Json::array({data.size(), data.size() + entry.data.size()});
    header.set(entry.name, Json::object({{"dtype", entry.type},
                                         {"shape", Json::array_of(entry.shape)},
                                         {"data_offsets", offsets}}));
    data += entry.data;
  }
  return with_header(header.dump(), data);
}

class Safetensors : public testing::Test {
 protected:
  void write_single(const std::string& bytes) { folder_.write("model.safetensors", bytes); }
  void write_index(const Json& weight_map) {
    folder_.write("model.safetensors.index.json",
                  Json::object({{"weight_map", weight_map}}).dump());
  }

  WeightSource weight(const std::string& name, const Shape& shape) const {
    return open_safetensors(folder_.path())->weight(name, shape);
  }
  testing::AssertionResult open_fails(std::initializer_list<std::string_view> words) const {
    return refuses([&] { open_safetensors(folder_.path()); }, words);
  }

  TemporaryFolder folder_;
};

TEST_F(Safetensors, ReadsEveryFloatTypeAfterTheCheckpointIsGone) {
  write_single(serialize({{"brain", "BF16", {2, 1}, bytes_of<uint16_t>({0x3f80, 0xc020})},
                          {"half", "F16", {2}, bytes_of<uint16_t>({0x3c00, 0xc100})},
                          floats("single", {1, -2.5})}));
  EXPECT_EQ(weight("brain", {2, 1}).to_floats(), (Floats{1, -2.5}));
  EXPECT_EQ(weight("half", {2}).to_floats(), (Floats{1, -2.5}));
  EXPECT_EQ(weight("single", {2}).to_floats(), (Floats{1, -2.5}));
}

TEST_F(Safetensors, ThreadsReadTheirOwnRanges) {
  Floats stored(4096);
  std::iota(stored.begin(), stored.end(), 0.0F);
  write_single(serialize({floats("before", {7}), floats("w", stored)}));
  const WeightSource source = weight("w", {4096});
  Floats read(stored.size());
  std::vector<std::jthread> threads(4);
  for (int thread = 0; thread < 4; ++thread) {
    threads[thread] = std::jthread([&, thread] {
      for (int index = thread; index < 4096; index += 4) {
        source.read_as(DType::kF32, index, 1, &read[index]);
      }
    });
  }
  threads.clear();
  EXPECT_EQ(read, stored);
}

TEST_F(Safetensors, AWrongTensorMattersOnlyWhenAskedFor) {
  write_single(serialize({{"steps", "I64", {1}, "12345678"}, floats("w", {1, 2})}));
  EXPECT_EQ(weight("w", {2}).to_floats(), (Floats{1, 2}));
  EXPECT_TRUE(refuses([&] { weight("steps", {1}); }, {"steps", "I64"}));
  EXPECT_TRUE(refuses([&] { weight("w", {1, 2}); }, {"tensor w", "[2]", "[1, 2]"}));
  EXPECT_TRUE(refuses([&] { weight("bias", {2}); }, {"bias is missing"}));
}

TEST_F(Safetensors, OnlyTheIndexSaysWhereATensorIs) {
  write_single(serialize({floats("a", {-1})}));
  folder_.write("1.safetensors", serialize({floats("a", {1}), floats("b", {-2})}));
  folder_.write("2.safetensors", serialize({floats("b", {2}), floats("unlisted", {3})}));
  write_index(
      Json::object({{"a", "1.safetensors"}, {"b", "2.safetensors"}, {"lost", "2.safetensors"}}));
  EXPECT_EQ(weight("a", {1}).to_floats(), Floats{1});
  EXPECT_EQ(weight("b", {1}).to_floats(), Floats{2});
  EXPECT_FALSE(open_safetensors(folder_.path())->has("unlisted"));
  EXPECT_TRUE(refuses([&] { weight("lost", {1}); }, {"lost is missing", "2.safetensors"}));
}

TEST_F(Safetensors, AShardIsARegularFileInsideTheFolder) {
  const std::string absolute = folder_.write("1.safetensors", serialize({floats("a", {1})}));
  for (const Json& shard : Json::Array{absolute, "../1.safetensors", "x/../../y", "", 3}) {
    write_index(Json::object({{"a", shard}}));
    EXPECT_TRUE(open_fails({"not a file of the model's folder"})) << shard.dump();
  }
  write_index(Json::object({{"a", "2.safetensors"}}));
  EXPECT_TRUE(open_fails({"2.safetensors", "No such file"}));
  ASSERT_EQ(mkfifo((folder_.path() / "2.safetensors").c_str(), 0600), 0);
  EXPECT_TRUE(open_fails({"2.safetensors is not a regular file"}));
}

TEST_F(Safetensors, AFileCutAnywhereIsNamed) {
  const std::string whole = serialize({floats("a", {1, 2}), {"b", "U8", {2}, "xy"}});
  for (size_t length = 0; length < whole.size(); ++length) {
    write_single(whole.substr(0, length));
    EXPECT_TRUE(open_fails({"model.safetensors is cut short"})) << length;
  }
}

TEST_F(Safetensors, AFileThatShrinksLaterFailsTheRead) {
  write_single(serialize({floats("w", {1, 2})}));
  const WeightSource source = weight("w", {2});
  write_single("");
  EXPECT_TRUE(refuses([&] { source.to_floats(); }, {"model.safetensors is cut short"}));
}

TEST_F(Safetensors, ImpossibleEntriesAreNamed) {
  for (const char* entry : {
           R"("shape": [2], "data_offsets": [0, 4])",
           R"("shape": [1], "data_offsets": [8, 4])",
           R"("shape": [1], "data_offsets": [-4, 0])",
           R"("shape": [1], "data_offsets": [4])",
           R"("shape": [1], "data_offsets": [9223372036854775803, 9223372036854775807])",
           R"("shape": [-1, -1], "data_offsets": [0, 4])",
           R"("shape": [4294967296, 4294967296], "data_offsets": [0, 0])",
           R"("data_offsets": [0, 4])",
       }) {
    write_single(with_header(format(R"({{"odd": {{"dtype": "F32", {}}}}})", entry), "12345678"));
    EXPECT_TRUE(open_fails({"model.safetensors", "tensor odd"})) << entry;
  }
}

TEST_F(Safetensors, ADamagedByteIsRefusedByNameOrReadWithinBounds) {
  const std::string whole = serialize({floats("a", {1, 2, 3}), floats("b", {4})});
  std::mt19937 random(1);
  for (int round = 0; round < 500; ++round) {
    std::string damaged = whole;
    damaged[random() % whole.size()] = "0123456789-[]{}\",\xff"[random() % 18];
    write_single(damaged);
    try {
      EXPECT_EQ(weight("a", {3}).to_floats().size(), 3);
    } catch (const StartupError& error) {
      EXPECT_NE(std::string_view(error.what()).find("model.safetensors"), std::string_view::npos);
    }
  }
}

TEST_F(Safetensors, OtherKindsOfFolderAreToldApart) {
  EXPECT_TRUE(open_fails({"neither model.safetensors nor", "--load-format dummy"}));
  folder_.write("pytorch_model.bin", "");
  EXPECT_TRUE(open_fails({"pytorch_model.bin is a pickle"}));
  folder_.write("q4.gguf", "");
  EXPECT_TRUE(open_fails({"q4.gguf", "GGUF"}));
  write_single("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n");
  EXPECT_TRUE(open_fails({"model.safetensors is a Git LFS pointer"}));
  write_single("<!DOCTYPE html>");
  EXPECT_TRUE(open_fails({"model.safetensors is not a safetensors file"}));
}

TEST(Dummy, AMatrixKeepsTheSizeOfItsInput) {
  for (const int64_t fan_in : {64, 4096}) {
    const Floats values = open_dummy(0)->weight("up_proj.weight", {64, fan_in}).to_floats();
    EXPECT_NEAR(std::inner_product(values.begin(), values.end(), values.begin(), 0.0) / 64, 1, 0.1);
    EXPECT_EQ(std::ranges::count(values, 0.0F), 0);
  }
}

TEST(Dummy, GainsAreNearOneAndBiasesNearZero) {
  for (const float gain : open_dummy(0)->weight("model.norm.weight", {256}).to_floats()) {
    EXPECT_NEAR(gain, 1, 0.11);
  }
  for (const float bias : open_dummy(0)->weight("q_proj.bias", {256}).to_floats()) {
    EXPECT_NEAR(bias, 0, 0.11);
  }
}

TEST(Dummy, ValuesFollowFromTheSeedAndTheName) {
  const auto draw = [](uint64_t seed, const char* name) {
    return open_dummy(seed)->weight(name, {4, 8}).to_floats();
  };
  EXPECT_EQ(draw(1, "layers.12"), draw(1, "layers.12"));
  EXPECT_NE(draw(1, "layers.12"), draw(2, "layers.12"));
  EXPECT_NE(draw(1, "layers.12"), draw(1, "layers.21"));
}

}  // namespace
}  // namespace sapwood
