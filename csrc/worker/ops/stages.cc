#include "worker/ops/stages.h"

#include <bit>
#include <cstring>

#include "sum/kernels/adasum.h"
#include "sum/kernels/scaling.h"

namespace bps {
namespace {

std::vector<std::size_t> in_bytes(const std::vector<std::int64_t>& counts, std::size_t unit) {
  std::vector<std::size_t> blocks;
  blocks.reserve(counts.size());
  for (const std::int64_t count : counts) blocks.push_back(static_cast<std::size_t>(count) * unit);
  return blocks;
}

// The output for the request's present shape.
std::byte* output_of(Op& op, const PushPlanner& planner) {
  return op.absent ? nullptr : op.output(planner.pool(), op.request.bytes());
}

const std::byte* prescaled_input(const Op& op, PushPlanner& planner) {
  const Request& request = op.request;
  if (op.absent || request.prescale == 1) return request.input;
  std::byte* const scaled = planner.scratch(request.bytes());
  scale(request.dtype, request.elements(), request.input, scaled, request.prescale);
  return scaled;
}

void postscale(const Op& op) {
  const Request& request = op.request;
  if (op.absent || request.postscale == 1) return;
  scale(request.dtype, request.elements(), request.output.data, request.output.data,
        request.postscale);
}

Reduction reduction_for(Operation operation) {
  switch (operation) {
    case Operation::kMin: return Reduction::kMin;
    case Operation::kMax: return Reduction::kMax;
    case Operation::kProduct: return Reduction::kProduct;
    default: return Reduction::kSum;
  }
}

// An allreduce or a reducescatter. Integers are averaged through a sum that cannot wrap.
bool reduce(Op& op, PushPlanner& planner) {
  Request& request = op.request;
  const std::size_t members = op.group->members.size();
  const bool averages = request.operation == Operation::kAverage;
  const bool widens = averages && !is_floating(request.dtype);
  if (op.stage > 0) {
    if (!widens || op.absent) {
      postscale(op);
    } else {
      narrow_to_mean(request.dtype, request.elements(), op.scratch.back().data, request.output.data,
                     members, request.postscale);
    }
    return false;
  }

  const auto [dtype, width] =
      widens ? widened(request.dtype) : Widened{request.dtype, info(request.dtype).bytes};
  const std::size_t elements = request.elements();
  const std::byte* source = prescaled_input(op, planner);
  if (widens && !op.absent) {
    std::byte* const wide = planner.scratch(elements * width);
    widen(request.dtype, elements, source, wide);
    source = wide;
  }
  if (!request.keeps_shape()) {
    op.counts = request.blocks(members);
    request.shape.front() = op.counts[op.group->position];
  }
  std::byte* destination = output_of(op, planner);
  if (widens && !op.absent) destination = planner.scratch(request.elements() * width);

  const PushPlanner::Reducing how{dtype, reduction_for(request.operation), averages && !widens};
  if (request.keeps_shape()) {
    planner.reduce(how, elements * width, source, destination);
  } else {
    planner.reduce_scatter(how, in_bytes(op.counts, request.elements(1) * width), source,
                           destination);
  }
  return true;
}

// A node's first member gives or takes its node's part of a compressor's memory, and the first
// node's also the shards'. The others get an empty result.
bool access_memory(Op& op, PushPlanner& planner) {
  if (op.stage > 0) return false;
  const Request& request = op.request;
  Header in_node;
  Header among_nodes;
  op.group->tree.address_node(in_node, false);
  op.group->tree.address_global(among_nodes, false);
  if (request.codec.part == MemoryPart::kShardFeedback && among_nodes.position != 0) return true;
  const bool leads = in_node.position == 0;
  const bool writes = request.codec.has(Codec::kWrites);
  planner.reduce({DType::kFloat32, Reduction::kCopy, false}, request.bytes(),
                 leads && writes ? request.input : nullptr,
                 leads && !writes ? output_of(op, planner) : nullptr);
  return true;
}

// Each member collects one slice of everybody's tensor, and merges those level by level. Only the
// dot products need the whole tensor; they are summed over the members.
bool adasum(Op& op, PushPlanner& planner) {
  const Request& request = op.request;
  const std::size_t members = op.group->members.size();
  const auto levels = static_cast<std::uint32_t>(std::countr_zero(members));
  if (op.stage == levels + 2) {
    postscale(op);
    return false;
  }
  const std::size_t width = info(request.dtype).bytes;
  const auto blocks = in_bytes(share_out(request.elements(), members), width);
  const std::size_t own = blocks[op.group->position];
  if (op.stage == 0) {
    std::byte* const slices = planner.scratch(own * members);
    const std::byte* source = prescaled_input(op, planner);
    if (op.absent && request.bytes() > 0) {
      source = static_cast<std::byte*>(
          std::memset(planner.scratch(request.bytes()), 0, request.bytes()));
    }
    planner.all_to_all(blocks, std::vector(members, own), source, slices);
    return true;
  }

  const AdasumSlices slices{request.dtype, op.scratch.front().data, own / width, members};
  if (op.stage > 1) slices.merge(op.stage - 2, op.scratch.back().data);
  if (op.stage > levels) {
    planner.gather(blocks, slices.data, output_of(op, planner));
    return true;
  }
  const std::size_t bytes = slices.product_bytes(op.stage - 1);
  std::byte* const partial = planner.scratch(bytes);
  slices.write_products(op.stage - 1, partial);
  planner.reduce({DType::kFloat64, Reduction::kSum, false}, bytes, partial, planner.scratch(bytes));
  return true;
}

// An allgather or an alltoall, once the verdict has said how many rows come from each member.
void move_rows(Op& op, PushPlanner& planner) {
  Request& request = op.request;
  const Group& group = *op.group;
  const bool gathers = request.collective == Collective::kAllgather;
  const auto given = gathers ? std::vector(group.members.size(), request.shape.front())
                             : request.blocks(group.members.size());
  if (op.counts.size() != given.size() || op.counts[group.position] != given[group.position]) {
    throw ProtocolError("a verdict with other counts than the op's");
  }
  std::int64_t rows = 0;
  for (const std::int64_t count : op.counts) rows += count;
  const std::size_t row_elements = request.elements(1);
  if (row_elements > 0 && std::cmp_greater(rows, kMaxElements / row_elements)) {
    throw ProtocolError("a verdict with more rows than any memory holds");
  }
  request.shape.front() = rows;
  const std::size_t row_bytes = row_elements * info(request.dtype).bytes;
  const auto taken = in_bytes(op.counts, row_bytes);
  if (gathers) {
    planner.gather(taken, request.input, output_of(op, planner));
  } else {
    planner.all_to_all(in_bytes(given, row_bytes), taken, request.input, output_of(op, planner));
  }
}

}  // namespace

bool run_stage(Op& op, PushPlanner& planner) {
  const Request& request = op.request;
  if (request.codec.accesses_memory()) return access_memory(op, planner);
  if (request.reduces()) {
    return request.operation == Operation::kAdasum ? adasum(op, planner) : reduce(op, planner);
  }
  if (op.stage > 0) return false;
  if (request.collective == Collective::kBroadcast) {
    planner.broadcast(request.root, request.bytes(), request.input, output_of(op, planner));
  } else if (request.needs_counts()) {
    move_rows(op, planner);
  }
  return true;
}

}  // namespace bps
