#include "worker/request.h"

#include "common/text.h"

namespace bps {

std::string Request::fault(std::uint32_t workers) const {
  if (name.size() > kMaxNameBytes || detail.size() > kMaxNameBytes) {
    return cat("a name may be at most ", kMaxNameBytes, " bytes long");
  }
  if (shape.size() > kMaxDimensions) {
    return cat("it has ", shape.size(), " dimensions, more than ", kMaxDimensions, "; reshape it");
  }
  if (collective == Collective::kBroadcast && root >= workers) {
    return cat("root_rank must be from 0 to ", workers - 1, ", not ", static_cast<int>(root));
  }
  if (collective != Collective::kBroadcast && dtype == DType::kBool) {
    return "bools cannot be added; cast them to a number type";
  }
  if (collective == Collective::kAverage && !is_floating(dtype)) {
    return "integers cannot be averaged in their own type; cast them to a float type";
  }
  std::size_t bytes = info(dtype).bytes;
  for (const std::int64_t extent : shape) bytes *= static_cast<std::size_t>(extent);
  if (bytes == output.size) return {};
  return cat("its shape needs ", bytes, " bytes, but the output has ", output.size);
}

std::string Request::title() const {
  constexpr std::size_t kShown = 200;
  const auto shorten = [](const std::string& text) {
    return quote(text.size() > kShown ? text.substr(0, kShown) + "..." : text);
  };
  const std::string named = name.empty() ? "an unnamed tensor" : "tensor " + shorten(name);
  return label.empty() ? named : cat(named, " (", shorten(label), ")");
}

Descriptor Request::describe() const {
  if (!objection.empty()) return {title(), "could not make the call: " + objection};
  std::string action = "asked for ";
  switch (collective) {
    case Collective::kSum: action += "the sum of "; break;
    case Collective::kAverage: action += "the average of "; break;
    case Collective::kBroadcast: action += cat("a broadcast from rank ", root, " of "); break;
  }
  action += cat(info(dtype).name, " [");
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    action += cat(axis == 0 ? "" : ", ", shape[axis]);
  }
  action += detail.empty() ? "]" : cat("] (", detail, ")");
  return {title(), std::move(action)};
}

}  // namespace bps
