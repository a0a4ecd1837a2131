// Fills and checks all the regions of a group call, in one launch each. numpy_kernels.py is the same in NumPy,
// and table.py describes the table and the check result.
//
// No headers, warp intrinsics or floating point, so that NVRTC and hipRTC build the same thing.
// To keep up with the memory, 16 bytes may cost about 100 instructions: hence no division, no loop
// over ranks, and formulas that work on all the elements of a 64-bit word at once.

typedef unsigned int u32;
typedef unsigned long long u64;

#define INLINE __device__ inline __attribute__((always_inline))

constexpr u32 BLOCK = 256;
constexpr u32 BATCH = 4;  // loads that a thread has in flight
constexpr u64 LAST_POSITION = (1ull << 48) - 1;

enum Kind { NOISE, FLOAT_SUM, INTEGER_SUM, EXTREME, PRODUCT };

struct DataPattern {
  u64 keep, base, vary, flip, factor;
  u32 kind, rank, nranks, active, step, span, shift, tolerance;
};

struct Region {
  u64 position;
  u32 first_tile, tile_vectors;
  u64 rows;
  u64 offset, size, start, key;
  u32 item_bytes, poison;
  DataPattern pattern;
};

struct alignas(16) Vector {
  u64 low, high;
};

// What a formula needs besides the index of a word.
struct Stream {
  DataPattern p;
  u64 seed;
  u32 bits;
  u64 ones, signs, even;
};

// A one-to-one hash. One round is enough for a word's index, which has been multiplied already.
INLINE u64 mix(u64 x) {
  x = (x ^ x >> 32) * 0xD6E8FEB86659FD93ull;
  return x ^ x >> 32;
}

INLINE Stream stream_of(const Region& region, u64 salt) {
  const u32 bits = 8 * region.item_bytes;
  const u64 ones = bits == 8    ? 0x0101010101010101ull
                   : bits == 16 ? 0x0001000100010001ull
                   : bits == 32 ? 0x0000000100000001ull
                                : 1;
  const u64 even = bits == 8    ? 0x00FF00FF00FF00FFull
                   : bits == 16 ? 0x0000FFFF0000FFFFull
                   : bits == 32 ? 0x00000000FFFFFFFFull
                                : ~0ull;
  return {region.pattern, mix(mix(region.key ^ salt)), bits, ones, ones << (bits - 1), even};
}

// ---- The formulas: patterns.py says why they add up ----

// How many ranks this one comes after the first whose turn it is.
INLINE u32 place(const Stream& s, u64 index) {
  const u32 turn = (u32)index * s.p.step + (u32)(s.seed >> 32);
  const u32 behind = s.p.rank - (u32)((u64)turn * s.p.nranks >> 32);
  const u32 wrapped = behind + s.p.nranks;
  return behind < wrapped ? behind : wrapped;
}

// More noise for the same word, different for each number.
INLINE u64 variant(u64 noise, u32 number) {
  const u32 odd = number * 0x9E3779B2u + 0x85EBCA6Bu;
  const u64 x = noise * (odd * odd);
  return x ^ x >> 32;
}

INLINE u64 minus(const Stream& s, u64 a, u64 b) {
  return ((a | s.signs) - (b & ~s.signs)) ^ ((a ^ ~b) & s.signs);
}

INLINE u64 times(const Stream& s, u64 a, u64 factor) {
  if (factor == 1) return a;
  return ((a & s.even) * factor & s.even) | ((a & ~s.even) * factor & ~s.even);
}

// The integer sum over this rank and all later ones, for any rank but 0.
INLINE u64 remaining(const Stream& s, u64 noise, u32 rank) {
  return (variant(noise, rank) & ~s.ones) | ((s.p.nranks - rank) & 1 ? s.ones : 0);
}

INLINE u64 word(u32 kind, const Stream& s, u64 index) {
  const DataPattern& p = s.p;
  const u64 noise = mix(index * 0x9E3779B97F4A7C15ull + s.seed);
  if (kind == FLOAT_SUM) {
    const u32 q = place(s, index);
    const u64 change = (variant(noise, q) & p.keep) - (variant(noise, q + p.span) & p.keep);
    const u64 value = p.base + (noise & p.vary) + (change << p.shift);
    return q < p.active ? value : 0;
  }
  if (kind == INTEGER_SUM) {
    u64 value = p.rank ? remaining(s, noise, p.rank) : times(s, ((noise & p.keep) + p.base) ^ p.flip, p.span);
    if (p.rank + 1 < p.nranks) value = minus(s, value, remaining(s, noise, p.rank + 1));
    return times(s, value, p.factor);
  }
  if (kind == EXTREME) {
    const u64 worse = noise & variant(noise, p.rank) & ~s.ones;
    const u64 value = (place(s, index) ? worse : noise | s.ones) ^ p.flip;
    const u64 negative = value & p.vary;
    return ((value ^ (negative - (negative >> (s.bits - 1)))) & p.keep) + p.base;
  }
  if (kind == PRODUCT) {
    return times(s, place(s, index) ? p.vary : (noise & p.keep) + p.base, p.factor) ^ p.flip;
  }
  return noise;
}

