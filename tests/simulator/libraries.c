/* cuBLAS, cuDNN and the other CUDA libraries: each opens and tells its version, and does nothing else. */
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

int ncclGetVersion(int *out) { *out = 23207; return 0; }
int cuptiGetVersion(int *out) { *out = 28; return 0; }
