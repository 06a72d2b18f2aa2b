#include "bindings/python_tables.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings/python_exchange.h"
#include "bindings/python_wait.h"
#include "sum/tables/bucket.h"
#include "sum/tables/row_math.h"
#include "worker/tables/table_call.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace bps::python {
namespace {

template <typename Value, typename... Shape>
using HostArray = nb::ndarray<Value, nb::numpy, nb::c_contig, nb::device::cpu, Shape...>;
using Ids = HostArray<const std::int64_t, nb::ndim<1>>;
using Replicas = HostArray<const PeerId, nb::shape<-1, kBuckets>>;
using Version = std::tuple<std::uint64_t, std::uint32_t, std::uint32_t, std::uint64_t>;

// Guarded by the GIL, and never destroyed, since freeing a large table would only delay the exit.
struct Stores {
  Token generation{};
  std::weak_ptr<TableStore> latest;
  std::shared_ptr<TableStore> kept;
  std::map<pid_t, std::shared_ptr<SaveOrders>> orders;  // a forked child needs a writer of its own
};
Stores& stores() {
  static auto* const instance = new Stores;
  return *instance;
}

std::shared_ptr<SaveOrders> orders_of_this_process() {
  return stores().orders.try_emplace(getpid(), std::make_shared<SaveOrders>()).first->second;
}

TableVersion as_version(const Version& given) {
  const auto& [job, generation, is_alone, count] = given;
  return {job, generation, is_alone, count};
}

// A call, with the worker that it must not outlive.
struct BoundCall {
  nb::object owner;
  Worker& worker;
  TableCall call;
  std::size_t pulled_floats = 0;