// The 16 bytes that begin `skip` bits into a word.
INLINE Vector vector_at(u32 kind, const Stream& s, u64 index, u32 skip) {
  const u64 a = word(kind, s, index), b = word(kind, s, index + 1);
  if (skip == 0) return {a, b};
  const u64 c = word(kind, s, index + 2);
  return {a >> skip | b << (64 - skip), b >> skip | c << (64 - skip)};
}

// The element `at` bytes into a region.
INLINE u64 element_at(const Region& region, const Stream& s, u64 at) {
  const u64 byte = region.start + at;
  return word(s.p.kind, s, byte / 8) >> byte % 8 * 8 & ~0ull >> (64 - s.bits);
}

// ---- Who does what ----

INLINE const Region& region_of_block(const Region* table) {
  u32 low = 0, high = (u32)table->rows;
  while (high - low > 1) {
    const u32 middle = (low + high) / 2;
    if (table[middle].first_tile <= blockIdx.x) low = middle;
    else high = middle;
  }
  return table[low];
}

// A block's tile: whole, aligned vectors, of which each thread takes every BLOCK-th.
// The elements before and after a region's vectors go one each to threads of its first block.
struct Tile {
  u64 at;  // bytes into the region
  u32 vectors;
  u64 index;  // the tile begins `skip` bits into this word of the stream
  u32 skip;
  u64 edge;  // where this thread's odd element is; past the region if it has none
};

INLINE Tile tile_of_block(const Region& region) {
  const u64 unaligned = -region.offset % 16;
  const u64 head = unaligned < region.size ? unaligned : region.size;
  const u64 vectors = (region.size - head) / 16;
  const u64 first = (u64)(blockIdx.x - region.first_tile) * region.tile_vectors;
  const u64 left = vectors - first;
  const u64 at = head + 16 * first, byte = region.start + at;
  const u64 own = threadIdx.x * region.item_bytes;
  const u64 edge = first ? region.size : own < head ? own : own + 16 * vectors;
  const u32 length = left < region.tile_vectors ? (u32)left : region.tile_vectors;
  return {at, length, byte / 8, (u32)(byte % 8 * 8), edge};
}

// Runs `loop(kind, stream, tile)`. The branches differ only in what the compiler knows inside each:
// it builds a loop for every common case, without that case's tests and invariant work.
template <typename Loop>
INLINE void specialised(Loop& loop, const Stream& s, const Tile& tile) {
  const DataPattern& p = s.p;
  const bool plain_sum = p.kind == INTEGER_SUM && p.factor == 1 && p.span == 1;
  if (tile.skip) loop(p.kind, s, tile);
  else if (p.kind == NOISE) loop(NOISE, s, tile);
  else if (p.kind == FLOAT_SUM && p.step == 0) loop(FLOAT_SUM, s, tile);
  else if (p.kind == FLOAT_SUM) loop(FLOAT_SUM, s, tile);
  else if (plain_sum && p.rank == 0 && p.nranks == 1) loop(INTEGER_SUM, s, tile);
  else if (plain_sum && p.rank != 0 && p.rank + 1 < p.nranks) loop(INTEGER_SUM, s, tile);
  else if (p.kind == INTEGER_SUM) loop(INTEGER_SUM, s, tile);
  else if (p.kind == EXTREME) loop(EXTREME, s, tile);
  else loop(PRODUCT, s, tile);
}

// ---- Filling ----

struct Fill {
  Vector* data;
  u64 invert;

  INLINE void operator()(u32 kind, const Stream& s, const Tile& tile) {
    u64 index = tile.index + 2 * threadIdx.x;
#pragma unroll 1
    for (u32 v = threadIdx.x; v < tile.vectors; v += BLOCK, index += 2 * BLOCK) {
      const Vector value = vector_at(kind, s, index, tile.skip);
      data[v] = {value.low ^ invert, value.high ^ invert};
    }
  }
};

