#include "bindings/python_insight.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/python_wait.h"
#include "wire/hash.h"

namespace nb = nanobind;

namespace bps::python {
namespace {

double in_units(Clock::duration time) { return std::chrono::duration<double>(time).count(); }

template <typename Engine>
nb::tuple read_gauges(Engine& engine) {
  const Figures figures = engine.gauges().read();
  nb::list lateness;
  for (const auto& [total, rounds] : figures.lateness) {
    lateness.append(nb::make_tuple(in_units(total), rounds));
  }
  nb::list open_rounds;
  for (const auto& [key, title, seconds, missing] : figures.open_rounds) {
    open_rounds.append(nb::make_tuple(key, as_text(title), seconds, missing));
  }
  return nb::make_tuple(in_units(figures.time.time_since_epoch()), figures.bytes, lateness,
                        open_rounds);
}

std::uintptr_t number_of(const void* event) { return reinterpret_cast<std::uintptr_t>(event); }

nb::tuple read_view(Worker& worker) {
  const Lookout::View view = worker.lookout().view();
  nb::list waits;
  for (const auto& [key, title, seconds, approved, members, kind, event] : view.waits) {
    waits.append(nb::make_tuple(key, as_text(title), seconds, approved, members,
                                static_cast<int>(kind), number_of(event)));
  }
  return nb::make_tuple(waits, view.ops_begun, view.is_joining);
}

template <typename Function>
auto without_gil(Function function) {
  const nb::gil_scoped_release released;
  return function();
}

}  // namespace

nb::object as_text(std::string_view text) {
  return nb::steal(
      PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "replace"));
}

void bind_insight(nb::class_<Server, Process>& server, nb::class_<Worker, Process>& worker) {
  server.def("read_gauges", read_gauges<Server>);
  worker.def("read_gauges", read_gauges<Worker>)
      .def("exposed_seconds", [](Worker& self) { return self.exposure().seconds(); })
      .def("progress",
           [](Worker& self, std::int32_t process_set) {
             const std::shared_ptr<const Group> group = self.directory().group(process_set);
             return nb::make_tuple(group->epoch.load(), group->rounds_begun.load());
           })
      .def("uneven_joins",
           [](Worker& self) { return self.directory().group(0)->uneven_joins.load(); })
      .def("all_can_catch_up",
           [](Worker& self) { return self.directory().group(0)->all_can_catch_up.load(); })
      .def("take_speed_sample",
           [](Worker& self) -> nb::object {
             const auto sample = self.speed_log().take_oldest();
             if (!sample) return nb::none();
             return nb::make_tuple(sample->unix_milliseconds, sample->megabytes_per_second);
           })
      .def("view", read_view)
      .def("lacks",
           [](Worker& self, std::uint32_t process_set, std::uint32_t epoch, std::uint64_t name,
              std::uint64_t round) {
             return self.lookout().lacks({process_set, epoch, name, round});
           })
      .def("epochs",
           [](Worker& self) {
             nb::list epochs;
             for (const auto& group : self.directory().groups()) {
               epochs.append(nb::make_tuple(group->serial, group->epoch.load()));
             }
             return epochs;
           })
      .def("waiting_threads",
           [](Worker& self) {
             nb::list threads;
             for (const WaitingThread& each : waiting_threads(self)) {
               threads.append(nb::make_tuple(each.ident, each.native_id, number_of(each.event)));
             }
             return threads;
           })
      .def_static("hash_name", [](const std::string& name) { return hash_text(name); })
      .def("end_in_deadlock",
           [](Worker& self, const std::string& reason) { self.abort(Code::kDeadlock, reason); })
      .def("is_tracing", [](Worker& self) { return self.is_tracing(); })
      .def("name_call",
           [](Worker& self, const std::string& name, std::string call) {
             self.refuse_if_inherited();
             self.name_call(name, std::move(call));
           })
      .def("send_note",
           [](Worker& self, PeerId rank, const nb::bytes& text) {
             self.send_note(rank, {text.c_str(), text.size()});
           })
      .def("next_note",
           [](Worker& self) -> nb::object {
             const auto note = without_gil([&self] { return self.lookout().next_note(); });
             if (!note) return nb::none();
             return nb::make_tuple(note->peer, nb::bytes(note->text.data(), note->text.size()));
           })
      .def("trace",
           [](Worker& self, std::uint64_t first, std::uint64_t end) {
             self.refuse_if_inherited();
             self.trace({first, end});
           })
      .def("next_traced", [](Worker& self) -> nb::object {
        const auto batch = without_gil([&self] { return self.traced().take(); });
        if (!batch) return nb::none();
        return nb::make_tuple(batch->from, batch->received, as_text(batch->lines));
      });
}

}  // namespace bps::python
