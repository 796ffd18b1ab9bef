// The bounds of a recording.
#include "base/trace.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "base/json.h"

namespace sapwood::trace {
namespace {

Json::Array events_of(const Recording& recording) {
  std::string text;
  recording.write([&text](std::string_view piece) { text += piece; });
  return (*Json::parse(text))["traceEvents"].as_array();
}

int count(const Json::Array& events, const char* type) {
  return std::ranges::count(events, Json(type), [](const Json& event) { return event["ph"]; });
}

TEST(Trace, AFullRecordingEndsWithEveryTaskClosed) {
  const Recording recording({.max_events = 1000});
  for (int id = 0; id < 5000; ++id) {
    Task{"task", id}.enter("phase");
  }
  EXPECT_FALSE(is_on());
  EXPECT_TRUE(recording.is_full());
  const Json::Array events = events_of(recording);
  EXPECT_EQ(count(events, "b"), 500);
  EXPECT_EQ(count(events, "e"), 500);
}

TEST(Trace, WhatBeganBeforeARecordingIsLeftOut) {
  std::optional<Recording> recording(std::in_place, Window{});
  Task{"task", 1}.begin();
  {
    const Span early("early");
    recording.emplace(Window{});
    const Span late("late");
  }
  Task{"task", 1}.end();
  recording->stop();
  const Json::Array events = events_of(*recording);
  EXPECT_EQ(count(events, "X"), 1);
  EXPECT_EQ(count(events, "e"), 0);
  EXPECT_EQ(events.back()["name"], Json("late"));
}

}  // namespace
}  // namespace sapwood::trace
