/* Exports RCCL's functions with RCCL's signatures, and writes down every argument it is given.
   -DCAPITAL_T adds the spellings of ROCm 6 and 7.0, -DSMALL_T those of RCCL 2.28. */
#include <stddef.h>
#include <stdio.h>

typedef struct { char internal[128]; } ncclUniqueId;
typedef void *Comm, *Stream;

static char notes[1 << 16];
static size_t used;
int next_status, async_status;

#define NOTE(format, ...) \
  (used += snprintf(notes + used, sizeof notes - used, "%s " format "\n", __func__, ##__VA_ARGS__), next_status)
#define ADDRESS(pointer) ((size_t)(pointer))

const char* take_notes(void) { notes[used] = 0; used = 0; return notes; }

int ncclGetVersion(int* version) { *version = 22606; return 0; }
const char* ncclGetErrorString(int status) { return status == 6 ? "remote process exited" : "invalid usage"; }
const char* ncclGetLastError(Comm comm) { return "socket closed by peer"; }
int ncclGetUniqueId(ncclUniqueId* id) {
  for (int i = 0; i < 128; i++) id->internal[i] = 2 * i;
  return 0;
}
int ncclCommInitRank(Comm* comm, int nranks, ncclUniqueId id, int rank) {
  int intact = 1;
  for (int i = 0; i < 128; i++) intact &= id.internal[i] == (char)(2 * i);
  *comm = (Comm)0xc0000000c;
  return NOTE("nranks=%d intact=%d rank=%d", nranks, intact, rank);
}
int ncclCommDestroy(Comm comm) { return NOTE("%zx", ADDRESS(comm)); }
int ncclCommAbort(Comm comm) { return NOTE("%zx", ADDRESS(comm)); }
int ncclCommGetAsyncError(Comm comm, int* status) { *status = async_status; return 0; }
int ncclGroupStart(void) { return NOTE(""); }
int ncclGroupEnd(void) { return NOTE(""); }
int ncclRedOpCreatePreMulSum(int* op, void* scalar, int type, int residence, Comm comm) {
  *op = 1228271995;
  return NOTE("scalar=%zx type=%d residence=%d %zx", ADDRESS(scalar), type, residence, ADDRESS(comm));
}

#define BUFFERS const void* send, void* recv, size_t count, int type
#define CALL(format, ...) \
  { return NOTE("send=%zx recv=%zx count=%zu type=%d " format "%zx %zx", ADDRESS(send), ADDRESS(recv), count, \
                type, ##__VA_ARGS__, ADDRESS(comm), ADDRESS(stream)); }
#define TRANSFER \
  { return NOTE("buffer=%zx count=%zu type=%d peer=%d %zx %zx", ADDRESS(buffer), count, type, peer, \
                ADDRESS(comm), ADDRESS(stream)); }
#define UNEVEN(name) \
  int name(const void* send, const size_t sc[], const size_t sd[], void* recv, const size_t rc[], \
           const size_t rd[], int type, Comm comm, Stream stream) { \
    return NOTE("send=%zx %zu@%zu %zu@%zu recv=%zx %zu@%zu %zu@%zu type=%d %zx %zx", ADDRESS(send), sc[0], sd[0], \
                sc[1], sd[1], ADDRESS(recv), rc[0], rd[0], rc[1], rd[1], type, ADDRESS(comm), ADDRESS(stream)); }

int ncclAllReduce(BUFFERS, int op, Comm comm, Stream stream) CALL("op=%d ", op)
int ncclReduceScatter(BUFFERS, int op, Comm comm, Stream stream) CALL("op=%d ", op)
int ncclReduce(BUFFERS, int op, int root, Comm comm, Stream stream) CALL("op=%d root=%d ", op, root)
int ncclBroadcast(BUFFERS, int root, Comm comm, Stream stream) CALL("root=%d ", root)
int ncclAllGather(BUFFERS, Comm comm, Stream stream) CALL("")
int ncclSend(const void* buffer, size_t count, int type, int peer, Comm comm, Stream stream) TRANSFER
int ncclRecv(void* buffer, size_t count, int type, int peer, Comm comm, Stream stream) TRANSFER

#ifdef CAPITAL_T
int ncclGather(BUFFERS, int root, Comm comm, Stream stream) CALL("root=%d ", root)
int ncclScatter(BUFFERS, int root, Comm comm, Stream stream) CALL("root=%d ", root)
int ncclAllToAll(BUFFERS, Comm comm, Stream stream) CALL("")
UNEVEN(ncclAllToAllv)
#endif
#ifdef SMALL_T
int ncclAlltoAll(BUFFERS, Comm comm, Stream stream) CALL("")
UNEVEN(ncclAlltoAllv)
#endif
