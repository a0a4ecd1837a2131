// Runs the kernels of clock.cu on the CPU as one thread of a grid, with a timer that ticks once for each reading.

#define __device__
#define __global__
#define __AMDGCN__

extern "C" {
unsigned long long timer;
struct { unsigned x; } blockIdx, threadIdx, gridDim;
}

static unsigned long long wall_clock64() { return timer++; }
static void atomicAdd(unsigned long long* at, unsigned long long value) { *at += value; }
static void atomicMax(unsigned long long* at, unsigned long long value) { *at = *at < value ? value : *at; }

#include "data/kernels.cu"
#include "clock.cu"
