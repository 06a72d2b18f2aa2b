#include <doctest/doctest.h>

#include <functional>
#include <random>
#include <vector>

#include "wire/asynchronous.h"
#include "wire/batch.h"
#include "wire/descriptor.h"
#include "wire/hash.h"

namespace bps {
namespace {

constexpr Header kPush{.kind = Kind::kPush,
                       .dtype = DType::kFloat32,
                       .piece_bytes = 20,
                       .payload_bytes = 20,
                       .contributors = 2};

std::vector<std::byte> batch_of(const Header& header) {
  std::vector<std::byte> bytes(batched_size(20));
  write_batched({header, Buffer::of_text("twenty bytes of text")}, bytes.data());
  return bytes;
}

TEST_CASE("wire: a batched message comes back, and no truncated one does") {
  std::vector<std::byte> bytes = batch_of(kPush);
  std::span<std::byte> whole = bytes;
  CHECK(std::string(read_batched(whole).payload.text()) == "twenty bytes of text");
  CHECK(whole.empty());
  for (std::size_t size = 0; size < bytes.size(); ++size) {
    std::span<std::byte> part(bytes.data(), size);
    CHECK_THROWS_AS(read_batched(part), ProtocolError);
  }
}

TEST_CASE("wire: each field is checked") {
  const std::vector<std::function<void(Header&)>> faults{
      [](Header& h) { ++h.version; },
      [](Header& h) { h.kind = static_cast<Kind>(200); },
      [](Header& h) { h.kind = Kind::kAbort; },
      [](Header& h) { h.dtype = static_cast<DType>(kDTypes.size()); },
      [](Header& h) { h.dtype = DType::kFloat64; },
      [](Header& h) { h.dtype = DType::kBool; },
      [](Header& h) { h.encoding = 2; },
      [](Header& h) { h.reduction = static_cast<Reduction>(9); },
      [](Header& h) { h.payload_bytes = 16; },
      [](Header& h) { h.piece_bytes = h.payload_bytes = 1U << 31U; },
      [](Header& h) { h.position = 2; },
      [](Header& h) { h.divisor = 0; },
      [](Header& h) { h.solo = static_cast<SoloAction>(9); },
      [](Header& h) { h.solo = SoloAction::kSettle; },
      [](Header& h) {
        h.solo = SoloAction::kSeed;
        h.payload_bytes = 0;
      },
      [](Header& h) {
        h.solo = SoloAction::kUpdate;
        h.reduction = Reduction::kCopy;
        h.dtype = DType::kBool;
      },
  };
  for (const auto& fault : faults) {
    Header header = kPush;
    fault(header);
    CHECK_THROWS_AS(read_header(batch_of(header)), ProtocolError);
  }
}

TEST_CASE("wire: a descriptor comes back, and no truncated or impossible one does") {
  Descriptor sent{"title", "", {7, Collective::kAlltoall}, {2, 0}, {3, 4}};
  const std::string bytes = sent.encode();
  const Descriptor received = Descriptor::decode(bytes + "action");
  CHECK((received.title == "title" && received.action == "action"));
  CHECK((received.members == sent.members && received.counts == sent.counts));
  CHECK(received.outline.elements == 7);
  for (std::size_t size = 0; size < bytes.size(); ++size) {
    CHECK_THROWS_AS(Descriptor::decode(bytes.substr(0, size)), ProtocolError);
  }
  sent.counts = {-1};
  CHECK_THROWS_AS(Descriptor::decode(sent.encode()), ProtocolError);
}

TEST_CASE("wire: asynchronous mode's reports come back, and no truncated one does") {
  const MilestoneReport sent{{{3, ~std::uint64_t{0}}, 5}, {2, 0}};
  const MilestoneReport received = MilestoneReport::decode(sent.encode());
  CHECK((received.milestone == sent.milestone && received.members == sent.members));
  const std::string least = MilestoneReport{}.encode();
  for (std::size_t size = 0; size < least.size(); ++size) {
    CHECK_THROWS_AS(MilestoneReport::decode(least.substr(0, size)), ProtocolError);
  }
  CHECK_THROWS_AS(MilestoneReport::decode(least + "x"), ProtocolError);

  const LossReport loss = LossReport::decode(LossReport{7, "killed"}.encode());
  CHECK((loss.worker == 7 && loss.reason == "killed"));
  CHECK_THROWS_AS(LossReport::decode("abc"), ProtocolError);
}

TEST_CASE("wire: a damaged batch is refused or stays within its bytes") {
  std::mt19937 random(3);
  int refused = 0;
  for (int trial = 0; trial < 5000; ++trial) {
    std::vector<std::byte> bytes = batch_of(kPush);
    bytes[random() % sizeof(Header)] = static_cast<std::byte>(random());
    std::span<std::byte> rest = bytes;
    try {
      const Buffer payload = read_batched(rest).payload;
      REQUIRE(payload.data + payload.size <= bytes.data() + bytes.size());
    } catch (const ProtocolError&) {
      ++refused;
    }
  }
  CHECK(refused > 1000);
}

TEST_CASE("wire: the hash is the published one, since every machine must agree on it") {
  CHECK(scramble(0x9e3779b97f4a7c15ULL) == 0xe220a8397b1dcdafULL);  // SplitMix64's first output
  CHECK(hash_text("a") == scramble(0xaf63dc4c8601ec8cULL));         // FNV-1a
}

}  // namespace
}  // namespace bps
