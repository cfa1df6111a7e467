// Prints the same listing as NVIDIA's deviceQuery sample. Fields that CUDA 13 removed from
// cudaDeviceProp are read as device attributes.

void require(cudaError_t status, const char *call);

static int attribute(int gpu, cudaDeviceAttr which) {
  int value = 0;
  require(cudaDeviceGetAttribute(&value, which, gpu), "cudaDeviceGetAttribute");
  return value;
}

static int cores_per_multiprocessor(int major, int minor) {
  if (major == 3) return 192;
  return major == 7 || ((major == 6 || major == 8) && minor == 0) ? 64 : 128;
}

static const char *yes(int condition) { return condition ? "Yes" : "No"; }

#define ROW(label, format, ...) printf("  %-46s " format "\n", label, __VA_ARGS__)
#define THREE(values) values[0], values[1], values[2]

static void describe(int gpu, int driver, int runtime) {
  cudaDeviceProp p;
  require(cudaGetDeviceProperties(&p, gpu), "cudaGetDeviceProperties");
  int cores = cores_per_multiprocessor(p.major, p.minor), clock = attribute(gpu, cudaDevAttrClockRate);
  printf("\nDevice %d: \"%s\"\n", gpu, p.name);
  ROW("CUDA Driver Version / Runtime Version", "%d.%d / %d.%d", driver / 1000, driver % 1000 / 10, runtime / 1000,
      runtime % 1000 / 10);
  ROW("CUDA Capability Major/Minor version number:", "%d.%d", p.major, p.minor);
  ROW("Total amount of global memory:", "%.0f MBytes (%zu bytes)", p.totalGlobalMem / 1048576.0, p.totalGlobalMem);
  printf("  (%03d) Multiprocessors, (%03d) CUDA Cores/MP:    %d CUDA Cores\n", p.multiProcessorCount, cores,
         cores * p.multiProcessorCount);
  ROW("GPU Max Clock rate:", "%.0f MHz (%.2f GHz)", clock / 1e3, clock / 1e6);
  ROW("Memory Clock rate:", "%.0f Mhz", attribute(gpu, cudaDevAttrMemoryClockRate) / 1e3);
  ROW("Memory Bus Width:", "%d-bit", p.memoryBusWidth);
  ROW("L2 Cache Size:", "%d bytes", p.l2CacheSize);
  ROW("Maximum Texture Dimension Size (x,y,z)", "1D=(%d), 2D=(%d, %d), 3D=(%d, %d, %d)", p.maxTexture1D,
      p.maxTexture2D[0], p.maxTexture2D[1], THREE(p.maxTexture3D));
  ROW("Maximum Layered 1D Texture Size, (num) layers", "1D=(%d), %d layers", p.maxTexture1DLayered[0],
      p.maxTexture1DLayered[1]);
  ROW("Maximum Layered 2D Texture Size, (num) layers", "2D=(%d, %d), %d layers", THREE(p.maxTexture2DLayered));
  ROW("Total amount of constant memory:", "%zu bytes", p.totalConstMem);
  ROW("Total amount of shared memory per block:", "%zu bytes", p.sharedMemPerBlock);
  ROW("Total shared memory per multiprocessor:", "%zu bytes", p.sharedMemPerMultiprocessor);
  ROW("Total number of registers available per block:", "%d", p.regsPerBlock);
  ROW("Warp size:", "%d", p.warpSize);
  ROW("Maximum number of threads per multiprocessor:", "%d", p.maxThreadsPerMultiProcessor);
  ROW("Maximum number of threads per block:", "%d", p.maxThreadsPerBlock);
  printf("  Max dimension size of a thread block (x,y,z): (%d, %d, %d)\n", THREE(p.maxThreadsDim));
  printf("  Max dimension size of a grid size    (x,y,z): (%d, %d, %d)\n", THREE(p.maxGridSize));
  ROW("Maximum memory pitch:", "%zu bytes", p.memPitch);
  ROW("Texture alignment:", "%zu bytes", p.textureAlignment);
  ROW("Concurrent copy and kernel execution:", "%s with %d copy engine(s)", yes(p.asyncEngineCount), p.asyncEngineCount);
  ROW("Run time limit on kernels:", "%s", yes(attribute(gpu, cudaDevAttrKernelExecTimeout)));
  ROW("Integrated GPU sharing Host Memory:", "%s", yes(p.integrated));
  ROW("Support host page-locked memory mapping:", "%s", yes(p.canMapHostMemory));
  ROW("Alignment requirement for Surfaces:", "%s", yes(p.surfaceAlignment != 0));
  ROW("Device has ECC support:", "%s", p.ECCEnabled ? "Enabled" : "Disabled");
  ROW("Device supports Unified Addressing (UVA):", "%s", yes(p.unifiedAddressing));
  ROW("Device supports Managed Memory:", "%s", yes(p.managedMemory));
  ROW("Device supports Compute Preemption:", "%s", yes(p.computePreemptionSupported));
  ROW("Supports Cooperative Kernel Launch:", "%s", yes(p.cooperativeLaunch));
  ROW("Device PCI Domain ID / Bus ID / location ID:", "%d / %d / %d", p.pciDomainID, p.pciBusID, p.pciDeviceID);
  const char *modes[] = {"Default (multiple host threads can use ::cudaSetDevice() with device simultaneously)",
                         "Exclusive (one host thread at a time)", "Prohibited (no host thread may use this device)",
                         "Exclusive Process (one process at a time)"};
  printf("  Compute Mode:\n     < %s >\n", modes[attribute(gpu, cudaDevAttrComputeMode) & 3]);
}

static void device_query(int gpus) {
  int driver = 0, runtime = 0;
  require(cudaDriverGetVersion(&driver), "cudaDriverGetVersion");
  require(cudaRuntimeGetVersion(&runtime), "cudaRuntimeGetVersion");
  printf(" CUDA Device Query (Runtime API) version (CUDART static linking)\n\n");
  printf("Detected %d CUDA Capable device(s)\n", gpus);
  for (int gpu = 0; gpu < gpus; gpu++) describe(gpu, driver, runtime);
  for (int from = 0; from < gpus; from++) {
    for (int to = 0; to < gpus; to++) {
      if (from == to) continue;
      int can = 0;
      require(cudaDeviceCanAccessPeer(&can, from, to), "cudaDeviceCanAccessPeer");
      printf("> Peer access from GPU%d -> GPU%d : %s\n", from, to, yes(can));
    }
  }
  printf("\ndeviceQuery, CUDA Driver = CUDART, CUDA Driver Version = %d.%d, CUDA Runtime Version = %d.%d, NumDevs = %d\n",
         driver / 1000, driver % 1000 / 10, runtime / 1000, runtime % 1000 / 10, gpus);
  printf("Result = PASS\n");
}
