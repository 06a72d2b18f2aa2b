#include "sum/weights/weight_seeder.h"

#include <algorithm>

#include "common/text.h"
#include "sum/gauges.h"

namespace bps {

void WeightSeeder::on_describe(PeerId from, const Message& message) {
  const Key& key = message.header.key;
  const Name name{key.process_set, key.name};
  const auto now = Clock::now();
  progress_.present(key.process_set, from);
  Caller caller{from, message.header, Descriptor::decode(message.payload.text()), now};
  std::vector<Caller>& callers = waiting_[name];
  callers.push_back(std::move(caller));
  if (admit(name, callers, now)) waiting_.erase(name);
}

void WeightSeeder::on_seeded(PeerId from, const Key& key) {
  const Name name{key.process_set, key.name};
  const auto tensor = tensors_.find(name);
  if (tensor == tensors_.end() || tensor->second.seeder.rank != from) {
    throw ProtocolError("a seed that it was not asked for");
  }
  tensor->second.is_seeded = true;
  const auto waiting = waiting_.find(name);
  if (waiting != waiting_.end() && admit(name, waiting->second, Clock::now())) waiting_.erase(name);
}

void WeightSeeder::on_departure(PeerId peer) {
  std::erase_if(tensors_, [peer](const auto& entry) {
    return !entry.second.is_seeded && entry.second.seeder.rank == peer;
  });
  for (auto& [name, callers] : waiting_) {
    std::erase_if(callers, [peer](const Caller& each) { return each.rank == peer; });
  }
  admit_all(Clock::now());
}

void WeightSeeder::tick(Clock::time_point now) {
  admit_all(now);
  const Milliseconds timeout = mesh_.membership().timeout;
  for (const auto& [name, callers] : waiting_) {
    const Caller& first = callers.front();
    if (now - first.came < timeout || mesh_.is_closing()) continue;
    const auto tensor = tensors_.find(name);
    const PeerId seeder = tensor != tensors_.end()
                              ? tensor->second.seeder.rank
                              : progress_.present(name.first, first.rank).front();
    mesh_.abort(
        {Code::kTimeout,
         cat(first.descriptor.title, " waited ", in_seconds(timeout), " for ", mesh_.label(seeder),
             " to give its initial value; if that is only slow, raise BYTEPS_TIMEOUT")});
  }
}

void WeightSeeder::admit_all(Clock::time_point now) {
  for (auto entry = waiting_.begin(); entry != waiting_.end();) {
    entry = admit(entry->first, entry->second, now) ? waiting_.erase(entry) : std::next(entry);
  }
}

bool WeightSeeder::admit(const Name& name, std::vector<Caller>& callers, Clock::time_point now) {
  auto tensor = tensors_.find(name);
  if (tensor == tensors_.end()) {
    const std::optional<std::size_t> chosen = choose_seeder(callers, now);
    if (!chosen) return callers.empty();
    const Caller& seeder = callers[*chosen];
    tensor = tensors_.emplace(name, Tensor{seeder, !seeder.has_seed()}).first;
    if (seeder.has_seed()) {
      mesh_.send(
          seeder.rank,
          {.header = {.kind = Kind::kVerdict, .flags = kAsksForSeed, .key = seeder.header.key}});
      callers.erase(callers.begin() + static_cast<std::ptrdiff_t>(*chosen));
    }
  }
  if (!tensor->second.is_seeded) return callers.empty();
  for (const Caller& caller : callers) answer(caller, tensor->second.seeder);
  return true;
}

// Picks the first member that is left, unless that member waits for the others in some other op.
// Any caller can begin a tensor that starts from zeros.
std::optional<std::size_t> WeightSeeder::choose_seeder(const std::vector<Caller>& callers,
                                                       Clock::time_point now) const {
  for (std::size_t index = 0; index < callers.size(); ++index) {
    const Caller& each = callers[index];
    const std::vector<PeerId> present = progress_.present(each.header.key.process_set, each.rank);
    if (!each.has_seed() || present.empty() || present.front() == each.rank) return index;
    if (now - each.came >= kLongWait && progress_.waits_for(present.front(), each.rank))
      return index;
  }
  return std::nullopt;
}

void WeightSeeder::answer(const Caller& caller, const Caller& seeder) {
  Header verdict{.kind = Kind::kVerdict, .key = caller.header.key};
  const bool comes_late = caller.has_seed() && !seeder.has_seed();
  if (caller.header.signature == seeder.header.signature && !comes_late) {
    mesh_.send(caller.rank, {.header = verdict});
    return;
  }
  verdict.code = Code::kMismatch;
  const std::string reason =
      comes_late ? cat("rank ", seeder.rank, " began it from zeros, but rank ", caller.rank,
                       " has an initial value. Give that in every call")
                 : cat("rank ", seeder.rank, " began it as ", seeder.descriptor.action,
                       ", but rank ", caller.rank, " gave ", caller.descriptor.action,
                       ". An asynchronous tensor keeps its type and shape");
  mesh_.send(caller.rank, text_message(verdict, cat("Mismatched calls for ",
                                                    caller.descriptor.title, ": ", reason)));
}

}  // namespace bps
