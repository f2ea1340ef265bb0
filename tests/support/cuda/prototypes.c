// Compares the handler's declarations with NVIDIA's own. It prints each difference.

#include <cuda.h>
#include <stdio.h>
#include <string.h>

// The handler's types get other names, so that they can stand beside NVIDIA's.
#define CUresult OwnResult
#define CUdeviceptr OwnAddress
#define CUcontext OwnContext
#define CUstream OwnStream
#define CUevent OwnEvent
#include "driver.h"
#undef CUresult
#undef CUdeviceptr
#undef CUcontext
#undef CUstream
#undef CUevent

#define EXPANDED(name) #name
#define SAME(ours, theirs) \
  if (!__builtin_types_compatible_p(ours, theirs)) puts(#theirs " has another type");
#define COMPARE(name, suffix, parameters)      \
  SAME(CUresult parameters, __typeof__(name)) \
  if (strcmp(#name suffix, EXPANDED(name))) puts(#name " has another symbol");
#define EQUAL(ours, theirs) \
  if ((int)ours != (int)theirs) puts(#theirs " has another value");

int main(void) {
  DRIVER_FUNCTIONS(COMPARE)
  SAME(OwnResult, CUresult)
  SAME(OwnAddress, CUdeviceptr)
  SAME(OwnContext, CUcontext)
  SAME(OwnStream, CUstream)
  SAME(OwnEvent, CUevent)
  EQUAL(OUT_OF_MEMORY, CUDA_ERROR_OUT_OF_MEMORY)
  EQUAL(NON_BLOCKING_STREAM, CU_STREAM_NON_BLOCKING)
  EQUAL(EVENT_WITHOUT_TIMING, CU_EVENT_DISABLE_TIMING)
  puts("compared");
}
