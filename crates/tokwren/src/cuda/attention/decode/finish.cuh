// From the partials of a block's teams to a unit's rows. The whole block calls these.
#pragma once
#include "attention/decode/team.cuh"

constexpr int MERGE_BATCH = launcher::MERGE_BATCH;  // the other blocks' partials that a thread has in flight
constexpr bool JOINED = launcher::JOINED;           // `join.cu` follows, and merges the units that span blocks

// Counts this block in, and tells whether it is the last of `blocks`. If so, it sees what the others wrote, and the
// count is zero again.
INLINE bool arrives_last(u32* arrivals, int blocks) {
  __syncthreads();
  u32 earlier = threadIdx.x == 0 ? count_arrival(arrivals, blocks - 1) : 0;
  return __syncthreads_or(earlier == blocks - 1);
}

INLINE Four merged_over_teams(int row, int dimension) {
  Four four;
  four.merge<TEAMS>(row, dimension, TEAMS, partial_of_team);
  return four;
}

// Writes the unit's rows, unless other blocks have yet to finish their portions.
INLINE void finish(const Args& args, const Sequence& sequence, const Unit& unit, const Portion& portion) {
  auto destination = [&](int row) { return Destination(args, sequence, unit.kv_head, unit.first_row + row); };
  auto of_part = [&](int part) -> Partial& { return Partial::of_part(args, portion, part); };

  for_each_four<THREADS>(unit.rows, [&](int row, int dimension) {
    Four four = merged_over_teams(row, dimension);
    if (portion.blocks == 1) {
      four.write(args, destination(row), dimension);
    } else {
      four.store(of_part(portion.part()), row, dimension);
    }
  });
  if (JOINED || portion.blocks == 1) {
    // The next unit's copies will overwrite the partials.
    __syncthreads();
    return;
  }
  if (!arrives_last(args.merging.arrivals + portion.first_block, portion.blocks)) return;
  for_each_four<THREADS>(unit.rows, [&](int row, int dimension) {
    Destination to = destination(row);
    Four four;
    four.merge<MERGE_BATCH>(row, dimension, portion.blocks, of_part);
    four.write(args, to, dimension);
  });
}

// The same for a cluster, which has the whole unit. Its blocks take the rows in turn.
INLINE void finish_in_cluster(const Args& args, const Sequence& sequence, const Unit& unit) {
  // A block's own partial lies after its teams' memory.
  Partial& own_partial = partial_of_team(TEAMS);
  for_each_four<THREADS>(
      unit.rows, [&](int row, int dimension) { merged_over_teams(row, dimension).store(own_partial, row, dimension); });
  __syncwarp();
  cluster_sync();

  int own_rows = ceil_div(max(unit.rows - cluster_rank(), 0), CLUSTER);
  for_each_four<THREADS>(own_rows, [&](int own, int dimension) {
    int row = own * CLUSTER + cluster_rank();
    Four four;
    four.merge<CLUSTER>(row, dimension, CLUSTER, [&](int rank) -> Partial& { return in_block(rank, own_partial); });
    four.write(args, Destination(args, sequence, unit.kv_head, unit.first_row + row), dimension);
  });
  // No block may end while its partial is being read.
  __syncwarp();
  cluster_meet();
}
