#include "worker/lookout.h"

#include <algorithm>

#include "sum/gauges.h"

namespace bps {
namespace {

// The oldest are listed with their members; for the others that would be a product of two sizes.
constexpr std::size_t kMostDetailed = 16;

}  // namespace

void Lookout::observe(const Ops& ops, Clock::time_point now, const Mesh& mesh) {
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
      const bool detailed = waits.size() < kMostDetailed;
      waits.push_back({key_text(op->key), detailed ? op->request.title() : "",
                       std::chrono::duration<double>(now - op->began).count(),
                       op->approved && !op->request.is_solo(),
                       detailed ? op->group->members : std::vector<PeerId>{}});
      std::erase_if(waits.back().members, [&](PeerId rank) { return !mesh.is_open(rank); });
    }
  }
  const std::scoped_lock lock(mutex_);
  waits_ = std::move(waits);
  if (any_long && incoming_.empty()) incoming_.put({mesh.self(), ""});
}

std::deque<Lookout::Note> Lookout::take_outgoing() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(outgoing_, {});
}

void Lookout::close() {
  const std::scoped_lock lock(mutex_);
  closed_ = true;
  waits_.clear();
  incoming_.close();
}

std::vector<Lookout::Wait> Lookout::waits() const {
  const std::scoped_lock lock(mutex_);
  return waits_;
}

void Lookout::post(Note note) {
  const std::scoped_lock lock(mutex_);
  if (!closed_) outgoing_.push_back(std::move(note));
}

}  // namespace bps
