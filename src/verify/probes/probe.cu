// cudabox's GPU probes, for CUDA 11.2 and later. Each probe computes something and compares it with
// the known answer.
//
// A probe prints `result:` or `error:`, then a `loaded:` line for each shared library in memory.
// The libraries are opened at run time and their functions are declared here, so one binary works
// in every image, with or without their headers.

#include <cuda_runtime.h>
#include <dlfcn.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "device_query.h"

static void finish(int status, const char *format, ...) {
  va_list values;
  va_start(values, format);
  printf(status == 0 ? "result: " : "error: ");
  vprintf(format, values);
  printf("\n");
  va_end(values);
  FILE *maps = fopen("/proc/self/maps", "r");
  char line[4096];
  while (maps && fgets(line, sizeof line, maps)) {
    const char *path = strchr(line, '/');
    if (path && strstr(path, ".so") && strstr(line, " r-x")) printf("loaded: %s", path);
  }
  exit(status);
}

void require(cudaError_t status, const char *call) {
  if (status != cudaSuccess) finish(1, "CUDA error %d from %s: %s", (int)status, call, cudaGetErrorString(status));
}

static void *open_library(const char *name) {
  void *library = dlopen(name, RTLD_NOW);
  if (!library) finish(1, "%s", dlerror());
  return library;
}

static void *find(void *library, const char *name) {
  void *function = dlsym(library, name);
  if (!function) finish(1, "%s", dlerror());
  return function;
}

// Calls a function that returns 0 for success. The arguments must have exactly the types that it takes.
template <typename... Arguments> static void call(void *library, const char *name, Arguments... arguments) {
  int status = ((int (*)(Arguments...))find(library, name))(arguments...);
  if (status != 0) finish(1, "%s returned status %d", name, status);
}

static float *to_gpu(const float *values, int count) {
  float *copy;
  require(cudaMalloc(&copy, count * sizeof(float)), "cudaMalloc");
  require(cudaMemcpy(copy, values, count * sizeof(float), cudaMemcpyHostToDevice), "cudaMemcpy");
  return copy;
}

// The inputs are small whole numbers, so only algorithms such as FFT or Winograd round at all.
static void compare(const float *on_gpu, const float *expected, int count) {
  float *found = (float *)malloc(count * sizeof(float));
  require(cudaDeviceSynchronize(), "cudaDeviceSynchronize");
  require(cudaMemcpy(found, on_gpu, count * sizeof(float), cudaMemcpyDeviceToHost), "cudaMemcpy");
  for (int i = 0; i < count; i++) {
    float off = found[i] - expected[i];
    if (!(off < 0.01f && off > -0.01f)) finish(1, "wrong answer: element %d is %g, not %g", i, found[i], expected[i]);
  }
  free(found);
}

static void fill(float *values, int count, int period) {
  for (int i = 0; i < count; i++) values[i] = (float)(i % period - 2);
}

static int count_gpus() {
  int count = 0;
  require(cudaGetDeviceCount(&count), "cudaGetDeviceCount");
  if (count == 0) require(cudaErrorNoDevice, "cudaGetDeviceCount");
  return count;
}

__global__ void add_vectors(const float *a, const float *b, float *sum, int count) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) sum[i] = a[i] + b[i];
}

__global__ void write_past_the_end(float *values, int count) { values[count + threadIdx.x] = 1; }

// Adds two vectors on each GPU. This program links the runtime statically, so it also calls
// `cudart`, the image's shared runtime, if there is one.
static void hello(const char *cudart) {
  enum { N = 4096 };
  static float a[N], b[N], sum[N], zero[N];
  fill(a, N, 7), fill(b, N, 11);
  for (int i = 0; i < N; i++) sum[i] = a[i] + b[i];
  int gpus = count_gpus();
  for (int gpu = 0; gpu < gpus; gpu++) {
    require(cudaSetDevice(gpu), "cudaSetDevice");
    float *result = to_gpu(zero, N);
    add_vectors<<<N / 256, 256>>>(to_gpu(a, N), to_gpu(b, N), result, N);
    require(cudaGetLastError(), "the kernel's launch");
    compare(result, sum, N);
    if (!cudart) continue;
    int (*clear)(void *, int, size_t) = (int (*)(void *, int, size_t))find(open_library(cudart), "cudaMemset");
    require((cudaError_t)clear(result, 0, sizeof zero), "the shared runtime's cudaMemset");
    compare(result, zero, N);
  }
  cudaDeviceProp card;
  require(cudaGetDeviceProperties(&card, 0), "cudaGetDeviceProperties");
  if (gpus == 1) finish(0, "a kernel added %d numbers on %s (sm_%d%d)", N, card.name, card.major, card.minor);
  finish(0, "a kernel added %d numbers on each of %d GPUs", N, gpus);
}

// Writes out of bounds, which compute-sanitizer must detect.
static void fault() {
  static float values[16];
  write_past_the_end<<<1, 1>>>(to_gpu(values, 16), 16);
  cudaDeviceSynchronize();
  finish(0, "wrote past the end of an array");
}

static void cublas(const char *name) {
  enum { N = 64, MAJOR = 0, MINOR = 1, PATCH = 2, NOT_TRANSPOSED = 0 };
  static float a[N * N], b[N * N], product[N * N], zero[N * N];
  fill(a, N * N, 5), fill(b, N * N, 7);
  for (int column = 0; column < N; column++)
    for (int row = 0; row < N; row++)
      for (int k = 0; k < N; k++) product[column * N + row] += a[k * N + row] * b[column * N + k];

  void *library = open_library(name), *handle;
  int version[3];
  for (int part = MAJOR; part <= PATCH; part++) call(library, "cublasGetProperty", part, &version[part]);
  float *result = to_gpu(zero, N * N), one = 1, none = 0;
  int n = N, as_is = NOT_TRANSPOSED;
  call(library, "cublasCreate_v2", &handle);
  call(library, "cublasSgemm_v2", handle, as_is, as_is, n, n, n, &one, to_gpu(a, N * N), n, to_gpu(b, N * N), n, &none,
       result, n);
  compare(result, product, N * N);
  finish(0, "cuBLAS %d.%d.%d multiplied two %dx%d matrices", version[MAJOR], version[MINOR], version[PATCH], N, N);
}

