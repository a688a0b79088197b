#include "engine/page_cache.h"

#include "engine/fixtures.h"

namespace plancha::test {
namespace {

using engine::PageCache;
using engine::PageTable;
using testing::ElementsAre;

void remember(PageCache& cache, const Tokens& tokens) {
  PageTable table;
  ASSERT_TRUE(cache.extend(table, int(tokens.size())));
  cache.publish(table, tokens, true);
  cache.release(table);
}

int known(PageCache& cache, const Tokens& tokens) {
  PageTable table;
  const int length = cache.reuse(table, tokens);
  cache.release(table);
  return length;
}

TEST(PageCache, FindsThePrefixToTheToken) {
  PageCache cache(100, 100, [](int) {});
  const Tokens text = random_tokens(80, 1);
  remember(cache, text);
  for (const int same : {0, 1, 31, 32, 33, 64, 79}) {
    Tokens other = text;
    ++other[same];
    EXPECT_EQ(known(cache, other), same);
    EXPECT_EQ(known(cache, {text.begin(), text.begin() + same}), same);
  }
  EXPECT_EQ(cache.in_use(), 0);
}

TEST(PageCache, AFirstForkWritesInPlaceAndASecondCopies) {
  PageCache cache(100, 100, [](int) {});
  const Tokens text = random_tokens(40, 1);
  remember(cache, text);
  PageTable first, second;
  EXPECT_EQ(cache.reuse(first, text), 40);
  EXPECT_EQ(cache.reuse(second, text), 40);
  EXPECT_THAT(first.pages, ElementsAre(0, 1));
  EXPECT_THAT(second.pages, ElementsAre(0, 2));
  EXPECT_FALSE(first.copy);
  EXPECT_THAT(*second.copy, testing::FieldsAre(1, 2));
}

TEST(PageCache, EvictsTheEndOfTheOldestChainFirst) {
  PageCache cache(4, 4, [](int) {});
  const Tokens old = random_tokens(64, 1), recent = random_tokens(64, 2);
  remember(cache, old);
  remember(cache, recent);
  remember(cache, random_tokens(32, 3));
  EXPECT_EQ(known(cache, old), 32);
  EXPECT_EQ(known(cache, recent), 64);
}

TEST(PageCache, DoesNotGrowForIdlePagesPastItsLimit) {
  PageCache cache(1000, 10, [](int) {});
  for (int seed = 0; seed < 100; ++seed) remember(cache, random_tokens(64, seed));
  EXPECT_LE(cache.allocated(), 20);
}

TEST(PageCache, TakesWhatADeviceShortOfMemoryCanGive) {
  PageCache cache(1000, 0, [](int pages) {
    if (pages > 11) throw Error(ErrorKind::kOutOfMemory, "full");
  });
  PageTable table;
  EXPECT_FALSE(cache.extend(table, 12 * kPageTokens));
  EXPECT_TRUE(table.pages.empty());
  EXPECT_TRUE(cache.extend(table, 11 * kPageTokens));
}

}  // namespace
}  // namespace plancha::test
