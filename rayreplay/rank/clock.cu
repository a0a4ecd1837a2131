// A rank's own clock in paced mode (see `OwnClock` in backend.py). This file is compiled after data/kernels.cu.
//
// The clock is one word of device memory, `zero`: the reading of the GPU's timer at which the own clock read 0.
// A kernel waits for a reading of the own clock, not for a length of time, so the cost of launches never adds up.

// A timer that all of the GPU shares, and whose rate does not change with the GPU's frequency.
// `Device.ticks_per_us` gives the rate.
INLINE u64 ticks() {
#ifdef __AMDGCN__
  return wall_clock64();
#else
  u64 nanoseconds;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
  return nanoseconds;
#endif
}

// Sets the clock back to `own` if it has passed that. With 0 it starts the clock.
extern "C" __global__ void set_clock_back(u64* zero, u64 own) {
  const u64 now = ticks();
  if (now > own) atomicMax(zero, now - own);
}

extern "C" __global__ void idle_until(const u64* zero, u64 own) {
  const u64 end = *zero + own;
  while (ticks() < end) {
  }
}

struct alignas(16) Floats {
  float x[4];
};

// With 4 multiply-adds for each byte read or written, both the arithmetic units and the memory are kept busy.
constexpr u32 ROUNDS = 32;

// Reads, changes and writes back a buffer, whose length is a power of two. The values in it mean nothing.
extern "C" __global__ void load_until(const u64* zero, u64 own, Floats* buffer, u64 length) {
  const u64 end = *zero + own, threads = gridDim.x * BLOCK;
  // Each launch begins somewhere else, so that it does not find its data in a cache.
  u64 at = mix(own) * BLOCK + blockIdx.x * BLOCK + threadIdx.x;
  for (; ticks() < end; at += BATCH * threads) {
    Floats values[BATCH];
#pragma unroll
    for (u32 b = 0; b < BATCH; b++) values[b] = buffer[(at + b * threads) & (length - 1)];
#pragma unroll 4
    for (u32 round = 0; round < ROUNDS; round++) {
#pragma unroll
      for (u32 i = 0; i < 4 * BATCH; i++) values[i / 4].x[i % 4] = values[i / 4].x[i % 4] * -0.999f + 0.7f;
    }
#pragma unroll
    for (u32 b = 0; b < BATCH; b++) buffer[(at + b * threads) & (length - 1)] = values[b];
  }
}
