// The CUDA runtime.
#include "card.h"

extern "C" {
const char* stub_take() {
  Lock lock(state().mutex);
  static string kept;
  kept = state().log;
  state().log.clear();
  return kept.c_str();
}

void stub_expect_redoing() { state().expects_redoing = true; }

void stub_redoing(int on) { redoing = on; }

void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}

void __cudaRegisterFunction(void**, const char* host, char*, const char* name, int, void*, void*, void*, void*, int*) {
  Lock lock(state().mutex);
  state().names[host] = name;
}

unsigned __cudaPushCallConfiguration(dim3 g, dim3 b, size_t shared, void* s) {
  pushed = {g, b, shared, s};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* g, dim3* b, size_t* shared, void** s) {
  *g = pushed.grid;
  *b = pushed.block;
  *shared = pushed.shared;
  *s = pushed.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** kernel, const void* host) {
  *kernel = host;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* f, dim3 g, dim3, void**, size_t, cudaStream_t s) { return launch(f, g, s); }

cudaError_t cudaLaunchKernel(const void* f, dim3 g, dim3, void**, size_t, cudaStream_t s) { return launch(f, g, s); }

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* c, const void* f, void**) {
  return launch(f, c->gridDim, c->stream);
}

cudaError_t cudaGetLastError() {
  auto e = last_error;
  last_error = cudaSuccess;
  return e;
}

cudaError_t cudaPeekAtLastError() { return last_error; }

const char* cudaGetErrorString(cudaError_t e) {
  return e == 900 ? "operation not permitted when stream is capturing" : "CUDA stub error";
}

const char* cudaGetErrorName(cudaError_t e) { return cudaGetErrorString(e); }

cudaError_t cudaGetDeviceCount(int* n) {
  static pid_t first = getpid();
  if (first != getpid()) return cudaErrorInitializationError;
  *n = environment_number("CUDA_STUB_COUNT", 1);
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* d) {
  *d = device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int d) {
  device = d;
  state().contexts |= 1 << d;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* v) {
  *v = 13000;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* v) {
  *v = 13000;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* v, cudaDeviceAttr a, int) {
  *v = attribute(a);
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* p, int) {
  memset(p, 0, sizeof *p);
  sprintf(p->name, "Stub card sm_%d", arch());
  p->major = arch() / 10;
  p->minor = arch() % 10;
  p->totalGlobalMem = 80ull << 30;
  p->multiProcessorCount = multiprocessors();
  p->warpSize = 32;
  p->maxThreadsPerBlock = 1024;
  p->maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  p->regsPerBlock = p->regsPerMultiprocessor = 65536;
  p->l2CacheSize = attribute(cudaDevAttrL2CacheSize);
  p->sharedMemPerBlock = 49152;
  p->sharedMemPerBlockOptin = shared_memory_limit();
  p->sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  for (int i = 0; i < 3; i++)
    p->maxThreadsDim[i] = attribute(cudaDevAttrMaxBlockDimX + i),
    p->maxGridSize[i] = attribute(cudaDevAttrMaxGridDimX + i);
  p->maxBlocksPerMultiProcessor = 32;
  p->memoryBusWidth = 5120;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* a, const void*) {
  memset(a, 0, sizeof *a);
  a->ptxVersion = a->binaryVersion = arch();
  a->maxThreadsPerBlock = 1024;
  a->numRegs = 32;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* n, const void*, int, size_t) {
  *n = 2;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* n, const void*, int, size_t, unsigned) {
  *n = 2;
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = *total = 80ull << 30;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** p, size_t n) {
  if (forbidden_by_a_capture()) return illegal("cudaMalloc");
  *p = allocate(n, false);
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** p, size_t n, unsigned) {
  if (forbidden_by_a_capture()) return illegal("cudaHostAlloc");
  *p = allocate(n, true);
  return cudaSuccess;
}

