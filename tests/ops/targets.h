// Every back end that the op cases run on, and the fixtures that run a case on each of them.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <map>
#include <string>
#include <tuple>
#include <vector>

#include "base/error.h"
#include "ops/backend.h"

namespace sapwood {

struct Target {
  std::string name;
  DType dtype = DType::kBF16;
  std::function<Status()> probe;
  std::function<std::unique_ptr<Backend>(const BackendOptions&)> make;
};

inline void PrintTo(const Target& target, std::ostream* out) {
  *out << target.name;
}

Target reference_target(DType dtype);
std::vector<Target> cpu_targets();
std::vector<Target> integer_targets();  // those that differ from another only in quantized products
std::vector<Target> cuda_targets();
std::vector<Target> fast_targets();  // the CPU and CUDA
std::vector<Target> all_targets();   // and the reference

inline void skip_if_absent(const Target& target) {
  if (const Status status = target.probe(); !status) {
    GTEST_SKIP() << status.error().message;
  }
}

// For a test that holds its own expected values. Named `Suite.Rule/cuda`.
class TargetTest : public testing::TestWithParam<Target> {
 protected:
  void SetUp() override { skip_if_absent(GetParam()); }
};

// For a list of cases that the reference answers. Named `Suite.Rule/case_on_cuda`.
template <class Case>
class CaseTest : public testing::TestWithParam<std::tuple<Case, Target>> {
 protected:
  void SetUp() override { skip_if_absent(target()); }

  const Case& test_case() const { return std::get<0>(this->GetParam()); }
  const Target& target() const { return std::get<1>(this->GetParam()); }

  // `run(case, reference)`, computed once for all targets of one type.
  template <class Run>
  const auto& reference_result(Run run) const {
    static std::map<std::pair<std::string, DType>, decltype(run(test_case(), target()))> results;
    const auto [entry, is_new] = results.try_emplace({test_case().name, target().dtype});
    if (is_new) {
      entry->second = run(test_case(), reference_target(target().dtype));
    }
    return entry->second;
  }
};

struct TestName {
  std::string operator()(const testing::TestParamInfo<Target>& info) const {
    return info.param.name;
  }
  template <class Case>
  std::string operator()(const testing::TestParamInfo<std::tuple<Case, Target>>& info) const {
    return std::get<0>(info.param).name + "_on_" + std::get<1>(info.param).name;
  }
};

// Failures name their case, where they would otherwise show its bytes.
template <class Case>
void PrintTo(const std::tuple<Case, Target>& parameter, std::ostream* out) {
  *out << std::get<0>(parameter).name << " on " << std::get<1>(parameter).name;
}

}  // namespace sapwood

#define SAPWOOD_ON_ALL_TARGETS(suite) \
  INSTANTIATE_TEST_SUITE_P(, suite, testing::ValuesIn(all_targets()), TestName())

#define SAPWOOD_CASES_ON_FAST_TARGETS(suite, cases)                                           \
  INSTANTIATE_TEST_SUITE_P(                                                                   \
      , suite, testing::Combine(testing::ValuesIn(cases), testing::ValuesIn(fast_targets())), \
      TestName())
