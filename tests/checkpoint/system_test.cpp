#include "base/cgroup.h"
#include "base/os.h"
#include "base/strings.h"
#include "checkpoint/support.h"

namespace plancha {
namespace {

namespace fs = std::filesystem;

class System : public FolderTest {
 protected:
  void put(const fs::path& name, std::string_view content) const {
    fs::create_directories((folder_ / name).parent_path());
    write(name, content);
  }
  std::string mount(const char* root, const char* place, const char* rest) const {
    return formatted("37 36 0:33 {} {} rw shared:4 - {}\n", root, (folder_ / place).string(), rest);
  }
};

TEST_F(System, Version1GroupsLimitCoresAndMemory) {
  put("cgroup", "4:memory:/job/step\n3:cpuset:/other\n2:cpu,cpuacct:/job/step\n0::/\n");
  put("mountinfo",
      mount("/", "cpu", "cgroup cgroup rw,cpu,cpuacct") + mount("/", "memory", "cgroup cgroup rw,memory"));
  put("cpu/job/step/cpu.cfs_quota_us", "-1\n");
  put("cpu/job/step/cpu.cfs_period_us", "100000\n");
  put("memory/job/step/memory.limit_in_bytes", "9223372036854771712\n");
  const ControlGroups groups(folder_);
  EXPECT_EQ(groups.cores(), std::nullopt);
  EXPECT_EQ(groups.free_memory(), std::nullopt);
  put("cpu/job/cpu.cfs_quota_us", "250000\n");
  put("cpu/job/cpu.cfs_period_us", "100000\n");
  put("memory/job/memory.limit_in_bytes", "1000\n");
  put("memory/job/memory.stat", "rss 1\ntotal_cache 500\ntotal_rss 300\ntotal_shmem 50\n");
  EXPECT_EQ(groups.cores(), 3);
  EXPECT_EQ(groups.free_memory(), 650);
}

TEST_F(System, AContainerSeesOnlyItsOwnVersion1Group) {
  put("cgroup", "4:memory:/pod/box\n");
  put("mountinfo", mount("/pod/box", "memory", "cgroup cgroup rw,memory"));
  put("memory/memory.limit_in_bytes", "9223372036854771712\n");
  put("memory/memory.stat", "hierarchical_memory_limit 800\ntotal_rss 300\n");
  EXPECT_EQ(ControlGroups(folder_).free_memory(), 500);
}

TEST_F(System, Version2GroupsLimitThoseBelowThem) {
  put("cgroup", "0::/slice/service\n");
  put("mountinfo", mount("/", "all", "cgroup2 cgroup2 rw"));
  put("all/slice/cpu.max", "max 100000\n");
  put("all/slice/service/cpu.max", "50000 100000\n");
  put("all/slice/memory.max", "1000\n");
  put("all/slice/memory.stat", "anon 400\nfile 600\n");
  put("all/slice/service/memory.max", "max\n");
  EXPECT_EQ(ControlGroups(folder_).cores(), 1);
  EXPECT_EQ(ControlGroups(folder_).free_memory(), 600);
}

TEST_F(System, AReplacedFileKeepsItsPermissions) {
  for (const auto mode : {fs::perms(0600), fs::perms(0664), fs::perms(0400)}) {
    fs::permissions(write("out", "old"), mode);
    AtomicFile file(folder_ / "out");
    file.write("new");
    for (const auto& entry : fs::directory_iterator(folder_)) EXPECT_EQ(entry.status().permissions(), mode);
    file.commit();
    EXPECT_EQ(read("out"), "new");
    EXPECT_EQ(fs::status(folder_ / "out").permissions(), mode);
    fs::remove(folder_ / "out");
  }
}

TEST_F(System, AnOpenFileGivesItsOldBytesOrAnError) {
  const auto open = [&] {
    fs::last_write_time(write("in", "abcdef"), {});
    return InputFile(folder_ / "in");
  };
  const InputFile replaced = open();
  fs::rename(write("other", "ABCDEF"), folder_ / "in");
  EXPECT_EQ(replaced.text(1, 3), "bcd");
  const InputFile overwritten = open();
  write("in", "ABCDEF");
  EXPECT_THAT([&] { overwritten.text(); }, fails_with("has changed"));
  const InputFile cut = open();
  fs::resize_file(folder_ / "in", 2);
  EXPECT_THAT([&] { cut.text(); }, fails_with("has changed"));
}

TEST(Paths, ExpandAsInPython) {
  setenv("PLANCHA_TEST_PART", "$x", 1);
  EXPECT_EQ(expand_path("/$PLANCHA_TEST_PART/${PLANCHA_TEST_PART}y/$PLANCHA_UNSET/~/$"),
            "/$x/$xy/$PLANCHA_UNSET/~/$");
  EXPECT_EQ(expand_path("~no-such-user/a"), "~no-such-user/a");
  EXPECT_TRUE(expand_path("~root/a").is_absolute());
}

}  // namespace
}  // namespace plancha
