// NVIDIA's two driver libraries, libcuda and libnvidia-ml, as far as torch and samerun call them.
//
// SIMULATED_GPUS is the number of cards. SIMULATED_DRIVER describes an unusual machine in five
// numbers: CUDA's version, the error of its start, the compute capabilities of the first card and
// of the others, and the number of MIG slices.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { NOT_INITIALIZED = 3, DRIVER_MISMATCH = 803, CAPABILITY_MAJOR = 75 };  // cuda.h
enum { NVML_NOT_SUPPORTED = 3, NVML_VERSION_MISMATCH = 18 };                 // nvml.h

typedef struct {
  int version, error, first_capability, other_capability, slices, cards;
} Machine;

static Machine machine(void) {
  Machine m = {13000, 0, 80, 80, 0, 0};
  const char *driver = getenv("SIMULATED_DRIVER"), *cards = getenv("SIMULATED_GPUS");
  if (driver) {
    sscanf(driver, "%d %d %d %d %d", &m.version, &m.error, &m.first_capability,
           &m.other_capability, &m.slices);
  }
  m.cards = cards ? atoi(cards) : 0;
  return m;
}

static int capability(long card) {
  return card == 0 ? machine().first_capability : machine().other_capability;
}

// NVML sees whole cards, whatever CUDA_VISIBLE_DEVICES says.

int nvmlInit_v2(void) { return machine().error == DRIVER_MISMATCH ? NVML_VERSION_MISMATCH : 0; }

int nvmlInit(void) { return nvmlInit_v2(); }

int nvmlSystemGetCudaDriverVersion_v2(int *version) {
  *version = machine().version;
  return 0;
}

int nvmlDeviceGetCount_v2(int *count) {
  *count = machine().cards;
  return 0;
}

int nvmlDeviceGetHandleByIndex_v2(int index, long *card) {
  *card = index;
  return 0;
}

int nvmlDeviceGetName(long card, char *name, int size) {
  snprintf(name, size, "Simulated GPU");
  return 0;
}

int nvmlDeviceGetCudaComputeCapability(long card, int *major, int *minor) {
  *major = capability(card) / 10;
  *minor = capability(card) % 10;
  return 0;
}

int nvmlDeviceGetMigMode(long card, int *current, int *pending) {
  if (!machine().slices) return NVML_NOT_SUPPORTED;
  *current = *pending = 1;
  return 0;
}

// CUDA sees the slices in place of the cards, and only those in CUDA_VISIBLE_DEVICES.

static int is_initialized = 0;

int visible_device_count(void) {
  int present = machine().slices ? machine().slices : machine().cards, listed = 1;
  const char *visible = getenv("CUDA_VISIBLE_DEVICES");
  if (!visible) return present;
  if (!*visible) return 0;
  for (; *visible; visible++) listed += *visible == ',';
  return listed < present ? listed : present;
}

int cuInit(int flags) {
  is_initialized = !machine().error;
  return machine().error;
}

int cuDriverGetVersion(int *version) { return nvmlSystemGetCudaDriverVersion_v2(version); }

int cuDeviceGetCount(int *count) {
  if (!is_initialized) return NOT_INITIALIZED;
  *count = visible_device_count();
  return 0;
}

int cuDeviceGet(int *device, int index) {
  *device = index;
  return 0;
}

int cuDeviceGetName(char *name, int size, int device) {
  snprintf(name, size, machine().slices ? "Simulated GPU MIG 1g.5gb" : "Simulated GPU");
  return 0;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
  *value = attribute == CAPABILITY_MAJOR ? capability(device) / 10 : capability(device) % 10;
  return 0;
}
