/* A CUDA driver that runs nothing, and keeps what the last launch was given. */
#include <stdint.h>
#include <string.h>

#define SUCCEEDS(name) int name() { return 0; }
SUCCEEDS(cuCtxGetDevice) SUCCEEDS(cuCtxGetLimit) SUCCEEDS(cuCtxSetCurrent) SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuDeviceGet) SUCCEEDS(cuDevicePrimaryCtxRetain) SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig) SUCCEEDS(cuModuleUnload) SUCCEEDS(cuOccupancyMaxActiveClusters)
SUCCEEDS(cuTensorMapEncodeIm2col) SUCCEEDS(cuTensorMapEncodeTiled)

int cuGetErrorString(int code, const char **text) { *text = "device kernel image is invalid"; return 0; }
int cuPointerGetAttribute(uint64_t *found, int attribute, uint64_t pointer) { *found = pointer; return 0; }
int cuDriverGetVersion(int *version) { *version = 13000; return 0; }
int cuCtxGetCurrent(void **context) { *context = (void *)1; return 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) { *value = 49152; return 0; }
int cuFuncGetAttribute(int *value, int attribute, void *f) { *value = attribute == 0 ? 1024 : 0; return 0; }

int load_error; /* what loading a kernel returns */
int cuModuleLoadData(void **module, const void *image) { *module = (void *)1; return load_error; }

static intptr_t functions;
int cuModuleGetFunction(void **f, void *module, const char *name) { *f = (void *)++functions; return 0; }

typedef struct { unsigned grid[3], block[3], shared; void *stream; } Config;

int wanted; /* how many parameters to keep: only the kernel knows */
struct { Config config; void *function; int64_t parameters[64]; } last;

int cuLaunchKernelEx(const Config *config, void *f, void **parameters, void **extra) {
  last.config = *config;
  last.function = f;
  for (int at = 0; at < wanted; at++) memcpy(&last.parameters[at], parameters[at], sizeof(int64_t));
  return 0;
}
