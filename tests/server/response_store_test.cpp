// The bound on stored responses.
#include "server/api/response_store.h"

#include <gtest/gtest.h>

namespace sapwood {
namespace {

StoredResponse response_of(const char* id, size_t bytes) {
  StoredResponse response{.id = id, .document = std::string(bytes / 2, 'd')};
  response.conversation.add_text("user", std::string(bytes / 2, 'c'));
  return response;
}

TEST(ResponseStore, DropsTheLeastRecentlyUsedToStayWithinItsBytes) {
  ResponseStore store(25'000);
  store.put(response_of("used", 10'000));
  store.put(response_of("unused", 10'000));
  ASSERT_NE(store.find("used"), nullptr);
  store.put(response_of("new", 10'000));
  store.put(response_of("oversized", 30'000));
  EXPECT_EQ(store.find("unused"), nullptr);
  EXPECT_EQ(store.find("oversized"), nullptr);

  EXPECT_TRUE(store.erase("new"));
  store.put(response_of("newer", 10'000));
  EXPECT_NE(store.find("used"), nullptr);
}

}  // namespace
}  // namespace sapwood
