#include "transport/ucx/registrations.h"

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>

#include "common/text.h"
#include "transport/memory/results.h"

namespace bps {
namespace {

std::uint64_t forks_so_far() {
  static std::atomic<std::uint64_t> forks{0};
  [[maybe_unused]] static const int installed = pthread_atfork(nullptr, [] { ++forks; }, nullptr);
  return forks;
}

// UCX registers for writing too, and would log an error in each step. False if it is not known.
bool is_read_only(std::byte* data) {
  constexpr int kPopulateForWriting = 23;  // MADV_POPULATE_WRITE, from Linux 5.14 on
  static const bool can_ask = madvise(nullptr, 0, kPopulateForWriting) == 0;
  static const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  std::byte* first = data - (reinterpret_cast<std::uintptr_t>(data) % page);
  return can_ask && madvise(first, page, kPopulateForWriting) != 0;
}

}  // namespace

Registrations::Registrations(const UcxApi& ucx, ucp_context_h context, Pool& pool)
    : ucx_(ucx), context_(context), pool_(pool) {
  pool_.keep_pages();
}

Registrations::~Registrations() { pool_.stop_keeping_pages(); }

void Registrations::expect(const Buffer& tensor) {
  if (tensors_.size() >= next_sweep_) {
    std::erase_if(tensors_, [](const auto& each) { return each.second.owner.expired(); });
    next_sweep_ = 2 * (tensors_.size() + 8);
  }
  // A dead one within it would hide it from the pieces beyond.
  for (auto inner = tensors_.lower_bound(tensor.data);
       inner != tensors_.end() && std::less{}(inner->first, tensor.data + tensor.size);) {
    inner = inner->second.owner.expired() ? tensors_.erase(inner) : std::next(inner);
  }
  tensors_.insert_or_assign(tensor.data, Tensor{tensor.size, tensor.owner});
}

bool Registrations::admit(const Buffer& piece) {
  forget_if_forked();
  if (const Buffer range = shared_range_around(pool_, piece); !range.empty()) {
    return admit_shared(piece, range);
  }
  if (const auto after = tensors_.upper_bound(piece.data); after != tensors_.begin()) {
    auto& [data, tensor] = *std::prev(after);
    if (!tensor.owner.expired() && std::less_equal{}(piece.data + piece.size, data + tensor.size)) {
      if (!tensor.is_registered) tensor.is_registered = cache(data, tensor.size);
      return *tensor.is_registered;
    }
  }
  return cache(piece.data, piece.size);
}

// Registers a whole segment, except for the results that a fork has made private: registering those
// would copy them. A range grows as they are released, and is then registered only for a new piece.
bool Registrations::admit_shared(const Buffer& piece, const Buffer& range) {
  if (const auto after = shared_ranges_.upper_bound(piece.data); after != shared_ranges_.begin()) {
    const Range& known = std::prev(after)->second;
    if (std::less_equal{}(piece.data + piece.size, known.end)) return known.is_registered;
  }
  const Range added{range.data + range.size, cache(range.data, range.size)};
  shared_ranges_.erase(shared_ranges_.lower_bound(range.data),
                       shared_ranges_.lower_bound(added.end));
  shared_ranges_.emplace(range.data, added);
  return added.is_registered;
}

Buffer Registrations::allocate(std::size_t size) {
  Buffer buffer = pool_.allocate(size);
  if (!admit(buffer)) {
    throw Error(Code::kInternal,
                cat("cannot register ", pool_.segment_of(buffer).size >> 20U,
                    " MiB more for RDMA; raise `ulimit -l`, or set DMLC_ENABLE_RDMA=0"));
  }
  return buffer;
}

// UCX empties its cache at a fork.
void Registrations::forget_if_forked() {
  const std::uint64_t forks = forks_so_far();
  if (std::exchange(forks_seen_, forks) == forks) return;
  shared_ranges_.clear();
  for (auto& [data, tensor] : tensors_) tensor.is_registered.reset();
}

bool Registrations::cache(std::byte* data, std::size_t size) const {
  if (is_read_only(data)) return false;
  ucp_mem_map_params_t range{};
  range.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH;
  range.address = data;
  range.length = size;
  ucp_mem_h handle = nullptr;
  if (ucx_.ucp_mem_map(context_, &range, &handle) != UCS_OK) return false;
  ucx_.ucp_mem_unmap(context_, handle);
  return true;
}

}  // namespace bps