cudaError_t cudaFree(void* p) {
  if (p && forbidden_by_a_capture()) return illegal("cudaFree");
  release(p);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* p) {
  release(p);
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* a, const void* p) {
  Block* b = block_of(p);
  a->type = !b ? cudaMemoryTypeUnregistered : b->host ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
  a->device = b ? b->device : 0;
  a->devicePointer = a->hostPointer = (void*)p;
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t n, cudaMemcpyKind kind, cudaStream_t s) {
  if (capture_of(s) && kind != cudaMemcpyDeviceToDevice) log_line("HOSTCOPY in a capture, bytes=" + to_string(n));
  bool done = !capture_of(s) && (kind != cudaMemcpyDeviceToDevice || n < 1 << 20);
  string direction = kind == 1 ? "HtoD" : kind == 2 ? "DtoH" : "DtoD";
  record_launch(s, "memcpy " + direction + " bytes=" + to_string(n), done);
  if (done) memmove(to, from, n);
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t n, cudaMemcpyKind) {
  if (forbidden_by_a_capture()) return illegal("cudaMemcpy");
  memmove(to, from, n);
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* p, int v, size_t n, cudaStream_t s) {
  record_launch(s, "memset bytes=" + to_string(n));
  if (!capture_of(s) && n < 1 << 20) memset(p, v, n);
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* s, unsigned, int) {
  *s = (cudaStream_t)malloc(16);
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* s, unsigned) {
  *s = (cudaStream_t)malloc(16);
  return cudaSuccess;
}

cudaError_t cudaStreamCreate(cudaStream_t* s) {
  *s = (cudaStream_t)malloc(16);
  return cudaSuccess;
}

cudaError_t cudaStreamGetPriority(cudaStream_t, int* p) {
  *p = 0;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t s) {
  if (capture_of(s) || forbidden_by_a_capture()) return illegal("cudaStreamSynchronize");
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t s) {
  if (capture_of(s)) return illegal("cudaStreamQuery");
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  Lock lock(state().mutex);
  if (!state().capturing.empty()) return illegal("cudaDeviceSynchronize");
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* e, unsigned) {
  *e = (cudaEvent_t) new Event;
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* e) { return cudaEventCreateWithFlags(e, 0); }

cudaError_t cudaEventRecord(cudaEvent_t e, cudaStream_t s) {
  ((Event*)e)->capture = capture_of(s);
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t e, cudaStream_t s, unsigned) { return cudaEventRecord(e, s); }

cudaError_t cudaEventQuery(cudaEvent_t e) {
  if (((Event*)e)->capture || forbidden_by_a_capture()) return illegal("cudaEventQuery");
  return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t e) {
  if (((Event*)e)->capture || forbidden_by_a_capture()) return illegal("cudaEventSynchronize");
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t, cudaEvent_t) {
  *ms = 50;
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t s, cudaEvent_t e, unsigned) {
  Lock lock(state().mutex);
  Capture* from = ((Event*)e)->capture;
  bool live = false;
  for (auto& [_, c] : state().capturing) live |= c == from;
  if (live && !s) return illegal("the legacy stream waits for a captured event");
  if (live)
    state().capturing[s] = from;
  else if (capture_of(s))
    log_line("CROSSWAIT a capturing stream waits for an event from outside the capture");
  return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* m) {
  std::swap(*m, thread_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t s, cudaStreamCaptureMode m) {
  Lock lock(state().mutex);
  state().capturing[s] = new Capture{++state().ids, m, gettid()};
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t s, cudaStreamCaptureStatus* status) {
  *status = (cudaStreamCaptureStatus)(capture_of(s) != nullptr);
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t s, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* g, const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t* n) {
  Capture* c = capture_of(s);
  cudaStreamIsCapturing(s, status);
  if (c && id) *id = c->id;
  if (c && g) *g = (cudaGraph_t)c;
  if (n) *n = 0;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t s, cudaGraph_t* g) {
  Lock lock(state().mutex);
  Capture* c = capture_of(s);
  *g = (cudaGraph_t)c;
  for (auto it = state().capturing.begin(); it != state().capturing.end();)
    it = it->second == c ? state().capturing.erase(it) : std::next(it);
  log_line("GRAPH " + to_string(c->id));
  for (auto& node : c->nodes) log_line("node " + node);
  return cudaSuccess;
}

cudaError_t cudaGraphGetNodes(cudaGraph_t g, cudaGraphNode_t*, size_t* n) {
  *n = ((Capture*)g)->nodes.size();
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* e, cudaGraph_t g, unsigned long long) {
  *e = (cudaGraphExec_t)g;
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t e, cudaStream_t s) {
  record_launch(s, "replay " + to_string(((Capture*)e)->id));
  return cudaSuccess;
}

static int nothing() { return 0; }

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** f, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* found) {
  *f = dlsym(RTLD_DEFAULT, name);
  if (!*f) *f = (void*)nothing;
  if (found) *found = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}
}
