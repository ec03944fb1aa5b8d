// A CUDA runtime and driver that report two H100s and do nothing, which is all that fake tensors
// and NCCL's constructors ask of them. __main__.py declares the device's properties
// before this text, and after it makes every other function of the runtime return success.

#include <cstdlib>
#include <cstring>

static thread_local int current = 0;
static char handle;

extern "C" {
int cudaGetDeviceCount(int* count) { return *count = 2, 0; }
int cudaGetDevice(int* device) { return *device = current, 0; }
int cudaSetDevice(int device) { return current = device, 0; }
int cudaMalloc(void** memory, size_t bytes) { return *memory = std::aligned_alloc(512, bytes), 0; }
int cudaDriverGetVersion(int* version) { return *version = CUDA_VERSION, 0; }
int cudaDeviceGetStreamPriorityRange(int* least, int* most) { return *least = 0, *most = -5, 0; }
int cudaStreamCreateWithPriority(void** stream, unsigned, int) { return *stream = &handle, 0; }
int cudaStreamIsCapturing(void*, int* status) { return *status = 0, 0; }
int cudaEventCreateWithFlags(void** event, unsigned) { return *event = &handle, 0; }
CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active) {
  return *flags = 0, *active = 1, CUDA_SUCCESS;
}

int cudaGetDeviceProperties(cudaDeviceProp* found, int device) {
  *found = {};
  std::strcpy(found->name, "stand-in");
  found->uuid.bytes[0] = char(1 + device);
  found->major = 9;
  found->warpSize = 32;
  found->multiProcessorCount = 132;
  found->maxThreadsPerMultiProcessor = 2048;
  found->sharedMemPerBlockOptin = 227 << 10;
  return 0;
}
}
