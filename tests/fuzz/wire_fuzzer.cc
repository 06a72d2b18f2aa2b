// Feeds bytes from three ranks through the decoders into a server's mesh and service. An
// input is a series of messages, each behind one byte that picks its sender.
#include <cstdlib>

#include "sum/service.h"
#include "sum/tables/row_set.h"
#include "wire/batch.h"

// NOLINTBEGIN(readability-identifier-naming): libFuzzer's names
extern "C" std::size_t LLVMFuzzerMutate(std::uint8_t* data, std::size_t size, std::size_t room);
// NOLINTEND(readability-identifier-naming)

namespace bps {
namespace {

constexpr PeerId kWorkers = 3;
constexpr std::size_t kLargestPiece = 1 << 16;  // larger ones find nothing more, and are slow
constexpr std::size_t kLongestInput = 12000;    // as `make fuzz` says

std::shared_ptr<SaveOrders> open_orders() {
  auto orders = std::make_shared<SaveOrders>();
  orders->open();
  return orders;
}

class Script final : public Transport {
 public:
  explicit Script(std::span<std::byte> bytes) : rest_(bytes) {}

  std::string address() const override { return ""; }
  bool shares_memory() const override { return false; }
  void connect(const Identity&, PeerId, const std::string&) override {}
  void seal(Milliseconds /*patience*/) override {}
  void disconnect(PeerId) override {}
  void flush() override {}
  Milliseconds prepare_to_sleep(bool) override { return {}; }
  std::vector<int> wake_fds(unsigned) const override { return {}; }

  // Whatever came in, what goes out must be well-formed, or an innocent process would be blamed.
  void send(PeerId to, Message message) override {
    message.header.payload_bytes = static_cast<std::uint32_t>(message.payload.size);
    std::vector<std::byte> bytes(batched_size(message.payload.size));
    write_batched(message, bytes.data());
    try {
      read_header(bytes);
    } catch (const ProtocolError&) {
      std::abort();
    }
    if (to >= kWorkers) std::abort();
  }

  bool poll(Receiver& receiver) override {
    if (rest_.empty()) return false;
    const PeerId from = std::to_integer<PeerId>(rest_.front()) % kWorkers;
    rest_ = rest_.subspan(1);
    std::vector<std::byte> aligned(rest_.begin(), rest_.end());
    std::span<std::byte> unread = aligned;
    try {
      Message message = read_batched(unread);
      rest_ = rest_.last(unread.size());
      if (message.header.kind == Kind::kVerdict) decode_counts(message.payload.text());
      if (message.header.piece_bytes <= kLargestPiece)
        receiver.on_message(from, std::move(message));
    } catch (const ProtocolError& error) {
      rest_ = {};
      receiver.on_loss(from, error.what());
    }
    return true;
  }

 private:
  std::span<std::byte> rest_;
};

class Subject final : Mesh::Handler {
 public:
  Subject(Transports transports, Membership membership)
      : mesh_(std::move(transports), std::move(membership), *this) {}

  void run() {
    while (mesh_.poll()) {
      mesh_.flush();
      if (mesh_.can_finish_closing()) mesh_.finish_closing();
    }
    service_.tick(Clock::now() + std::chrono::hours(1), 0);
  }

 private:
  void on_message(PeerId from, Message&& message) override {
    service_.on_message(from, std::move(message));
  }
  void on_connected() override {}
  void on_departure(PeerId peer) override { service_.on_departure(peer); }
  void on_closed(const Status&) override { service_.on_closed(); }

