/* cuBLAS, cuDNN and the other CUDA libraries: each tells its version and makes handles, and computes nothing. */
#include <stdio.h>
#include <stdlib.h>

static int property(const char *version, int which, int *out) {
  int parts[3] = {0};
  sscanf(version, "%d.%d.%d", parts, parts + 1, parts + 2);
  *out = parts[which];
  return 0;
}

#define VERSION(name, version) int name(int which, int *out) { return property(version, which, out); }
VERSION(cublasGetProperty, "12.9.1")
VERSION(cublasLtGetProperty, "12.9.1")
VERSION(cufftGetProperty, "11.4.1")
VERSION(curandGetProperty, "10.3.10")
VERSION(cusolverGetProperty, "11.7.5")
VERSION(cusparseGetProperty, "12.5.10")
VERSION(cudnnGetProperty, getenv("FAKEGPU_CUDNN") ?: CUDNN)

int cuptiGetVersion(int *out) { *out = 28; return 0; }
size_t cudnnGetVersion(void) {
  int major, minor, patch;
  cudnnGetProperty(0, &major), cudnnGetProperty(1, &minor), cudnnGetProperty(2, &patch);
  return major * (major < 9 ? 1000 : 10000) + minor * 100 + patch;
}

#define MAKES_HANDLE(name) int name(void **out) { *out = malloc(1); return 0; }
#define SUCCEEDS(name) int name() { return 0; }
#define COMPUTES(name) int name() { return getenv("FAKEGPU_IDLE_KERNELS") ? 0 : 15; /* not supported */ }
MAKES_HANDLE(cudnnCreate) SUCCEEDS(cudnnSetStream) SUCCEEDS(cudnnDestroy)
MAKES_HANDLE(cublasCreate_v2) MAKES_HANDLE(cublasLtCreate) SUCCEEDS(cublasSetStream_v2) SUCCEEDS(cublasSetWorkspace_v2)
SUCCEEDS(cublasGetMathMode) SUCCEEDS(cublasSetMathMode) SUCCEEDS(cublasGetPointerMode_v2) SUCCEEDS(cublasSetPointerMode_v2)
COMPUTES(cublasSgemm_v2) COMPUTES(cublasSgemmEx) COMPUTES(cublasGemmEx) COMPUTES(cublasSgemv_v2)
COMPUTES(cublasGemmStridedBatchedEx) COMPUTES(cublasSgemmStridedBatched) COMPUTES(cublasSgemmBatched)
const char *cublasGetStatusString() { return "simulated cuBLAS error"; }
MAKES_HANDLE(cublasLtMatmulDescCreate) MAKES_HANDLE(cublasLtMatrixLayoutCreate) MAKES_HANDLE(cublasLtMatmulPreferenceCreate)
SUCCEEDS(cublasLtMatmulDescSetAttribute) SUCCEEDS(cublasLtMatrixLayoutSetAttribute) SUCCEEDS(cublasLtMatmulPreferenceSetAttribute)
SUCCEEDS(cublasLtMatmulDescDestroy) SUCCEEDS(cublasLtMatrixLayoutDestroy) SUCCEEDS(cublasLtMatmulPreferenceDestroy)
SUCCEEDS(cublasLtMatmulDescGetAttribute) SUCCEEDS(cublasLtMatrixLayoutGetAttribute) COMPUTES(cublasLtMatmul)

/* One algorithm, which needs no workspace. A result is 96 bytes. */
int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d, void *preference,
                                   int wanted, char *results, int *found) {
  for (int at = 0; at < 96; at++) results[at] = 0;
  *found = 1;
  return 0;
}
