#include "transport/memory/results.h"

#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <new>
#include <string_view>

#include "transport/memory/child_watch.h"

namespace bps {
namespace {

// A result of up to this many bytes is not worth a page. Copying it takes no measurable time.
constexpr std::size_t kMostCopiedBytes = 1024;
// That limit doubles with each such number of results in the pools. After a fork, each of them may
// take three of the 65,530 mappings that Linux allows a process by default.
constexpr std::size_t kResultsPerDoubling = 512;

// Replaces the mapping of a block. Other threads see either the old one or the new one.
bool map_over(const Pool::Block& block, int flags, int fd, std::uint64_t offset) {
  return mmap(block.data, block.size, PROT_READ | PROT_WRITE, flags | MAP_FIXED, fd,
              static_cast<off_t>(offset)) != MAP_FAILED;
}

bool remap(const Pool::Block& block, int flags) {
  return map_over(block, flags, block.location.fd, block.location.offset);
}

// Moves a block's page tables to another address, and leaves the block mapped. That is a hundred
// times faster than clearing them, and the pages go on counting as this process's instead of as the
// child's own. Returns null before Linux 5.13, and if address space is limited.
void* park_page_tables(const Pool::Block& block) {
  rlimit limit{};
  if (getrlimit(RLIMIT_AS, &limit) != 0 || limit.rlim_cur != RLIM_INFINITY) return nullptr;
  constexpr long kMoveAndKeep = MREMAP_MAYMOVE | 4;  // with MREMAP_DONTUNMAP
  // Not through the C library, whose mremap UCX replaces. UCX sees the remapping that follows.
  const long moved = syscall(SYS_mremap, block.data, block.size, block.size, kMoveAndKeep, nullptr);
  if (moved == -1) return nullptr;
  void* const parked = std::bit_cast<void*>(moved);
  madvise(parked, block.size, MADV_DONTFORK);
  return parked;
}

// Copies of blocks for a child to map. They lie in a file, which takes no address space.
class Copies {
 public:
  // Returns the copy's offset in the file, unless the system refuses.
  std::optional<std::uint64_t> add(const Pool::Block& block) {
    if (!file_) file_ = Fd(memfd_create("byteps_like copies", MFD_CLOEXEC));
    for (std::size_t done = 0; done < block.size;) {
      const ssize_t count =
          pwrite(fd(), block.data + done, block.size - done, static_cast<off_t>(size_ + done));
      if (count <= 0) return std::nullopt;
      done += static_cast<std::size_t>(count);
    }
    return std::exchange(size_, size_ + block.size);
  }
  int fd() const { return file_.get(); }

 private:
  Fd file_;
  std::uint64_t size_ = 0;
};

// The other way to copy a block, which takes address space but no descriptor. Null if refused.
void* copy_in_memory(const Pool::Block& block) {
  void* const copy =
      mmap(nullptr, block.size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return copy == MAP_FAILED ? nullptr : std::memcpy(copy, block.data, block.size);
}

bool move_over(const Pool::Block& block, void* copy) {
  constexpr long kMoveTo = MREMAP_MAYMOVE | MREMAP_FIXED;
  return syscall(SYS_mremap, copy, block.size, block.size, kMoveTo, block.data) != -1;
}

void forbid_access(const Pool::Block& block) {
  if (mprotect(block.data, block.size, PROT_NONE) == 0) return;
  // That splits a mapping, which a process that has too many cannot do. The whole segment needs
  // none.
  struct stat segment{};
  if (fstat(block.location.fd, &segment) != 0) return;
  mprotect(block.data - block.location.offset, static_cast<std::size_t>(segment.st_size),
           PROT_NONE);
}

// All results that lie in any pool of this process. Forks are numbered from 1.
class SharedResults {
 public:
  // Never destroyed: TensorFlow may release a result after static destructors have run.
  static SharedResults& instance() {
    static auto* const results = new SharedResults;
    [[maybe_unused]] static const int installed =
        pthread_atfork([] { results->before_fork(); }, [] { results->after_fork_in_parent(); },
                       [] { results->after_fork_in_child(); });
    return *results;
  }

  bool takes(std::size_t size) {
    const std::scoped_lock lock(mutex_);
    const std::size_t doublings = (shared_.size() + private_.size()) / kResultsPerDoubling;
    return size > kMostCopiedBytes << doublings;
  }

  void add(const Pool::Block& block) {
    const std::scoped_lock lock(mutex_);
    shared_.emplace(block.data, Result{block});
  }

  void release(const std::shared_ptr<Pool>& pool, const Pool::Block& block) {
    std::unique_lock lock(mutex_);
    if (shared_.erase(block.data) > 0) {
      lock.unlock();
      return pool->give_back(block);
    }
    const auto entry = private_.extract(block.data);
    if (!entry) return;  // inherited
    if (entry.mapped().parked != nullptr) munmap(entry.mapped().parked, block.size);
    if (!remap(block, MAP_SHARED)) return;  // then it is never reused
    forget_gone_children();
    Withheld withheld{pool, block, entry.mapped().first_fork, forks_};
    try {
      if (!try_to_give_back(withheld)) withheld_.push_back(std::move(withheld));
    } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): then it is never reused
    }
  }

