#include "wire/codec.h"

#include <algorithm>
#include <cmath>

#include "common/text.h"

namespace bps {

bool Codec::is_valid() const {
  if (accesses_memory()) return scheme == Scheme::kWhole && part <= MemoryPart::kShardFeedback;
  const double most_levels = has(kNatural) ? 126 : 32767;
  bool fits = true;
  if (scheme == Scheme::kDithering) fits = k >= 1 && k <= most_levels && k == std::floor(k);
  if (scheme == Scheme::kTopK || scheme == Scheme::kRandomK) fits = k > 0 && std::isfinite(k);
  return fits && scheme <= Scheme::kDithering && momentum >= 0 && momentum < 1;
}

std::size_t Codec::kept(std::size_t count) const {
  const auto all = static_cast<double>(count);
  return static_cast<std::size_t>(std::clamp(k < 1 ? k * all : k, 1.0, all));
}

std::string Codec::in_words() const {
  if (accesses_memory()) {
    return cat(has(kWrites) ? "a write" : "a read", " of part ", static_cast<int>(part),
               " of its compressor's memory");
  }
  std::string text;
  switch (scheme) {
    case Scheme::kOneBit: text = has(kScaled) ? "onebit" : "onebit without scaling"; break;
    case Scheme::kTopK: text = cat("topk(", exactly(k), ")"); break;
    case Scheme::kRandomK: text = cat("randomk(", exactly(k), ", seed ", seed, ")"); break;
    case Scheme::kDithering:
      text = cat("dithering(", exactly(k), has(kNatural) ? ", natural" : "", has(kL2) ? ", l2" : "",
                 ", seed ", seed, ")");
      break;
    default: text = "no compression";
  }
  if (has(kFeedback)) text += ", error feedback";
  return momentum == 0 ? text : cat(text, ", momentum ", exactly(momentum));
}

}  // namespace bps
