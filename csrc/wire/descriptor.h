#pragma once

#include <string>
#include <string_view>

#include "common/status.h"

namespace bps {

// What a rank says about an op. The home only compares and quotes it, so it is text.
struct Descriptor {
  std::string title;   // how messages call the tensor; it may differ between ranks
  std::string action;  // "the sum of float32 [3, 4]"; it must not

  // A title has no line break: users' names reach it through quote().
  std::string encode() const { return title + "\n" + action; }

  static Descriptor decode(std::string_view text) {
    const std::size_t split = text.find('\n');
    if (split == std::string_view::npos) throw ProtocolError("a descriptor without an action");
    return {std::string(text.substr(0, split)), std::string(text.substr(split + 1))};
  }
};

}  // namespace bps
