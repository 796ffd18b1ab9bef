#include "layers/turns.h"

#include <gtest/gtest.h>

#include <atomic>
#include <string>

namespace sapwood {
namespace {

// Each message arrives only once the other half has computed its next piece, so this ends only if
// the two really overlap.
TEST(Turns, OneHalfComputesWhileTheOtherCommunicates) {
  constexpr int kRounds = 3;
  Turns turns;
  for (int step = 0; step < 20; ++step) {
    std::atomic<int> pieces = 0;
    std::string computed;
    std::string sent;
    turns.run([&](int half) {
      const auto compute = [&] {
        computed += "ab"[half];
        const int done = ++pieces;
        pieces.notify_all();
        return done;
      };
      for (int round = 0; round < kRounds; ++round) {
        const int done = compute();
        turns.step_aside([&] {
          pieces.wait(done);
          sent += "ab"[half];
        });
      }
      compute();
    });
    EXPECT_EQ(computed, "abababab");
    EXPECT_EQ(sent, "ababab");
  }
}

TEST(Turns, AHalfThatKeepsItsTurnWaitsForTheComm) {
  Turns turns;
  std::atomic<bool> second_has_begun = false;
  std::string sent;
  turns.run([&](int half) {
    if (half == 0) {
      turns.step_aside([&] {
        second_has_begun.wait(false);
        sent += 'a';
      });
      return;
    }
    second_has_begun = true;
    second_has_begun.notify_all();
    turns.await_comm();
    sent += 'b';
  });
  EXPECT_EQ(sent, "ab");
}

}  // namespace
}  // namespace sapwood