INLINE void fill_block(char* pool, const Region* table, u64 salt) {
  const Region region = region_of_block(table);
  const Stream s = stream_of(region, salt);
  const Tile tile = tile_of_block(region);
  char* data = pool + region.offset;
  Fill fill = {(Vector*)(data + tile.at), region.poison ? ~0ull : 0};
  if (tile.edge < region.size) {
    const u64 value = element_at(region, s, tile.edge) ^ fill.invert;
#pragma unroll 1
    for (u32 byte = 0; byte < region.item_bytes; byte++) data[tile.edge + byte] = (char)(value >> 8 * byte);
  }
  specialised(fill, s, tile);
}

extern "C" __global__ void fill_regions(char* pool, const Region* table, u64 salt) {
  fill_block(pool, table, salt);
}

// ---- Checking ----

// Says only whether any bit of a thread's vectors is wrong.
struct Compare {
  const Vector* data;
  u64 difference;

  INLINE void one(u32 kind, const Stream& s, u64 index, u32 skip, Vector actual) {
    const Vector expected = vector_at(kind, s, index, skip);
    difference |= (actual.low ^ expected.low) | (actual.high ^ expected.high);
  }

  INLINE void operator()(u32 kind, const Stream& s, const Tile& tile) {
    u32 v = threadIdx.x;
    u64 index = tile.index + 2 * v;
#pragma unroll 1
    for (; v + (BATCH - 1) * BLOCK < tile.vectors; v += BATCH * BLOCK, index += 2 * BATCH * BLOCK) {
      Vector actual[BATCH];
#pragma unroll
      for (u32 b = 0; b < BATCH; b++) actual[b] = (data + v)[b * BLOCK];
#pragma unroll
      for (u32 b = 0; b < BATCH; b++) one(kind, s, index + 2 * b * BLOCK, tile.skip, actual[b]);
    }
#pragma unroll 1
    for (; v < tile.vectors; v += BLOCK, index += 2 * BLOCK) one(kind, s, index, tile.skip, data[v]);
  }
};

// One thread's wrong elements.
struct Tally {
  u64 count, first_at, first_bits;
};

INLINE void check_element(const Region& region, const Stream& s, const char* data, u64 at, Tally& tally) {
  u64 actual = 0;
#pragma unroll 1
  for (u32 byte = 0; byte < region.item_bytes; byte++) {
    actual |= (u64)(unsigned char)data[at + byte] << 8 * byte;
  }
  const u64 expected = element_at(region, s, at);
  if ((actual > expected ? actual - expected : expected - actual) <= s.p.tolerance) return;
  tally = at < tally.first_at ? Tally{tally.count + 1, at, actual}
                              : Tally{tally.count + 1, tally.first_at, tally.first_bits};
}

// The rare work, element by element: a region's edges, and vectors that are not bit for bit right.
INLINE void check_elements(const char* pool, const Region& region, u64 salt, bool vectors_too, u64* check_result) {
  const Stream s = stream_of(region, salt);
  const Tile tile = tile_of_block(region);
  const char* data = pool + region.offset;
  Tally tally = {0, ~0ull, 0};
  if (tile.edge < region.size) check_element(region, s, data, tile.edge, tally);
#pragma unroll 1
  for (u32 v = threadIdx.x; vectors_too && v < tile.vectors; v += BLOCK) {
#pragma unroll 1
    for (u32 byte = 0; byte < 16; byte += region.item_bytes) {
      check_element(region, s, data, tile.at + 16 * v + byte, tally);
    }
  }
  if (tally.count == 0) return;
  atomicAdd(check_result, tally.count);
  const u64 key = (LAST_POSITION - region.position - tally.first_at / region.item_bytes) << 16;
  for (u32 part = 0; part < 4; part++) {
    atomicMax(check_result + 1 + part, key | (tally.first_bits >> 16 * part & 0xFFFF));
  }
}

INLINE void check_block(const char* pool, const Region* table, u64 salt, u64* check_result) {
  const Region& region = region_of_block(table);
  const Stream s = stream_of(region, salt);
  const Tile tile = tile_of_block(region);
  const bool has_edge = tile.edge < region.size;
  Compare compare = {(const Vector*)(pool + region.offset + tile.at), 0};
  specialised(compare, s, tile);
  if (compare.difference || has_edge) check_elements(pool, region, salt, compare.difference != 0, check_result);
}

extern "C" __global__ void check_regions(const char* pool, const Region* table, u64 salt, u64* check_result) {
  check_block(pool, table, salt, check_result);
}
