// The part of NVIDIA's driver that the handler uses. It is declared here so that building needs no
// CUDA toolkit, and a test compares it with cuda.h.

#pragma once
#include <stddef.h>

typedef unsigned int CUresult;
typedef unsigned long long CUdeviceptr;
typedef struct CUctx_st *CUcontext;
typedef struct CUstream_st *CUstream;
typedef struct CUevent_st *CUevent;

enum { OUT_OF_MEMORY = 2, NON_BLOCKING_STREAM = 1, EVENT_WITHOUT_TIMING = 2 };

// Each function's name, the suffix of its symbol, and its parameters.
#define DRIVER_FUNCTIONS(X)                                                \
  X(cuGetErrorName, "", (CUresult, const char **))                         \
  X(cuStreamGetCtx, "", (CUstream, CUcontext *))                           \
  X(cuCtxPushCurrent, "_v2", (CUcontext))                                  \
  X(cuCtxPopCurrent, "_v2", (CUcontext *))                                 \
  X(cuMemHostAlloc, "", (void **, size_t, unsigned int))                   \
  X(cuMemAlloc, "_v2", (CUdeviceptr *, size_t))                            \
  X(cuMemcpyDtoHAsync, "_v2", (void *, CUdeviceptr, size_t, CUstream))     \
  X(cuMemcpyHtoDAsync, "_v2", (CUdeviceptr, const void *, size_t, CUstream)) \
  X(cuMemcpyDtoDAsync, "_v2", (CUdeviceptr, CUdeviceptr, size_t, CUstream)) \
  X(cuMemsetD32Async, "", (CUdeviceptr, unsigned int, size_t, CUstream))   \
  X(cuStreamCreate, "", (CUstream *, unsigned int))                        \
  X(cuStreamSynchronize, "", (CUstream))                                   \
  X(cuStreamWaitEvent, "", (CUstream, CUevent, unsigned int))              \
  X(cuEventCreate, "", (CUevent *, unsigned int))                          \
  X(cuEventRecord, "", (CUevent, CUstream))                                \
  X(cuEventSynchronize, "", (CUevent))