  const std::vector<TableCall::Part>& parts() {
    if (!call.ended().done() || !call.ended().status().ok()) {
      throw Error(Code::kInvalid, "the call has no answers; wait for it first");
    }
    return call.parts();
  }
};

void bind_table_definition(nb::module_& module) {
  module.attr("BUCKETS") = kBuckets;
  module.attr("MAX_TABLE_DIM") = kMaxTableDim;
  module.attr("MAX_TABLE_NAME_BYTES") = kMaxTableNameBytes;
  module.attr("TABLE_MESSAGE_BYTES") = TableCall::kMessageBytes;
  nb::class_<TableDefinition>(module, "TableDefinition", "See csrc/wire/tables.h.")
      .def(
          "__init__",
          [](TableDefinition* self, std::uint32_t dim, std::uint32_t min_count,
             std::uint32_t optimizer, std::uint32_t initializer, std::uint64_t seed,
             std::uint64_t steps_to_live, std::uint64_t max_bytes,
             std::array<double, 2> distribution, std::array<double, 4> options) {
            new (self) TableDefinition{dim,
                                       min_count,
                                       RowOptimizer{optimizer},
                                       RowInitializer{initializer},
                                       seed,
                                       steps_to_live,
                                       max_bytes,
                                       distribution,
                                       options};
          },
          "dim"_a, "min_count"_a, "optimizer"_a, "initializer"_a, "seed"_a, "steps_to_live"_a,
          "max_bytes"_a, "distribution"_a, "options"_a)
      .def("fields",
           [](const TableDefinition& self) {
             return std::make_tuple(self.dim, self.min_count, std::uint32_t(self.optimizer),
                                    std::uint32_t(self.initializer), self.seed, self.steps_to_live,
                                    self.max_bytes, self.distribution, self.options);
           })
      .def_prop_ro("row_width", row_width)
      .def_prop_ro("least_max_bytes", Bucket::least_max_bytes);
}

void bind_table_request(nb::module_& module) {
  nb::enum_<TableAction>(module, "TableAction")
      .value("STAGE", TableAction::kStage)
      .value("APPLY", TableAction::kApply)
      .value("SURVEY", TableAction::kSurvey)
      .value("ROLL_BACK", TableAction::kRollBack)
      .value("DISCARD", TableAction::kDiscard)
      .value("DROP", TableAction::kDrop)
      .value("SNAPSHOT", TableAction::kSnapshot)
      .value("SAVE", TableAction::kSave)
      .value("READ", TableAction::kRead)
      .value("WRITE", TableAction::kWrite)
      .value("INSTALL", TableAction::kInstall);
  nb::class_<TableRequest>(module, "TableRequest")
      .def(
          "__init__",
          [](TableRequest* self, const TableDefinition& definition, TableAction action,
             const Version& version, const Version& kept, double rate, double divisor,
             std::int64_t since, std::uint64_t copy, std::uint64_t offset, std::uint64_t size,
             std::uint32_t position, bool assigns, bool alone, bool moves) {
            const unsigned flags = (assigns ? unsigned{TableRequest::kAssigns} : 0U) |
                                   (alone ? unsigned{TableRequest::kAlone} : 0U) |
                                   (moves ? unsigned{TableRequest::kMoves} : 0U);
            new (self) TableRequest{definition,
                                    as_version(version),
                                    as_version(kept),
                                    rate,
                                    divisor,
                                    since,
                                    copy,
                                    offset,
                                    size,
                                    action,
                                    flags,
                                    position};
          },
          "definition"_a, "action"_a, nb::kw_only(), "version"_a = Version{}, "kept"_a = Version{},
          "rate"_a = 0, "divisor"_a = 1, "since"_a = 0, "copy"_a = 0, "offset"_a = 0, "size"_a = 0,
          "position"_a = 0, "assigns"_a = false, "alone"_a = false, "moves"_a = false);

  nb::enum_<TableOutcome>(module, "TableOutcome")
      .value("DONE", TableOutcome::kDone)
      .value("OTHER_DEFINITION", TableOutcome::kOtherDefinition)
      .value("NO_MEMORY", TableOutcome::kNoMemory)
      .value("BAD_COPY", TableOutcome::kBadCopy);
  nb::class_<TableAnswer>(module, "TableAnswer")
      .def_ro("definition", &TableAnswer::definition)
      .def_ro("outcome", &TableAnswer::outcome)
      .def_ro("number", &TableAnswer::number)
      .def_prop_ro(
          "has_evicted",
          [](const TableAnswer& self) { return (self.notes & TableAnswer::kHasEvicted) != 0; })
      .def_prop_ro("is_low_on_memory", [](const TableAnswer& self) {
        return (self.notes & TableAnswer::kIsLowOnMemory) != 0;
      });
}

void add_pull(BoundCall& self, const TableDefinition& table, const Ids& ids,
              const Replicas& replicas) {
  if (replicas.shape(0) == 0) throw Error(Code::kInvalid, "the table has no shards");
  const nb::gil_scoped_release released;
  self.call.add_pull(table, {ids.data(), ids.size()}, TableCall::Shards(replicas.data(), kBuckets));
  self.pulled_floats = ids.size() * table.dim;
}

std::size_t add_rows(BoundCall& self, const TableRequest& stage, const Ids& ids,
                     const HostArray<const float>& rows, float factor, const Replicas& replicas) {
  if (rows.size() != ids.size() * stage.definition.dim) {
    throw Error(Code::kInvalid, "each id needs one row");
  }
  const nb::gil_scoped_release released;
  std::vector<TableCall::Shards> shards;
  shards.reserve(replicas.shape(0));
  for (std::size_t replica = 0; replica < replicas.shape(0); ++replica) {
    shards.emplace_back(replicas.data() + replica * kBuckets, kBuckets);
  }
  return self.call.add_rows(stage, {ids.data(), ids.size()}, rows.data(), factor, shards);
}

void write_pulled(BoundCall& self, const HostArray<float>& rows) {
  if (rows.size() != self.pulled_floats) throw Error(Code::kInvalid, "each id needs one row");
  self.parts();
  const nb::gil_scoped_release released;
  self.call.write_pulled(rows.data());
}

void write_bodies(BoundCall& self, const HostArray<std::uint8_t>& bytes) {
  auto room = std::as_writable_bytes(std::span(bytes.data(), bytes.size()));
  for (const TableCall::Part& part : self.parts()) {
    const Buffer body = part.body();
    if (body.size > room.size()) throw Error(Code::kInvalid, "the answers need more room");
    std::copy_n(body.data, body.size, room.data());
    room = room.subspan(body.size);
  }
}

void bind_table_call(nb::module_& module) {
  nb::class_<BoundCall>(module, "TableCall", "See csrc/worker/tables/table_call.h.")
      .def(
          "__init__",
          [](BoundCall* self, Exchange::Engine worker, std::string name) {
            new (self) BoundCall{nb::borrow(worker.h), *worker.p, {*worker.p, std::move(name)}};
          },
          nb::sig("def __init__(self, worker: Worker, name: str, /) -> None"))
      .def("add",
           [](BoundCall& self, PeerId shard, const TableRequest& request,
              const HostArray<const std::uint8_t>& body, std::size_t answer_bytes) {
             self.call.add(shard, request, std::as_bytes(std::span(body.data(), body.size())),
                           answer_bytes);
           })
      .def("add_pull", add_pull)
      .def("add_rows", add_rows)
      .def("submit", [](BoundCall& self, bool blocking) { self.call.submit(!blocking); })
      .def("done", [](BoundCall& self) { return self.call.ended().done(); })
      .def(
          "wait",
          [](BoundCall& self, std::optional<double> seconds) {
            return wait(self.worker, self.call.ended(), seconds);
          },
          "seconds"_a = nb::none())
      .def("report_to",
           [](BoundCall& self, Completions& completions, std::uint64_t ticket) {
             self.worker.refuse_if_inherited();
             self.call.when_ended([&completions, ticket] { completions.put(ticket); });
           })
      .def("answers",
           [](BoundCall& self) {
             std::vector<std::tuple<PeerId, TableAnswer>> answers;
             for (const auto& part : self.parts()) answers.emplace_back(part.shard, part.answer());
             return answers;
           })
      .def("write_pulled", write_pulled, nb::arg().noconvert())
      .def("write_bodies", write_bodies, nb::arg().noconvert());
}

// All of these keep the GIL, since a daemon thread calls them.
void bind_save_orders(nb::module_& module) {
  nb::class_<SaveOrder>(module, "SaveOrder", "See csrc/sum/tables/save_orders.h.")
      .def_prop_ro(
          "text",
          [](const SaveOrder& self) { return nb::bytes(self.text.data(), self.text.size()); })
      .def("snapshot", [](const SaveOrder& self, std::size_t bucket, std::int64_t since) {
        auto copy = std::make_unique<Buffer>(self.snapshot(bucket, since));
        const nb::capsule owner(copy.get(),
                                [](void* held) noexcept { delete static_cast<Buffer*>(held); });
        const Buffer& bytes = *copy.release();
        return HostArray<std::uint8_t>(bytes.data, {bytes.size}, owner);
      });
  nb::class_<SaveOrders>(module, "SaveOrders")
      .def_static(
          "of_this_process", [] { return orders_of_this_process().get(); },
          nb::rv_policy::reference)
      .def("open", &SaveOrders::open)
      .def("first", &SaveOrders::first)
      .def("remove_first", &SaveOrders::remove_first);
}

}  // namespace

std::shared_ptr<TableStore> table_store_for(const Membership& membership) {
  Stores& own = stores();
  const bool is_known =
      std::exchange(own.generation, membership.self.token) == membership.self.token;
  // A job of one always has the same token, and shares its store with no other engine.
  std::shared_ptr<TableStore> store = membership.keeps_tables                   ? own.kept
                                      : is_known && membership.peers.size() > 1 ? own.latest.lock()
                                                                                : nullptr;
  if (!store) store = std::make_shared<TableStore>(orders_of_this_process());
  own.latest = store;
  own.kept = membership.keeps_tables ? store : nullptr;
  return store;
}

void bind_tables(nb::module_& module) {
  bind_table_definition(module);
  bind_table_request(module);
  bind_table_call(module);
  bind_save_orders(module);
  module.def("holds_rows", [] { return stores().kept && !stores().kept->figures().empty(); });
  module.def("forget_tables", [] { stores().kept.reset(); });
}

}  // namespace bps::python