  Mesh mesh_;
  // A small host, so that it refuses a large copy.
  Service service_{mesh_, std::make_shared<TableStore>(
                              open_orders(), [] { return HostMemory{1 << 24, 1 << 24}; })};
};

template <typename Value>
std::string bytes_of(const Value& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

// Two pushes to a table, and then each other action. Calls `say(rank, header, payload)`.
template <typename Say>
void talk_of_a_table(const Say& say) {
  TableRequest request{.definition = {.dim = 2,
                                      .min_count = 2,
                                      .optimizer = RowOptimizer::kAdagrad,
                                      .steps_to_live = 3,
                                      .max_bytes = 1 << 20},
                       .rate = 1};
  const auto ask = [&](TableAction action, const std::string& body, std::size_t answer_body = 0) {
    request.action = action;
    std::string payload(TableMessage::bytes_before_body("t"), '\0');
    TableMessage::write(request, "t", reinterpret_cast<std::byte*>(payload.data()));
    const auto answer = static_cast<std::uint32_t>(sizeof(TableAnswer) + answer_body);
    say(0,
        {.kind = Kind::kPush, .solo = SoloAction::kTable, .piece_bytes = answer, .contributors = 1},
        payload + body);
  };
  constexpr std::int64_t kId = 5;
  const std::string bucket = bytes_of(static_cast<std::uint16_t>(bucket_of(kId)));
  for (const std::uint64_t count : {1U, 2U}) {
    request.kept = std::exchange(request.version, {.job = 1, .count = count});
    ask(TableAction::kStage, bytes_of(kId) + std::string(8, '@'));
    ask(TableAction::kApply, bucket);
  }
  ask(TableAction::kPull, bytes_of(kId), 8);
  ask(TableAction::kSurvey, bucket, sizeof(BucketState));
  request.flags = TableRequest::kMoves;
  ask(TableAction::kSnapshot, bucket);
  ask(TableAction::kRead, "", sizeof(BucketState));
  const BucketState state{
      .now = {request.version, 2, 2}, .kept = {request.kept, 1, 1}, .records = {1, 0, 0, 1}};
  const std::string copy = bytes_of(state) + bytes_of(RowSet::Head{kId, 2}) + std::string(16, '@') +
                           bytes_of(RowSet::Head{kId, 1}) + bytes_of(1U);
  request.size = copy.size();
  ask(TableAction::kWrite, copy);
  ask(TableAction::kInstall, bucket);
  request.version = request.kept;
  ask(TableAction::kRollBack, bucket);
  ask(TableAction::kSave, "an order");
  ask(TableAction::kDiscard, bucket);
  ask(TableAction::kDrop, bucket);
}

// A sum, an allgather, a compressed sum, an asynchronous tensor and a table that go well, and then
// the other requests: what mutations start from.
std::vector<std::byte> conversation() {
  std::vector<std::byte> bytes;
  const auto say = [&bytes](PeerId from, Header header, const std::string& payload) {
    header.payload_bytes = static_cast<std::uint32_t>(payload.size());
    bytes.push_back(static_cast<std::byte>(from));
    const std::size_t start = bytes.size();
    bytes.resize(start + batched_size(payload.size()));
    write_batched(text_message(header, payload), &bytes[start]);
  };
  const Descriptor sum{"a", "sum", {.elements = 4}};
  const Descriptor rows{"b", "rows", {.collective = Collective::kAllgather}, {2, 0, 1}, {5}};
  say(2, {.kind = Kind::kJoin}, "");
  for (PeerId rank = 0; rank < kWorkers; ++rank) {
    say(rank, {.kind = Kind::kDescribe}, sum.encode());
    say(rank, {.kind = Kind::kDescribe, .key = {.name = 1}}, rows.encode());
    say(rank,
        {.kind = Kind::kPush,
         .flags = kTakesResult,
         .dtype = DType::kFloat32,
         .piece_bytes = 16,
         .position = rank,
         .contributors = kWorkers},
        std::string(16, '@'));
    say(rank, {.kind = Kind::kMilestone}, MilestoneReport{}.encode());
    say(rank, {.kind = Kind::kDescribe, .solo = SoloAction::kSeed}, sum.encode());
    for (const SoloAction action : {SoloAction::kSeed, SoloAction::kUpdate, SoloAction::kSettle}) {
      say(rank, {.kind = Kind::kPush, .solo = action, .piece_bytes = 4, .contributors = 1},
          std::string(action == SoloAction::kSettle ? 0 : 4, '@'));
    }
    const Codec compressor{
        .scheme = static_cast<Scheme>(3 + rank), .options = Codec::kFeedback, .k = 2};
    const Codec accessor{.scheme = Scheme::kWhole,
                         .options = rank == 0 ? std::uint8_t{Codec::kWrites} : std::uint8_t{0},
                         .part = MemoryPart::kShardFeedback};
    for (const Codec& codec : {compressor, accessor}) {
      Preamble preamble{.codec = codec, .count = 3};
      std::string encoded(preamble.encoded_bytes(), '\0');
      encode(preamble, std::array{1.0F, -2.0F, 3.0F}.data(),
             reinterpret_cast<std::byte*>(encoded.data()));
      say(rank,
          {.kind = Kind::kPush,
           .encoding = 1,
           .key = {.name = 2},
           .piece_bytes = static_cast<std::uint32_t>(encoded.size()),
           .contributors = 1},
          encoded);
    }
  }
  talk_of_a_table(say);
  for (const Kind kind :
       {Kind::kSeeded, Kind::kCancel, Kind::kTraceOrder, Kind::kLeaving, Kind::kClose}) {
    say(0, {.kind = kind}, "");
  }
  say(1, {.kind = Kind::kLost}, LossReport{2, "it is gone"}.encode());
  return bytes;
}

}  // namespace
}  // namespace bps

// NOLINTBEGIN(readability-identifier-naming)
extern "C" std::size_t LLVMFuzzerCustomMutator(std::uint8_t* data, std::size_t size,
                                               std::size_t room, unsigned /*seed*/) {
  static const std::vector<std::byte> start = bps::conversation();
  if (start.size() > bps::kLongestInput) std::abort();  // it would never be used
  if (size > sizeof(bps::Header) || room < start.size()) return LLVMFuzzerMutate(data, size, room);
  std::memcpy(data, start.data(), start.size());
  return start.size();
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace bps;
  static const std::shared_ptr<Pool> pool = Pool::create();
  const auto given = std::as_bytes(std::span(data, size));
  std::vector<std::byte> bytes(given.begin(), given.end());
  const Milliseconds minute{60000};
  const std::vector<Peer> peers(kWorkers + 1, {"a process", Route::kUcx, ""});
  Subject({.pool = pool, .ucx = std::make_unique<Script>(bytes)},
          {{.id = kWorkers}, 0, kWorkers, peers, minute, minute, size % 2 == 1, 1})
      .run();
  return 0;
}
// NOLINTEND(readability-identifier-naming)
