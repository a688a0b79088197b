#include "engine/page_cache.h"

#include "engine/fixtures.h"

namespace plancha::test {
namespace {

using engine::PageCache;
using engine::PageTable;
using testing::ElementsAre;

constexpr CacheGroup kFull{0};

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
  PageCache cache({kFull}, {100, 100}, [](int) {});
  const Tokens text = random_tokens(80, 1);
  remember(cache, text);
  for (const int same : {0, 1, 31, 32, 33, 64, 79}) {
    Tokens other = text;
    ++other[same];
    EXPECT_EQ(known(cache, other), same);
    EXPECT_EQ(known(cache, {text.begin(), text.begin() + same}), same);
  }
  EXPECT_EQ(cache.pool().in_use(), 0);
}

TEST(PageCache, AFirstForkWritesInPlaceAndASecondCopies) {
  PageCache cache({kFull}, {100, 100}, [](int) {});
  const Tokens text = random_tokens(40, 1);
  remember(cache, text);
  PageTable first, second;
  EXPECT_EQ(cache.reuse(first, text), 40);
  EXPECT_EQ(cache.reuse(second, text), 40);
  EXPECT_THAT(first.pages[0], ElementsAre(0, 1));
  EXPECT_THAT(second.pages[0], ElementsAre(0, 2));
  EXPECT_TRUE(first.copies.empty());
  EXPECT_THAT(second.copies, ElementsAre(testing::FieldsAre(1, 2)));
}

TEST(PageCache, EvictsTheEndOfTheOldestChainFirst) {
  PageCache cache({kFull}, {4, 4}, [](int) {});
  const Tokens old = random_tokens(64, 1), recent = random_tokens(64, 2);
  remember(cache, old);
  remember(cache, recent);
  remember(cache, random_tokens(32, 3));
  EXPECT_EQ(known(cache, old), 32);
  EXPECT_EQ(known(cache, recent), 64);
}

TEST(PageCache, NodesOutliveTheirPagesButNotAllThoseAfterThem) {
  PageCache cache({CacheGroup{kPageTokens}}, {3, 3}, [](int) {});
  const Tokens text = random_tokens(10 * kPageTokens, 1);
  PageTable table;
  for (int end = kPageTokens; end <= std::ssize(text); end += kPageTokens) {
    ASSERT_TRUE(cache.extend(table, end));
    cache.publish(table, std::span(text).first(end), false);
    cache.slide(table, end);
  }
  cache.release(table);
  EXPECT_EQ(cache.tree().size(), 10U);
  for (const int length : {256, 320, 300})
    EXPECT_EQ(known(cache, {text.begin(), text.begin() + length}), length);
  EXPECT_EQ(known(cache, {text.begin(), text.begin() + 250}), 0);
  cache.pool().forget();
  EXPECT_EQ(cache.tree().size(), 0U);
}

TEST(PageCache, DoesNotGrowForIdlePagesPastItsLimit) {
  PageCache cache({kFull}, {1000, 10}, [](int) {});
  for (int seed = 0; seed < 100; ++seed) remember(cache, random_tokens(64, seed));
  EXPECT_LE(cache.pool().allocated(), 20);
}

TEST(PageCache, TakesWhatADeviceShortOfMemoryCanGive) {
  PageCache cache({kFull}, {1000, 0}, [](int pages) {
    if (pages > 11) throw Error(ErrorKind::kOutOfMemory, "full");
  });
  PageTable table;
  EXPECT_FALSE(cache.extend(table, 12 * kPageTokens));
  EXPECT_TRUE(table.pages.empty());
  EXPECT_TRUE(cache.extend(table, 11 * kPageTokens));
}

}  // namespace
}  // namespace plancha::test
