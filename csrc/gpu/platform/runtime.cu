// The host's side of CUDA and HIP.
#include <cstring>

#include "core/message.h"
#include "gpu/platform/platform.h"

namespace dense_emb::gpu {

// Each device has its own. With internal linkage, some HIP versions miss it and abort.
__device__ uint32_t claim_word;

namespace {

using Stream = DE_API(Stream_t);

#if defined(__HIP__)
constexpr auto kNoCodeForCard = hipErrorNoBinaryForGpu;
constexpr auto kNoKernelForCard = hipErrorInvalidDeviceFunction;
constexpr char kArchitectureVariable[] = "PYTORCH_ROCM_ARCH";

hipError_t host_alloc(void** host, size_t bytes) {
  return hipHostMalloc(host, bytes,
                       hipHostMallocMapped | hipHostMallocPortable | hipHostMallocCoherent);
}

// Replayed memsets leave stale bytes in HIP 7.0. rocPRIM uses them too, so there is no way round.
bool graphs_break_memsets() {
  int version = 0;
  check(hipRuntimeGetVersion(&version), "asking for HIP's version");
  return version / 100000 == 700;
}
#else
constexpr auto kNoCodeForCard = cudaErrorNoKernelImageForDevice;
constexpr auto kNoKernelForCard = cudaErrorUnsupportedPtxVersion;
constexpr char kArchitectureVariable[] = "TORCH_CUDA_ARCH_LIST";

cudaError_t host_alloc(void** host, size_t bytes) {
  return cudaHostAlloc(host, bytes, cudaHostAllocMapped | cudaHostAllocPortable);
}

bool graphs_break_memsets() { return false; }
#endif

// torch captures graphs in global mode, where any thread's allocation would spoil the capture.
class RelaxedCaptureMode {
 public:
  RelaxedCaptureMode() { check(exchange(), "relaxing the capture mode"); }
  ~RelaxedCaptureMode() { static_cast<void>(exchange()); }

 private:
  DE_API(Error_t) exchange() { return DE_API(ThreadExchangeStreamCaptureMode)(&mode_); }
  DE_API(StreamCaptureMode) mode_ = DE_API(StreamCaptureModeRelaxed);
};

}  // namespace

void check(DE_API(Error_t) status, const char* action) {
  if (status == DE_API(Success)) return;
  static_cast<void>(DE_API(GetLastError)());  // or the next call to ask would take it for its own
  std::string advice;
  if (status == kNoCodeForCard || status == kNoKernelForCard) {
    advice =
        message(". Reinstall dense_emb with this card's architecture in ", kArchitectureVariable);
  } else if (status == DE_API(ErrorInsufficientDriver)) {
    advice =
        ". The toolkit that built dense_emb is newer than the driver: update the driver, or "
        "reinstall dense_emb with the toolkit version that torch was built with";
  }
  throw std::runtime_error(
      message("dense_emb failed ", action, ": ", DE_API(GetErrorString)(status), advice));
}

// Setting the device that is already current would replace a green context with the primary one. On
// a thread with no context yet, the runtime's next call binds the primary one by itself.
void use_device(int device) {
  int current;
  check(DE_API(GetDevice)(&current), "asking for the current device");
  if (current != device) check(DE_API(SetDevice)(device), "choosing the device");
}

uint64_t capture_id(void* stream) {
  if (!stream) return 0;  // the default stream cannot capture, and asking it can fail
  DE_API(StreamCaptureStatus) status;
  check(DE_API(StreamIsCapturing)(static_cast<Stream>(stream), &status), "querying the stream");
  if (status == DE_API(StreamCaptureStatusNone)) return 0;
  unsigned long long id = 0;
  check(DE_API(StreamGetCaptureInfo)(static_cast<Stream>(stream), &status, &id),
        "querying the capture");
  return id + 1;
}

int64_t max_grid_size() { return kMaxGrid; }

void fill_zero(void* address, int64_t bytes, void* stream) {
  static const bool unfit_for_graphs = graphs_break_memsets();
  if (unfit_for_graphs && is_capturing(stream)) {
    throw std::runtime_error(
        "dense_emb cannot be captured in a graph under ROCm 7.0, whose replayed memsets leave "
        "stale bytes. Use a torch built for ROCm 7.1 or newer");
  }
  check(DE_API(MemsetAsync)(address, 0, bytes, static_cast<Stream>(stream)), "zeroing memory");
}

void wait_for_device() { check(DE_API(DeviceSynchronize)(), "waiting for the device"); }

void copy_to_host(void* host, const void* device, int64_t bytes, void* stream) {
  check(DE_API(MemcpyAsync)(host, device, bytes, DE_API(MemcpyDeviceToHost),
                            static_cast<Stream>(stream)),
        "copying to the host");
  check(DE_API(StreamSynchronize)(static_cast<Stream>(stream)), "waiting for the stream");
}

MappedMemory allocate_mapped(int64_t bytes) {
  const RelaxedCaptureMode relaxed;
  void *host, *device;
  check(host_alloc(&host, bytes), "allocating pinned memory");
  std::memset(host, 0, bytes);
  check(DE_API(HostGetDevicePointer)(&device, host, 0), "mapping pinned memory");
  return {static_cast<char*>(host), static_cast<char*>(device)};
}

uint32_t* fault_claim_word() {
  const RelaxedCaptureMode relaxed;
  void* word;
  check(DE_API(GetSymbolAddress)(&word, claim_word), "loading its kernels");
  return static_cast<uint32_t*>(word);
}

}  // namespace dense_emb::gpu
