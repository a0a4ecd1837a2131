// The kernels that talk to the host, through pinned memory. They use only plain loads and stores there:
// atomics do not cross PCIe on every platform. This file is compiled after data/kernels.cu, as one source.

// clock64 does not work on all of AMD's GPUs. Their wall clock does, and MI300's ticks at 100 MHz.
#ifdef __AMDGCN__
#define CYCLES() (20 * wall_clock64())
#else
#define CYCLES() clock64()
#endif

constexpr long long PATIENCE_CYCLES = 500000000;  // about a quarter of a second
constexpr u32 CHECK_RESULT_WORDS = 5;

// Holds its stream until the host writes the token, so that what is enqueued behind it runs without
// waiting for Python. It gives up after a while: the host may itself be waiting for the stream.
// flags: [0] the host releases, [1] the stream has arrived, [2] the gate gave up.
INLINE void wait_for_host(volatile u64* flags, u64 token) {
  flags[1] = token;
  __threadfence_system();
  long long start = CYCLES();
  while (flags[0] < token) {
    if (CYCLES() - start > PATIENCE_CYCLES) {
      flags[2] = token;
      return;
    }
  }
}

// Hands a check result to the host, the ticket last, and clears it for the next check.
INLINE void send_to_host(u64* check_result, volatile u64* row, u64 ticket) {
  u64 words[CHECK_RESULT_WORDS];
  for (u32 i = 0; i < CHECK_RESULT_WORDS; i++) words[i] = atomicExch(check_result + i, 0ull);
  for (u32 i = 0; i < CHECK_RESULT_WORDS; i++) row[1 + i] = words[i];
  __threadfence_system();
  row[0] = ticket;
}

extern "C" __global__ void gate(volatile u64* flags, u64 token) { wait_for_host(flags, token); }

extern "C" __global__ void publish(u64* check_result, volatile u64* row, u64 ticket) {
  send_to_host(check_result, row, ticket);
}

// ---- Two kernels in one launch. On small buffers a launch costs the host more than the work costs the GPU.

// True in one thread of the whole grid, once all others have done their work. Leaves `finished` at zero.
INLINE bool is_last(u64* finished) {
  __threadfence();
  __syncthreads();
  if (threadIdx.x != 0 || atomicAdd(finished, 1ull) + 1 < gridDim.x) return false;
  atomicExch(finished, 0ull);
  __threadfence();
  return true;
}

extern "C" __global__ void fill_and_gate(volatile u64* flags, u64 token, char* pool, const Region* table,
                                         u64 salt, u64* finished) {
  fill_block(pool, table, salt);
  if (is_last(finished)) wait_for_host(flags, token);
}

extern "C" __global__ void check_and_publish(u64* check_result, volatile u64* row, u64 ticket,
                                             const char* pool, const Region* table, u64 salt, u64* finished) {
  check_block(pool, table, salt, check_result);
  if (is_last(finished)) send_to_host(check_result, row, ticket);
}