static void cudnn(const char *name) {
  const int IN = 16, SIDE = 3, OUT = IN - SIDE + 1;
  const int NCHW = 0, FLOAT = 0, CROSS_CORRELATION = 1, IMPLICIT_GEMM = 0;
  static float image[IN * IN], weights[SIDE * SIDE], expected[OUT * OUT], zero[OUT * OUT];
  fill(image, IN * IN, 7), fill(weights, SIDE * SIDE, 5);
  for (int i = 0; i < OUT * OUT; i++)
    for (int k = 0; k < SIDE * SIDE; k++)
      expected[i] += image[(i / OUT + k / SIDE) * IN + i % OUT + k % SIDE] * weights[k];

  void *library = open_library(name), *handle, *x, *w, *y, *convolution, *workspace = NULL;
  int version[3];
  for (int part = 0; part < 3; part++) call(library, "cudnnGetProperty", part, &version[part]);
  float *result = to_gpu(zero, OUT * OUT), one = 1, none = 0;
  size_t bytes = 0;
  call(library, "cudnnCreate", &handle);
  call(library, "cudnnCreateTensorDescriptor", &x);
  call(library, "cudnnSetTensor4dDescriptor", x, NCHW, FLOAT, 1, 1, IN, IN);
  call(library, "cudnnCreateTensorDescriptor", &y);
  call(library, "cudnnSetTensor4dDescriptor", y, NCHW, FLOAT, 1, 1, OUT, OUT);
  call(library, "cudnnCreateFilterDescriptor", &w);
  call(library, "cudnnSetFilter4dDescriptor", w, FLOAT, NCHW, 1, 1, SIDE, SIDE);
  call(library, "cudnnCreateConvolutionDescriptor", &convolution);
  call(library, "cudnnSetConvolution2dDescriptor", convolution, 0, 0, 1, 1, 1, 1, CROSS_CORRELATION, FLOAT);
  call(library, "cudnnGetConvolutionForwardWorkspaceSize", handle, x, w, convolution, y, IMPLICIT_GEMM, &bytes);
  if (bytes > 0) require(cudaMalloc(&workspace, bytes), "cudaMalloc");
  call(library, "cudnnConvolutionForward", handle, &one, x, to_gpu(image, IN * IN), w, to_gpu(weights, SIDE * SIDE),
       convolution, IMPLICIT_GEMM, workspace, bytes, &none, y, result);
  compare(result, expected, OUT * OUT);
  finish(0, "cuDNN %d.%d.%d convolved a %dx%d image", version[0], version[1], version[2], IN, IN);
}

static void nccl(const char *name) {
  const int N = 1024, MOST_GPUS = 64, FLOAT = 7, SUM = 0;
  static float values[N], sum[N], zero[N];
  void *library = open_library(name), *ranks[MOST_GPUS];
  float *sent[MOST_GPUS], *received[MOST_GPUS];
  int version, gpus = count_gpus();
  if (gpus > MOST_GPUS) gpus = MOST_GPUS;
  call(library, "ncclGetVersion", &version);
  for (int gpu = 0; gpu < gpus; gpu++) {
    fill(values, N, 5 + gpu);
    for (int i = 0; i < N; i++) sum[i] += values[i];
    require(cudaSetDevice(gpu), "cudaSetDevice");
    sent[gpu] = to_gpu(values, N), received[gpu] = to_gpu(zero, N);
  }
  call(library, "ncclCommInitAll", &ranks[0], gpus, (const int *)NULL);
  call(library, "ncclGroupStart");
  for (int gpu = 0; gpu < gpus; gpu++)
    call(library, "ncclAllReduce", sent[gpu], received[gpu], (size_t)N, FLOAT, SUM, ranks[gpu], (cudaStream_t)0);
  call(library, "ncclGroupEnd");
  for (int gpu = 0; gpu < gpus; gpu++) {
    require(cudaSetDevice(gpu), "cudaSetDevice");
    compare(received[gpu], sum, N);
  }
  for (int gpu = 0; gpu < gpus; gpu++) call(library, "ncclCommDestroy", ranks[gpu]);
  int major = version < 10000 ? 1000 : 10000; // NCCL 2.9 changed the encoding.
  finish(0, "NCCL %d.%d.%d ran an all-reduce on %d GPU%s", version / major, version % major / 100, version % 100, gpus,
         gpus == 1 ? "" : "s");
}

int main(int count, char **words) {
  setvbuf(stdout, NULL, _IOLBF, 0);
  const char *probe = count > 1 ? words[1] : "", *library = count > 2 ? words[2] : NULL;
  if (!strcmp(probe, "hello")) hello(library);
  if (!strcmp(probe, "fault")) fault();
  if (!strcmp(probe, "cublas")) cublas(library);
  if (!strcmp(probe, "cudnn")) cudnn(library);
  if (!strcmp(probe, "nccl")) nccl(library);
  if (!strcmp(probe, "device-query")) {
    int gpus = count_gpus();
    device_query(gpus);
    finish(0, "%d GPU%s listed, Result = PASS", gpus, gpus == 1 ? "" : "s");
  }
  finish(2, "there is no probe `%s`", probe);
}