  // Returns the result that `data` lies in, unless there is none or it is private.
  const std::byte* claim(const std::byte* data) {
    const std::scoped_lock lock(mutex_);
    const auto after = shared_.upper_bound(data);
    if (after == shared_.begin()) return nullptr;
    Result& result = std::prev(after)->second;
    if (!std::less{}(data, result.block.data + result.block.size)) return nullptr;
    ++result.claims;
    return result.block.data;
  }

  void end_claim(const std::byte* data) {
    const std::scoped_lock lock(mutex_);
    const auto entry = shared_.find(data);
    if (entry == shared_.end()) return;  // inherited
    --entry->second.claims;
    entry->second.is_filled = true;
  }

  // The part of `range` between the private results on either side of `data`.
  Buffer narrow(const Buffer& range, const std::byte* data) {
    const std::scoped_lock lock(mutex_);
    std::byte* begin = range.data;
    std::byte* end = range.data + range.size;
    const auto after = private_.upper_bound(data);
    if (after != private_.end()) end = std::min(end, after->second.block.data, std::less{});
    if (after != private_.begin()) {
      const Pool::Block& before = std::prev(after)->second.block;
      begin = std::max(begin, before.data + before.size, std::less{});
    }
    if (std::less{}(data, begin)) return {};
    return {begin, static_cast<std::size_t>(end - begin), nullptr};
  }

  void reclaim() {
    const std::scoped_lock lock(mutex_);
    forget_gone_children();
  }

 private:
  struct Result {
    Pool::Block block;
    unsigned claims = 0;
    bool is_filled = false;               // until then the program cannot reach it
    std::uint64_t first_fork = 0;         // the one that made it private
    void* parked = nullptr;               // where its shared pages have been mapped since
    std::optional<std::uint64_t> copy{};  // during a fork that leaves it shared
    void* spare_copy = nullptr;           // in that one's place, if the file was refused
  };
  // A released result whose pages the children of these forks may read. It need not keep its pool,
  // since a child's mapping keeps the segment.
  struct Withheld {
    std::weak_ptr<Pool> pool;
    Pool::Block block;
    std::uint64_t first_fork;
    std::uint64_t last_fork;
  };

  bool try_to_give_back(const Withheld& withheld) {
    if (withheld.first_fork <= last_unwatched_fork_) return false;
    const auto reader = children_.lower_bound(withheld.first_fork);
    if (reader != children_.end() && reader->first <= withheld.last_fork) return false;
    if (const auto pool = withheld.pool.lock()) pool->give_back(withheld.block);
    return true;
  }

  void forget_gone_children() {
    if (std::erase_if(children_, [](const auto& each) { return each.second.is_gone(); }) == 0) {
      return;
    }
    std::erase_if(withheld_, [this](const Withheld& each) { return try_to_give_back(each); });
  }

  // Returns whether it could make the result copy-on-write.
  static bool make_private(Result& result) {
    const Pool::Block& block = result.block;
    result.parked = park_page_tables(block);
    if (remap(block, MAP_PRIVATE | MAP_NORESERVE)) return true;
    if (result.parked != nullptr) munmap(result.parked, block.size);
    remap(block, MAP_SHARED);  // a failure may have removed the old mapping
    return false;
  }

