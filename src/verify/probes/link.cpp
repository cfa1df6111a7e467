// Calls each library whose header the compiler finds, so that linking shows whether the header and
// the library match.

#if defined(WITH_CUBLAS) && __has_include(<cublas_v2.h>)
#include <cublas_v2.h>
#endif
#if defined(WITH_CUDNN) && __has_include(<cudnn.h>)
#include <cudnn.h>
#endif
#if defined(WITH_NCCL) && __has_include(<nccl.h>)
#include <nccl.h>
#endif

int main() {
  int version = 0;
#ifdef CUBLAS_V2_H_
  cublasGetProperty(MAJOR_VERSION, &version);
#endif
#ifdef CUDNN_MAJOR
  cudnnGetProperty(MAJOR_VERSION, &version);
#endif
#ifdef NCCL_MAJOR
  ncclGetVersion(&version);
#endif
  return version;
}
