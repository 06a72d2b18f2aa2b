#include "worker/lookout.h"

#include <algorithm>

#include "common/text.h"

namespace bps {
namespace {

constexpr std::chrono::seconds kLongWait{1};
// A program that holds the GIL reads none. One note from each rank of the largest job fits.
constexpr std::size_t kMostUnread = 1U << 16U;
// The oldest are listed with their members; for the others that would be a product of two sizes.
constexpr std::size_t kMostDetailed = 16;

}  // namespace

void Lookout::observe(const Ops& ops, Clock::time_point now, PeerId self) {
  // A join may rightly take long.
  const auto counts = [](const Op& op) { return op.request.collective != Collective::kJoin; };
  const bool any_long = std::ranges::any_of(ops, [&](const auto& entry) {
    return counts(*entry.second) && now - entry.second->began >= kLongWait;
  });
  std::vector<Wait> waits;
  if (any_long) {
    std::vector<const Op*> oldest_first;
    for (const auto& [key, op] : ops) {
      if (counts(*op)) oldest_first.push_back(op.get());
    }
    std::ranges::sort(oldest_first, {}, [](const Op* op) { return op->urgency.sequence; });
    for (const Op* op : oldest_first) {
      const auto& [process_set, epoch, name, round] = op->key;
      const bool detailed = waits.size() < kMostDetailed;
      waits.push_back({cat(process_set, "/", epoch, "/", name, "/", round),
                       detailed ? op->request.title() : "",
                       std::chrono::duration<double>(now - op->began).count(), op->approved,
                       detailed ? op->group->members : std::vector<PeerId>{}});
    }
  }
  const std::scoped_lock lock(mutex_);
  waits_ = std::move(waits);
  if (!any_long || !incoming_.empty()) return;
  incoming_.push_back({self, ""});
  changed_.notify_all();
}

void Lookout::receive(Note note) {
  const std::scoped_lock lock(mutex_);
  if (incoming_.size() < kMostUnread) incoming_.push_back(std::move(note));
  changed_.notify_all();
}

std::deque<Lookout::Note> Lookout::take_outgoing() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(outgoing_, {});
}

void Lookout::close() {
  const std::scoped_lock lock(mutex_);
  closed_ = true;
  waits_.clear();
  changed_.notify_all();
}

std::vector<Lookout::Wait> Lookout::waits() const {
  const std::scoped_lock lock(mutex_);
  return waits_;
}

void Lookout::post(Note note) {
  const std::scoped_lock lock(mutex_);
  if (!closed_) outgoing_.push_back(std::move(note));
}

std::optional<Lookout::Note> Lookout::next_note() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return closed_ || !incoming_.empty(); });
  if (closed_) return std::nullopt;
  Note note = std::move(incoming_.front());
  incoming_.pop_front();
  return note;
}

}  // namespace bps
