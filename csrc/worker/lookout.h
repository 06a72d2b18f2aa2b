#pragma once

#include <deque>
#include <mutex>
#include <optional>

#include "common/inbox.h"
#include "worker/op.h"

namespace bps {

// What the engine shows a thread that explains long waits, and the notes that such threads of
// different ranks send each other. It costs nothing until an op has waited for a second.
class Lookout {
 public:
  struct Wait {
    std::string key;  // the same on every member
    std::string title;
    double seconds;
    bool approved;  // then every member has arrived
    std::vector<PeerId> members;
  };
  struct Note {
    PeerId peer;
    std::string text;  // empty only says that some op has waited long
  };

  // By whoever has the loop's turn.
  void observe(const Ops& ops, Clock::time_point now, const Mesh& mesh);
  void receive(Note note) { incoming_.put(std::move(note)); }
  std::deque<Note> take_outgoing();
  void close();

  // By any thread. The engine must be woken after post().
  std::vector<Wait> waits() const;
  void post(Note note);
  // Blocks. Gives nothing once the engine has closed.
  std::optional<Note> next_note() { return incoming_.take(); }

 private:
  Inbox<Note> incoming_{1U << 16U};  // one from each rank of the largest job
  mutable std::mutex mutex_;         // guards the rest
  std::vector<Wait> waits_;
  std::deque<Note> outgoing_;
  bool closed_ = false;
};

}  // namespace bps
