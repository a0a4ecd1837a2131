// Runs the kernels on the CPU, one thread after another. They never wait for each other, so that is enough.

#define __device__
#define __global__

static struct { unsigned x; } blockIdx, threadIdx;

static void atomicAdd(unsigned long long* at, unsigned long long value) { *at += value; }
static void atomicMax(unsigned long long* at, unsigned long long value) { *at = *at < value ? value : *at; }

#include "kernels.cu"

// Runs the blocks from `first` up to `end`: checks if there is a check result to write, and otherwise fills.
extern "C" void launch(unsigned first, unsigned end, unsigned threads, char* pool, const Region* table,
                       unsigned long long salt, unsigned long long* check_result) {
  for (blockIdx.x = first; blockIdx.x < end; blockIdx.x++) {
    for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++) {
      if (check_result) check_regions(pool, table, salt, check_result);
      else fill_regions(pool, table, salt);
    }
  }
}
