// Takes a persistent block through its tiles, which arrive in a ring of STAGES buffers at the start of shared memory.
//
// The first WORKERS threads multiply. With LOADERS = 0 they also copy and repack, between one tile and the next.
// Otherwise that many further threads do nothing else, and the tensor cores need not wait while copies queue up.
#pragma once

#include "conv/thin_tile.cuh"

namespace convfind {

// A block's place among the tiles. It advances by carrying, because divisions would cost as much as a small tile's
// arithmetic.
struct TileWalk {
  struct Params {
    Corner count, step;  // the tiles along each axis, and gridDim.y tiles split up in the same way
  };
  Corner at;

  DEVICE TileWalk(const Params& p) {
    const u32 rows = blockIdx.y / p.count.col;
    at = {int(rows / p.count.row), int(rows % p.count.row), int(blockIdx.y % p.count.col)};
  }
  DEVICE bool done(const Params& p) const { return at.image >= p.count.image; }
  DEVICE void advance(const Params& p) {
    at.col += p.step.col, at.row += p.step.row, at.image += p.step.image;
    if (at.col >= p.count.col) at.col -= p.count.col, ++at.row;
    if (at.row >= p.count.row) at.row -= p.count.row, ++at.image;
  }
};

// The threads that copy and repack.
template <class Config>
struct Loaders {
  static constexpr int COUNT = Config::LOADERS ? Config::LOADERS : Config::WORKERS;
  static DEVICE u32 index() { return threadIdx.x - (Config::LOADERS ? Config::WORKERS : 0); }
};

enum ThinBarrier { WHOLE_BLOCK, ONLY_LOADERS, ONLY_WORKERS };

// `Feed` has PASSES stages of STAGE_BYTES for each tile, and `fetch(stage, tile, pass)` to start their copies. If it
// has REPACKED_BYTES, `repack(to, stage, tile)` fills those.
template <class Config, class Feed>
struct Ring {
  static constexpr int STAGES = Config::STAGES, THREADS = Config::WORKERS + Config::LOADERS;
  static constexpr bool HAS_LOADERS = Config::LOADERS > 0, REPACKS = Feed::REPACKED_BYTES > 0;
  static constexpr int BYTES = STAGES * Feed::STAGE_BYTES + (HAS_LOADERS ? 2 : 1) * Feed::REPACKED_BYTES;

  struct Buffers {
    u8 *stage, *repacked;
  };

  const Feed feed;
  const TileWalk::Params& tiles;
  TileWalk walk{tiles}, ahead = walk;
  int stage = 0, pass_ahead = 0, repacked = 0;

  // Returns false to the loaders, once they have served the last tile. Copies that the workers start in `with_first`
  // arrive with the first tile.
  template <class Copies>
  DEVICE bool start(const Copies& with_first) {
    await_previous_kernel();
    if (HAS_LOADERS && threadIdx.x < Config::WORKERS) {
      with_first();
      commit_copies();
      await_copies<0>();
      return true;
    }
#pragma unroll 1
    for (int early = 0; early < STAGES - 1; ++early) {
      fetch(early);
      if (!HAS_LOADERS && early == 0) with_first();
      commit_copies();
    }
    if constexpr (HAS_LOADERS) serve();
    return !HAS_LOADERS;
  }

  DEVICE bool done() const { return walk.done(tiles); }
  DEVICE Corner tile() const { return walk.at; }
  DEVICE void advance() { walk.advance(tiles); }

  // Gives up the last stage and waits for the next. Every worker calls it once for each pass of each tile.
  DEVICE Buffers next() {
    if constexpr (!HAS_LOADERS) await_copies<STAGES - 2>();
    sync_threads(WHOLE_BLOCK, THREADS);
    const Buffers ready = rotate();
    if constexpr (!HAS_LOADERS) refill();
    if constexpr (!HAS_LOADERS && REPACKS) {
      feed.repack(ready.repacked, ready.stage, tile());
      sync_threads(WHOLE_BLOCK, THREADS);
    }
    return ready;
  }

 private:
  DEVICE void serve() {
    for (; !done(); advance()) {
#pragma unroll 1
      for (int pass = 0; pass < Feed::PASSES; ++pass) {
        await_copies<STAGES - 2>();
        const Buffers ready = rotate();
        if constexpr (REPACKS) {
          sync_threads(ONLY_LOADERS, Config::LOADERS);
          feed.repack(ready.repacked, ready.stage, tile());
        }
        sync_threads(WHOLE_BLOCK, THREADS);
        refill();
      }
    }
  }

  DEVICE Buffers rotate() {
    const Buffers ready = {shared_memory() + stage * Feed::STAGE_BYTES,
                           shared_memory() + STAGES * Feed::STAGE_BYTES + repacked * Feed::REPACKED_BYTES};
    stage = stage + 1 < STAGES ? stage + 1 : 0;
    repacked ^= HAS_LOADERS;
    return ready;
  }

  // Reuses the stage before the one that `rotate` last returned.
  DEVICE void refill() {
    fetch(stage >= 2 ? stage - 2 : stage + STAGES - 2);
    commit_copies();
  }

  DEVICE void fetch(int into) {
    if (ahead.done(tiles)) return;
    feed.fetch(shared_memory() + into * Feed::STAGE_BYTES, ahead.at, pass_ahead);
    if (++pass_ahead == Feed::PASSES) pass_ahead = 0, ahead.advance(tiles);
  }
};

}  // namespace convfind
