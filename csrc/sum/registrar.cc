#include "sum/registrar.h"

#include <algorithm>

#include "common/text.h"
#include "sum/gauges.h"

namespace bps {

void Registrar::on_describe(PeerId from, const Message& message) {
  const Key& key = message.header.key;
  const Name name{key.process_set, key.name};
  const auto now = Clock::now();
  roll_.present(key.process_set, from);
  Applicant applicant{from, message.header, Descriptor::decode(message.payload.text()), now};
  std::vector<Applicant>& applicants = waiting_[name];
  applicants.push_back(std::move(applicant));
  if (admit(name, applicants, now)) waiting_.erase(name);
}

void Registrar::on_seeded(PeerId from, const Key& key) {
  const Name name{key.process_set, key.name};
  const auto tensor = tensors_.find(name);
  if (tensor == tensors_.end() || tensor->second.founder.rank != from) {
    throw ProtocolError("a seed that it was not asked for");
  }
  tensor->second.is_seeded = true;
  const auto waiting = waiting_.find(name);
  if (waiting != waiting_.end() && admit(name, waiting->second, Clock::now())) waiting_.erase(name);
}

void Registrar::on_departure(PeerId peer) {
  std::erase_if(tensors_, [peer](const auto& entry) {
    return !entry.second.is_seeded && entry.second.founder.rank == peer;
  });
  for (auto& [name, applicants] : waiting_) {
    std::erase_if(applicants, [peer](const Applicant& each) { return each.rank == peer; });
  }
  admit_all(Clock::now());
}

void Registrar::tick(Clock::time_point now) {
  admit_all(now);
  const Milliseconds timeout = mesh_.membership().timeout;
  for (const auto& [name, applicants] : waiting_) {
    const Applicant& first = applicants.front();
    if (now - first.came < timeout || mesh_.is_closing()) continue;
    const auto tensor = tensors_.find(name);
    const PeerId seeder = tensor != tensors_.end() ? tensor->second.founder.rank
                                                   : roll_.present(name.first, first.rank).front();
    mesh_.abort(
        {Code::kTimeout,
         cat(first.descriptor.title, " waited ", in_seconds(timeout), " for ", mesh_.label(seeder),
             " to give its initial value; if that is only slow, raise BYTEPS_TIMEOUT")});
  }
}

void Registrar::admit_all(Clock::time_point now) {
  for (auto entry = waiting_.begin(); entry != waiting_.end();) {
    entry = admit(entry->first, entry->second, now) ? waiting_.erase(entry) : std::next(entry);
  }
}

bool Registrar::admit(const Name& name, std::vector<Applicant>& applicants, Clock::time_point now) {
  auto tensor = tensors_.find(name);
  if (tensor == tensors_.end()) {
    const std::optional<std::size_t> chosen = choose_founder(applicants, now);
    if (!chosen) return applicants.empty();
    const Applicant& founder = applicants[*chosen];
    tensor = tensors_.emplace(name, Tensor{founder, !founder.has_seed()}).first;
    if (founder.has_seed()) {
      // A verdict with a count says: you give the seed.
      mesh_.send(founder.rank, text_message({.kind = Kind::kVerdict, .key = founder.header.key},
                                            encode_counts({1})));
      applicants.erase(applicants.begin() + static_cast<std::ptrdiff_t>(*chosen));
    }
  }
  if (!tensor->second.is_seeded) return applicants.empty();
  for (const Applicant& applicant : applicants) answer(applicant, tensor->second.founder);
  return true;
}

// The first member that is left, unless it waits for the others in some other op. A tensor
// that starts from zeros needs nobody.
std::optional<std::size_t> Registrar::choose_founder(const std::vector<Applicant>& applicants,
                                                     Clock::time_point now) const {
  for (std::size_t index = 0; index < applicants.size(); ++index) {
    const Applicant& each = applicants[index];
    const std::vector<PeerId> present = roll_.present(each.header.key.process_set, each.rank);
    if (!each.has_seed() || present.empty() || present.front() == each.rank) return index;
    if (now - each.came >= kLongWait && roll_.waits_for(present.front(), each.rank)) return index;
  }
  return std::nullopt;
}

void Registrar::answer(const Applicant& applicant, const Applicant& founder) {
  Header verdict{.kind = Kind::kVerdict, .key = applicant.header.key};
  const bool comes_late = applicant.has_seed() && !founder.has_seed();
  if (applicant.header.signature == founder.header.signature && !comes_late) {
    mesh_.send(applicant.rank, {.header = verdict});
    return;
  }
  verdict.code = Code::kMismatch;
  const std::string reason =
      comes_late ? cat("rank ", founder.rank, " began it from zeros, but rank ", applicant.rank,
                       " has an initial value. Give that in every call")
                 : cat("rank ", founder.rank, " began it as ", founder.descriptor.action,
                       ", but rank ", applicant.rank, " gave ", applicant.descriptor.action,
                       ". An asynchronous tensor keeps its type and shape");
  mesh_.send(applicant.rank, text_message(verdict, cat("Mismatched calls for ",
                                                       applicant.descriptor.title, ": ", reason)));
}

}  // namespace bps
