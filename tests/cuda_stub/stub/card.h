// The stub card's state. Kernels do nothing, memory is host memory, and copies are real.
// Stream capture follows CUDA's rules, and is logged.
#pragma once
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <cudnn_graph.h>
#include <cxxabi.h>
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <vector>
using std::string;
using std::to_string;
using Lock = std::lock_guard<std::recursive_mutex>;

struct Capture {
  unsigned long long id;
  cudaStreamCaptureMode mode;
  pid_t thread;
  std::vector<string> nodes;
};

struct Event {
  Capture* capture = nullptr;
};

struct Block {
  size_t size;
  bool host;
  int device;
};

struct State {
  std::recursive_mutex mutex;
  std::map<const void*, const char*> names;
  std::map<void*, Capture*> capturing;
  std::map<char*, Block> blocks;
  string log, last_op;
  unsigned long long ids = 0;
  int contexts = 0;
  bool expects_redoing = false;
  int (*redo_collective)(const char* name, void* from, void* to, size_t count, int type, int argument) = nullptr;
};

inline State& state() {
  static State* s = new State;
  return *s;
}

inline int environment_number(const char* name, int otherwise) {
  const char* v = getenv(name);
  return v ? atoi(v) : otherwise;
}

inline int arch() { return environment_number("CUDA_STUB_ARCH", 90); }

inline int shared_memory_limit() {
  return arch() == 90 ? 232448 : arch() == 80 ? 166912 : arch() == 75 ? 65536 : 101376;
}

inline int multiprocessors() { return arch() == 90 ? 132 : arch() == 80 ? 108 : 40; }

inline thread_local int device = 0;
inline thread_local bool redoing = false;  // Python is about to compute what this thread launches.
inline thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;
inline thread_local cudaError_t last_error = cudaSuccess;

struct CallConfiguration {
  dim3 grid, block;
  size_t shared;
  void* stream;
};

inline thread_local CallConfiguration pushed;

inline void log_line(const string& line) {
  Lock lock(state().mutex);
  state().log += line + "\n";
}

inline Capture* capture_of(void* s) {
  Lock lock(state().mutex);
  auto it = state().capturing.find(s);
  return it == state().capturing.end() ? nullptr : it->second;
}

inline cudaError_t illegal(const string& what) {
  log_line("ILLEGAL " + what);
  return last_error = cudaErrorStreamCaptureUnsupported;
}

inline bool forbidden_by_a_capture() {
  Lock lock(state().mutex);
  if (thread_mode == cudaStreamCaptureModeRelaxed) return false;
  for (auto& [s, c] : state().capturing)
    if (c->mode != cudaStreamCaptureModeRelaxed &&
        (c->thread == gettid() || (c->mode == cudaStreamCaptureModeGlobal && thread_mode == c->mode)))
      return true;
  return false;
}

inline void record_launch(void* stream, const string& what, bool done = false) {
  Lock lock(state().mutex);
  if (state().expects_redoing && !redoing && !done) log_line("UNREDONE " + what);
  if (Capture* c = capture_of(stream))
    c->nodes.push_back(what);
  else if (!state().capturing.empty())
    log_line("ESCAPED " + what);  // Runs once, now, and is missing from every replay.
}

inline string grid_text(unsigned x, unsigned y, unsigned z) { return " grid=" + to_string((size_t)x * y * z); }

inline cudaError_t launch(const void* f, dim3 g, void* stream) {
  Lock lock(state().mutex);
  auto it = state().names.find(f);
  string name = it == state().names.end() ? "?" : it->second;
  if (!state().capturing.empty() || (state().expects_redoing && !redoing))
    if (char* plain = abi::__cxa_demangle(name.c_str(), 0, 0, 0)) {
      name = plain;
      free(plain);
    }
  record_launch(stream, "aten " + name.substr(0, 260) + grid_text(g.x, g.y, g.z));
  return cudaSuccess;
}

inline void* allocate(size_t size, bool host) {
  Lock lock(state().mutex);
  char* p = (char*)mmap(0, size + 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  state().blocks[p] = {size, host, device};
  state().contexts |= 1 << device;
  return p;
}

inline void release(void* p) {
  Lock lock(state().mutex);
  auto it = state().blocks.find((char*)p);
  if (it != state().blocks.end()) {
    munmap(p, it->second.size + 4096);
    state().blocks.erase(it);
  }
}

inline Block* block_of(const void* p) {
  Lock lock(state().mutex);
  auto it = state().blocks.upper_bound((char*)p);
  if (it == state().blocks.begin()) return nullptr;
  --it;
  return (char*)p <= it->first + it->second.size ? &it->second : nullptr;
}

inline int attribute(int a) {
  switch (a) {
    case cudaDevAttrMaxThreadsPerBlock:
      return 1024;
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY:
      return 1024;
    case cudaDevAttrMaxBlockDimZ:
      return 64;
    case cudaDevAttrMaxGridDimX:
      return 2147483647;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ:
      return 65535;
    case cudaDevAttrMaxSharedMemoryPerBlock:
      return 49152;
    case cudaDevAttrWarpSize:
      return 32;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor:
      return 65536;
    case cudaDevAttrClockRate:
      return 1980000;
    case cudaDevAttrMultiProcessorCount:
      return multiprocessors();
    case cudaDevAttrMemoryClockRate:
      return 2619000;
    case cudaDevAttrGlobalMemoryBusWidth:
      return 5120;
    case cudaDevAttrL2CacheSize:
      return 50 << 20;
    case cudaDevAttrMaxThreadsPerMultiProcessor:
      return arch() == 75 ? 1024 : 2048;
    case cudaDevAttrComputeCapabilityMajor:
      return arch() / 10;
    case cudaDevAttrComputeCapabilityMinor:
      return arch() % 10;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
      return shared_memory_limit() + 1024;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      return shared_memory_limit();
    case cudaDevAttrMaxBlocksPerMultiprocessor:
      return 32;
  }
  return 0;
}
