// The two kernels that talk to the host, through pinned memory. Plain loads and stores only:
// atomics do not cross PCIe on every platform.

typedef unsigned long long Word;

// clock64 does not work on all of AMD's GPUs. Their wall clock does, and MI300's ticks at 100 MHz.
#ifdef __AMDGCN__
#define CYCLES() (20 * wall_clock64())
#else
#define CYCLES() clock64()
#endif

// Holds its stream until the host writes the token, so that what is enqueued behind it runs without
// waiting for Python. It gives up after `patience` cycles: the host may itself be waiting for the stream.
// flags: [0] the host releases, [1] the stream has arrived, [2] the gate gave up.
extern "C" __global__ void gate(volatile Word* flags, Word token, long long patience) {
  flags[1] = token;
  __threadfence_system();
  long long start = CYCLES();
  while (flags[0] < token) {
    if (CYCLES() - start > patience) {
      flags[2] = token;
      return;
    }
  }
}

// Hands a check's check result to the host, the ticket last, and clears it for the next check.
extern "C" __global__ void publish(Word* check_result, long long words, volatile Word* row, Word ticket) {
  for (int word = 0; word < words; word++) {
    row[1 + word] = check_result[word];
    check_result[word] = 0;
  }
  __threadfence_system();
  row[0] = ticket;
}