  // The lock is held throughout the fork, so an exchange that the child sees as ended has ended its
  // claim before this.
  void before_fork() {
    mutex_.lock();
    forget_gone_children();
    ++forks_;
    for (auto entry = shared_.begin(); entry != shared_.end();) {
      const auto current = entry++;
      Result& result = current->second;
      if (!result.is_filled) continue;
      if (result.claims == 0 && make_private(result)) {
        result.first_fork = forks_;
        private_.insert(shared_.extract(current));
      } else {
        result.copy = copies_.add(result.block);
        if (!result.copy) result.spare_copy = copy_in_memory(result.block);
      }
    }
    try {
      if (!private_.empty()) children_.try_emplace(forks_);
    } catch (const std::bad_alloc&) {
      last_unwatched_fork_ = forks_;
    }
  }

  void after_fork_in_parent() {
    copies_ = {};
    for (auto& [data, result] : shared_) {
      if (void* const copy = std::exchange(result.spare_copy, nullptr)) {
        munmap(copy, result.block.size);
      }
    }
    if (const auto child = children_.find(forks_); child != children_.end()) {
      child->second.after_fork();
    }
    mutex_.unlock();
  }

  // From here on the child's results are as good as ordinary memory, also in its own forks.
  void after_fork_in_child() {
    for (const auto& [data, result] : shared_) {
      if (!unshare(result) && result.is_filled) withdraw(result);
    }
    shared_.clear();
    private_.clear();
    withheld_.clear();
    children_.clear();
    copies_ = {};
    mutex_.unlock();
  }

  bool unshare(const Result& result) const {
    constexpr int kFlags = MAP_PRIVATE | MAP_NORESERVE;
    if (!result.is_filled) return map_over(result.block, kFlags | MAP_ANONYMOUS, -1, 0);
    if (result.spare_copy != nullptr) return move_over(result.block, result.spare_copy);
    return result.copy && map_over(result.block, kFlags, copies_.fd(), *result.copy);
  }

  // A child that cannot have a result's values must not read other values in their place, nor
  // write to its parent's.
  static void withdraw(const Result& result) {
    forbid_access(result.block);
    constexpr std::string_view kWarning =
        "byteps_like: warning: a forked child could not get its copy of a result, and will crash "
        "if it uses that result, or perhaps another; raise the limits on memory and on open files, "
        "or vm.max_map_count\n";
    std::ignore = write(STDERR_FILENO, kWarning.data(), kWarning.size());
  }

  std::mutex mutex_;
  std::map<const std::byte*, Result> shared_;
  std::map<const std::byte*, Result> private_;
  std::vector<Withheld> withheld_;
  std::map<std::uint64_t, ChildWatch> children_;  // by fork
  Copies copies_;
  std::uint64_t forks_ = 0;
  std::uint64_t last_unwatched_fork_ = 0;  // its child counts as living for ever
};

struct ResultLease {
  ResultLease(std::shared_ptr<Pool> from, std::size_t size)
      : pool(std::move(from)), block(pool->take_pages(size)) {
    SharedResults::instance().add(block);
  }
  ResultLease(const ResultLease&) = delete;
  ~ResultLease() { SharedResults::instance().release(pool, block); }

  std::shared_ptr<Pool> pool;
  Pool::Block block;
};

}  // namespace

Buffer allocate_result(Pool& pool, std::size_t size) {
  if (!SharedResults::instance().takes(size)) return Buffer::of_size(size);
  auto lease = std::make_shared<ResultLease>(pool.shared_from_this(), size);
  std::byte* const data = lease->block.data;
  return {data, size, std::move(lease)};
}

OutputClaim::OutputClaim(const Buffer& output)
    : result_(output.empty() ? nullptr : SharedResults::instance().claim(output.data)) {}

OutputClaim::~OutputClaim() {
  if (result_ != nullptr) SharedResults::instance().end_claim(result_);
}

Buffer shared_range_around(const Pool& pool, const Buffer& buffer) {
  const Buffer segment = pool.segment_of(buffer);
  return segment.empty() ? segment : SharedResults::instance().narrow(segment, buffer.data);
}

void reclaim_from_children() { SharedResults::instance().reclaim(); }

}  // namespace bps
