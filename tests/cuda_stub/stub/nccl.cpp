// NCCL, as if every rank held this one's values, unless Python exchanges them.
#include "card.h"

extern "C" {
int ncclCommInitRankConfig(int** c, int ranks) {
  *c = new int(ranks);
  return 0;
}

int ncclCommGetAsyncError(void*, int* e) {
  *e = 0;
  return 0;
}

int ncclCommCount(int* c, int* n) {
  *n = *c;
  return 0;
}

static size_t nccl_type_bytes(int t) { return t < 2 ? 1 : t == 6 || t == 9 ? 2 : t == 4 || t == 5 || t == 8 ? 8 : 4; }

void stub_redo_collectives(decltype(State::redo_collective) redo) { state().redo_collective = redo; }

static int collective(const char* name, void* from, void* to, size_t n, int t, int argument, void* s) {
  bool done = state().redo_collective && state().redo_collective(name, from, to, n, t, argument);
  record_launch(s, string("nccl ") + name + " " + to_string(n), done);
  return 0;
}

int ncclAllGather(void* from, char* to, size_t n, int t, int* c, void* s) {
  if (!state().redo_collective)
    for (int r = 0; r < *c; r++) memmove(to + r * n * nccl_type_bytes(t), from, n * nccl_type_bytes(t));
  return collective("all_gather", from, to, n, t, 0, s);
}

int ncclAllReduce(void* from, void* to, size_t n, int t, int reduction, void*, void* s) {
  return collective("all_reduce", from, to, n, t, reduction, s);
}

int ncclBcast(void* values, size_t n, int t, int root, void*, void* s) {
  return collective("broadcast", values, values, n, t, root, s);
}

int ncclBroadcast(void* from, void* to, size_t n, int t, int root, void*, void* s) {
  return collective("broadcast", from, to, n, t, root, s);
}
}
